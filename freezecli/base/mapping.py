"""Weights mapped from a file, which take memory only from when they are read until their pages are released."""

import contextlib
import ctypes
import functools
import gc
import mmap
import struct
import sys
import weakref
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

LARGE_MODEL_BYTES = 256 << 20
# Linux otherwise refuses a private mapping that is larger than the memory. Python names the flag from 3.13 on.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_UNCHANGED: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class TemporaryFiles:
    """Removes files once it is no longer used and none of them is mapped. Windows cannot remove a mapped file."""

    def __init__(self) -> None:
        self.cleanup = contextlib.ExitStack()
        self.mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        weakref.finalize(self, _remove, self.mappings, self.cleanup)

    def add(self, making: contextlib.AbstractContextManager[Path]) -> Path:
        """`making` yields the file's path, and removes it on leaving."""
        path = self.cleanup.enter_context(making)
        _TEMPORARY[path] = self
        return path


_TEMPORARY: weakref.WeakValueDictionary[Path, TemporaryFiles] = weakref.WeakValueDictionary()


def _remove(mappings: weakref.WeakSet[mmap.mmap], cleanup: contextlib.ExitStack) -> None:
    """Mappings are left only if the process is ending."""
    for mapping in list(mappings):
        with contextlib.suppress(BufferError):
            mapping.close()
    cleanup.close()


class _Mapping(mmap.mmap):
    # What it keeps from being removed.
    files: TemporaryFiles | None = None

    def __del__(self) -> None:
        """Python would let go of `files` first."""
        self.close()


def map_privately(path: Path, *, stays_unchanged: bool) -> mmap.mmap:
    """Map a file so that writes stay in this mapping. Releasing pages would undo them, hence `stays_unchanged`."""
    with path.open("rb") as file:
        mapping = map_open_file(file, stays_unchanged=stays_unchanged)
    mapping.files = _TEMPORARY.get(path)
    if mapping.files:
        mapping.files.mappings.add(mapping)
    return mapping


def map_open_file(file: IO[bytes], *, stays_unchanged: bool) -> _Mapping:
    if sys.platform == "linux":
        mapping = _Mapping(file.fileno(), 0, flags=mmap.MAP_PRIVATE | NO_RESERVE)
    else:
        mapping = _Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY)
    if stays_unchanged and hasattr(mmap, "MADV_DONTNEED"):
        _UNCHANGED.add(mapping)
    return mapping


def release_pages() -> None:
    """Give back the memory of the weights that have been read. They are read from the file again if needed."""
    for mapping in list(_UNCHANGED):
        if not mapping.closed:
            mapping.madvise(mmap.MADV_DONTNEED)


def trim_heap() -> None:
    """Give back what freed tensors took. glibc keeps it, and seldom uses it again for one of the same size."""
    if trim := _malloc_trim():
        trim(0)


@functools.cache
def _malloc_trim() -> Callable[[int], int] | None:
    """Only glibc has it."""
    if sys.platform != "linux":
        return None
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def data_offset(mapping: mmap.mmap, entry: zipfile.ZipInfo) -> int:
    """Where an archive entry's bytes begin, after its local header."""
    name_length, extra_length = struct.unpack_from("<HH", mapping, entry.header_offset + 26)
    return int(entry.header_offset + 30 + name_length + extra_length)


def reclaim_memory(model_bytes: int) -> None:
    """Free loads that are no longer used. Searching for their cycles is worth the time for a large model only."""
    if model_bytes >= LARGE_MODEL_BYTES:
        gc.collect()
    release_pages()
    trim_heap()
