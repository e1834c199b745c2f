"""Keep answers for later: in memory at first, and in mapped files once there are many."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from freezecli.base.limits import MIB
from freezecli.core.results import Results
from freezecli.passes.spilling import mapped_copy

MOST_BYTES_IN_MEMORY = 16 * MIB
MOST_BYTES_WITHOUT_FOLDER = 256 * MIB
MOST_BYTES_ON_DISK = 2048 * MIB
SMALLEST_FILE_BYTES = MIB // 16


class Shelf:
    """Without a folder, everything stays in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._bytes_in_memory = 0

    @property
    def room(self) -> int:
        """The bytes of answers beyond which no further probe is made."""
        if self._folder is None:
            return MOST_BYTES_WITHOUT_FOLDER
        return MOST_BYTES_ON_DISK

    def keep(self, results: Results, unwanted: Collection[str] = ()) -> Results:
        """The `unwanted` values become None. They keep their places, by which results may be paired."""
        values = dict.fromkeys(results.values)
        for name, value in results.values.items():
            if name not in unwanted:
                values[name] = self.keep_value(value)
        return dataclasses.replace(results, values=values)

    def keep_value(self, value: Any) -> Any:
        """The value, or an equal one that takes no memory."""
        if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_quantized or value.is_nested:
            return value
        is_crowded = self._bytes_in_memory + value.nbytes > MOST_BYTES_IN_MEMORY
        if self._folder is not None and is_crowded and value.nbytes >= SMALLEST_FILE_BYTES:
            try:
                return mapped_copy(value, self._folder)
            except OSError:
                self._folder = None  # the disk is full
        self._bytes_in_memory += value.nbytes
        return value
