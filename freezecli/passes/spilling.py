"""Move the weights that a pass computes out of memory, so that a pass over all of them never holds them all."""

import contextlib
import contextvars
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from freezecli.base.limits import MIB
from freezecli.base.mapping import trim_heap

# For each pass. A small model never touches the disk.
MOST_BYTES_IN_MEMORY = 32 * MIB
SMALLEST_SPILLED_BYTES = MIB


@dataclass
class _Spill:
    folder: Path
    computed_bytes: int = 0

    def takes(self, size: int) -> bool:
        self.computed_bytes += size
        return size >= SMALLEST_SPILLED_BYTES and self.computed_bytes > MOST_BYTES_IN_MEMORY


_SPILL: contextvars.ContextVar[_Spill | None] = contextvars.ContextVar("spill", default=None)


@contextlib.contextmanager
def spilling_to(folder: Path) -> Iterator[None]:
    """Around a pass."""
    token = _SPILL.set(_Spill(folder))
    try:
        yield
    finally:
        _SPILL.reset(token)


def spilled(tensor: Tensor) -> Tensor:
    """The tensor, or one of the same values and strides that is mapped from a file."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_conj():
        return tensor
    storage = tensor.untyped_storage()
    # Memory that cannot be resized is mapped already.
    if not storage.resizable() or storage.nbytes() != tensor.nbytes:
        return tensor
    in_memory_order = tensor.detach().as_strided([tensor.numel()], [1], 0)
    mapped = _moved(in_memory_order)
    if mapped is None:
        return tensor
    return mapped.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def spilled_array(array: numpy.ndarray[Any, Any]) -> numpy.ndarray[Any, Any]:
    if array.nbytes < SMALLEST_SPILLED_BYTES:
        return array
    mapped = _moved(torch.from_numpy(array.reshape(-1).view(numpy.uint8)))
    if mapped is None:
        return array
    return numpy.frombuffer(mapped.numpy().data, array.dtype).reshape(array.shape)


def _moved(tensor: Tensor) -> Tensor | None:
    spill = _SPILL.get()
    if spill is None or not spill.takes(tensor.nbytes):
        return None
    trim_heap()
    try:
        return mapped_copy(tensor, spill.folder)
    except OSError:
        return None  # the disk is full, and memory may do


def mapped_copy(tensor: Tensor, folder: Path) -> Tensor:
    """A contiguous copy that takes no memory, in a file that is gone once the copy is."""
    raw = tensor.resolve_conj().resolve_neg().contiguous().flatten().view(torch.uint8)
    descriptor, name = tempfile.mkstemp(prefix=".tensor-", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(raw.numpy(force=True).data)
        return torch.from_file(name, size=tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a mapped file, which then goes with its folder
            Path(name).unlink()
