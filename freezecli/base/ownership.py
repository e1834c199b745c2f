"""Files with customary names, such as config.json, may be somebody else's. A record says which ones we wrote."""

import json
import mmap
import zipfile
from collections.abc import Iterable
from pathlib import Path

from freezecli.base.archives import DAMAGE
from freezecli.base.digests import sha256_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import state_path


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
    try:
        names = [companion.name]
        if companion == state_path(model):
            with zipfile.ZipFile(companion) as archive:
                names = [f"next_{name.removesuffix('.npy')}" for name in archive.namelist()]
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(names) and all(content.find(name.encode()) >= 0 for name in names)
    except DAMAGE:
        return False
