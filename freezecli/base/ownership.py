"""Files with customary names, such as config.json, may be somebody else's. A record says which ones we wrote.

Each output has a record. Variants of a model in one folder share such files, and each of their records lists them.
"""

import json
import mmap
import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from freezecli.base.archives import DAMAGE
from freezecli.base.digests import sha256_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import state_path
from freezecli.base.staging import stays_inside

ZIP64_VERSION = 45


def record_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.files.json")


def record_of(folder: Path, names: Iterable[str]) -> str:
    return json.dumps({name: sha256_of(folder / name) for name in sorted(names)}, indent=1) + "\n"


def still_ours(output: Path) -> list[str]:
    """The files that were published with this output, and that only its variants have changed since."""
    own = _read_record(record_path(output))
    records = [own, *_records_of_others(output)]
    return [name for name in sorted(own) if _is_recorded(output.parent, name, records)]


def written_for_others(output: Path) -> set[str]:
    """The files that were published with another output in the folder, and that nobody has changed since."""
    records = _records_of_others(output)
    names = set().union(*records)
    return {name for name in names if _is_recorded(output.parent, name, records)}


def refuse_replacing_others(output: Path, stage_folder: Path, names: Iterable[str]) -> None:
    """A file that already holds the same bytes loses nothing."""
    ours = still_ours(output)
    for name in names:
        old = output.parent / name
        obstacles = [folder for folder in old.parents[: name.count("/")] if folder.is_file()]
        if old.exists() and name not in ours and _digest(old) != sha256_of(stage_folder / name):
            obstacles.append(old)
        if obstacles:
            hint = "Move it away, or give the output a folder of its own with -o."
            raise UsageError(f"{obstacles[0]} is in the way, and freezecli did not write it for {output.name}", hint)


def _read_record(path: Path) -> dict[str, str]:
    try:
        record = dict(json.loads(path.read_bytes()))
        return {name: digest for name, digest in record.items() if stays_inside(name)}
    except (OSError, ValueError, TypeError):
        return {}


def _records_of_others(output: Path) -> list[dict[str, str]]:
    paths = output.parent.glob(record_path(Path("*")).name)
    return [_read_record(path) for path in paths if path != record_path(output)]


def _is_recorded(folder: Path, name: str, records: Iterable[Mapping[str, str]]) -> bool:
    digest = _digest(folder / name)
    return digest is not None and any(record.get(name) == digest for record in records)


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    return sha256_of(path)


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
        entry.filename.startswith("state.") and entry.extract_version < ZIP64_VERSION for entry in entries
    )
