"""Swap a large loaded model's weights for mappings of its file, so that they take memory only while they are read."""

import collections
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch

from freezecli.base.archives import Records
from freezecli.base.mapping import data_offset, map_privately, release_pages
from freezecli.passes.memory import is_storable, storage_key

SMALLEST_WORTH_MAPPING = 1 << 16
ALIGNMENT = 64


def page_out(tensors: Iterable[torch.Tensor], path: Path) -> None:
    """Point each tensor at the archive's entry that has the same bytes: torch does not say which it came from.

    Nothing may write to the tensors afterwards.
    """
    mapping = map_privately(path, stays_unchanged=True)
    entries: dict[tuple[int, bytes], list[torch.Tensor]] = collections.defaultdict(list)
    for entry in Records(path).entries.values():
        start = data_offset(mapping, entry)
        is_mappable = entry.compress_type == zipfile.ZIP_STORED and not start % ALIGNMENT
        if is_mappable and entry.file_size >= SMALLEST_WORTH_MAPPING:
            data = torch.frombuffer(mapping, dtype=torch.uint8, count=entry.file_size, offset=start)
            entries[_glance(data)].append(data)
            release_pages()
    views: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    for tensor in filter(is_storable, tensors):
        views[storage_key(tensor)].append(tensor)
    for group in views.values():
        loaded = torch.empty(0, dtype=torch.uint8).set_(group[0].untyped_storage())
        candidates = entries[_glance(loaded)]
        # An entry serves one buffer only: equal weights must not come to share memory.
        index = next((index for index, data in enumerate(candidates) if data.equal(loaded)), None)
        if index is not None:
            storage = candidates.pop(index).untyped_storage()
            with torch.no_grad():
                for tensor in group:
                    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        release_pages()


def _glance(data: torch.Tensor) -> tuple[int, bytes]:
    return len(data), data[:ALIGNMENT].numpy().tobytes()
