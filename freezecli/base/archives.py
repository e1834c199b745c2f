"""Open zip archives, which is what TorchScript, torch.export and .npz files are, after checking their size."""

import base64
import contextlib
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from freezecli.base import limits
from freezecli.base.errors import UsageError, cause_of

FETCH_AGAIN = "Copy or download it again."
NOT_ORDINARY = "No ordinary file comes near that limit. Ask its author for another copy."
# What zipfile raises on a damaged archive. RuntimeError covers encryption and unknown methods.
DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
PIECE_BYTES = 1 << 22
LONGEST_TAIL = (1 << 16) + 128


class Records:
    """The entries of a torch archive, named without the folder that torch wraps around them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        entries = checked_entries(path)
        self.full_names = [entry.filename for entry in entries]
        files = [entry for entry in entries if not entry.filename.endswith("/")]
        self.entries = {entry.filename.partition("/")[2]: entry for entry in files}

    def read(self, name: str) -> bytes:
        return self.read_all([name])[name]

    def read_all(self, names: list[str]) -> dict[str, bytes]:
        if missing := [name for name in names if name not in self.entries]:
            raise UsageError(f"{self.path} is damaged: it lacks the entry {missing[0]}", FETCH_AGAIN)
        with _damage_explained(self.path), zipfile.ZipFile(self.path) as archive:
            return {name: _read_entry(archive, self.entries[name]) for name in names}

    def check_sums(self) -> None:
        """torch's loader does not notice a flipped bit. It writes a sum of 0 when it is told to skip them."""
        with _damage_explained(self.path), zipfile.ZipFile(self.path) as archive:
            for entry in (each for each in self.entries.values() if each.CRC):
                with archive.open(entry) as file:
                    while file.read(PIECE_BYTES):
                        pass

    def extra_files(self) -> dict[str, bytes]:
        found = self.read_all([name for name in self.entries if name.startswith("extra/")])
        return {name.removeprefix("extra/"): data for name, data in found.items()}


def as_text(extra_files: Mapping[str, bytes]) -> dict[str, str]:
    """Decode extra files, binary ones as base64: TorchScript allows those, but a .pt2 and ONNX's metadata do not."""
    texts = {}
    for name, data in extra_files.items():
        try:
            texts[name] = data.decode()
        except UnicodeDecodeError:
            texts[f"{name}.base64"] = base64.b64encode(data).decode()
    return texts


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    # Without a size, zipfile would unpack all there is before cutting it to the size that the entry declares.
    with archive.open(entry) as file:
        return file.read(entry.file_size)


def checked_entries(path: Path) -> list[zipfile.ZipInfo]:
    with _damage_explained(path), path.open("rb") as file:
        _check_count(path, _declared_count(file))
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    _check_count(path, len(entries))
    unpacked = sum(entry.file_size for entry in entries)
    most = limits.UNPACKED_BYTES + limits.UNPACKED_RATIO * path.stat().st_size
    if unpacked > most:
        message = f"{path} unpacks to {unpacked:,} bytes; the limit for an archive of its size is {most:,}"
        raise UsageError(message, NOT_ORDINARY)
    if len({entry.filename for entry in entries}) < len(entries):
        # torch's reader and Python's might pick different ones, so that what was checked is not what is loaded.
        raise UsageError(f"{path} is damaged: two of its entries have one name", FETCH_AGAIN)
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise UsageError(f"{path} is compressed in a way that torch and numpy do not write", FETCH_AGAIN)
    return entries


def _check_count(path: Path, count: int) -> None:
    if count > limits.ARCHIVE_ENTRIES:
        raise UsageError(f"{path} has {count:,} entries; the limit is {limits.ARCHIVE_ENTRIES:,}", NOT_ORDINARY)


def _declared_count(file: BinaryIO) -> int:
    """The number of entries, without parsing any: from the zip64 end record, which any archive over 65,535 has."""
    file.seek(max(file.seek(0, 2) - LONGEST_TAIL, 0))
    tail = file.read()
    start = tail.rfind(b"PK\x05\x06") - 76
    return struct.unpack_from("<Q", tail, start + 32)[0] if start >= 0 and tail.startswith(b"PK\x06\x06", start) else 0


@contextlib.contextmanager
def _damage_explained(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        cause = "the end of its archive is missing" if "not a zip file" in str(error) else cause_of(error)
        raise UsageError(f"{path} is truncated or damaged: {cause}", FETCH_AGAIN) from error
