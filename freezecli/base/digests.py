"""The SHA-256 of files. A large file is hashed once in a command, though several targets read it."""

import hashlib
import os
from pathlib import Path

LARGE_FILE_BYTES = 64 << 20
_known: dict[tuple[int, ...], str] = {}


def stamp_of(file: Path | int) -> tuple[int, ...]:
    """What changes when a file is rewritten or replaced."""
    status = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
    # Without the change time, which a rename sets: a staged file is the same file once published.
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        key = size, *_ = stamp_of(file.fileno())
        digest = _known.get(key) or hashlib.file_digest(file, "sha256").hexdigest()
    if size >= LARGE_FILE_BYTES:
        _known[key] = digest
    return digest


def forget_digests() -> None:
    _known.clear()
