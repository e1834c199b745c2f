"""Files with customary names, such as config.json, may be somebody else's. A record says which ones we wrote."""

import json
import mmap
import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from freezecli.base.archives import DAMAGE
from freezecli.base.digests import sha256_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import state_path

ZIP64_VERSION = 45


def record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.files.json")


def record_of(files: Iterable[Path]) -> str:
    return json.dumps({path.name: sha256_of(path) for path in sorted(files)}, indent=1) + "\n"


def still_ours(output: Path) -> list[Path]:
    """The files that were published with this output, and that nobody has changed since."""
    try:
        record = dict(json.loads(record_path(output).read_bytes()))
    except (OSError, ValueError, TypeError):
        return []
    return [path for path in sorted(output.parent.iterdir()) if path.name in record and _has(path, record[path.name])]


def refuse_replacing_others(output: Path, staged: Iterable[Path]) -> None:
    """A file that already holds the same bytes loses nothing."""
    ours = still_ours(output)
    for new in staged:
        old = output.with_name(new.name)
        if old.exists() and old not in ours and not _has(old, sha256_of(new)):
            hint = "Move it away, or give the output a folder of its own with -o."
            raise UsageError(f"{old} is in the way, and freezecli did not write it for {output.name}", hint)


def _has(path: Path, digest: object) -> bool:
    return path.is_file() and sha256_of(path) == digest


def is_part_of(companion: Path, model: Path) -> bool:
    """Whether the ONNX file that is there now refers to this data or state file, which then goes with it."""
    is_state = companion == state_path(model)
    if is_state and _is_state_of_ours(companion):
        return True
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"next_state." if is_state else os.fsencode(companion.name)) >= 0
    except (OSError, ValueError):
        return False


def _is_state_of_ours(path: Path) -> bool:
    """Even without its model. numpy would have written each entry as zip64."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except DAMAGE:
        return False
    return bool(entries) and all(
        each.filename.startswith("state.") and each.extract_version < ZIP64_VERSION for each in entries
    )
