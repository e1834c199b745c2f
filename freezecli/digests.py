"""The SHA-256 of files. A large file is hashed once in a process, though several targets read it."""

import hashlib
import os
from pathlib import Path

LARGE_FILE_BYTES = 64 << 20
_known: dict[tuple[int, ...], str] = {}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        # Without the change time, which a rename sets: a staged file is the same file once published.
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        digest = _known.get(key) or hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size >= LARGE_FILE_BYTES:
        _known[key] = digest
    return digest


def forget_digests() -> None:
    _known.clear()
