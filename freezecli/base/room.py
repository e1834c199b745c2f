"""How much memory and disk a job can have, and where its large temporary files go."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from freezecli.base.errors import UsageError

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
IN_MEMORY = ("tmpfs", "ramfs")


def scratch_folder(name: Path, scratch_bytes: int, output: Path | None, output_bytes: int = 0) -> Path:
    """The temporary folder, or the output's if that one is full or in memory. Refuses a job that fits in neither.

    The sizes must be lower bounds, so that no job is refused that would fit.
    """
    temporary = Path(tempfile.gettempdir())
    folders = [temporary]
    destination = None
    if output is not None:
        destination = next(folder for folder in output.absolute().parents if folder.is_dir())
        folders.append(destination)

    def needed_in(folder: Path) -> int:
        if destination is not None and folder.stat().st_dev == destination.stat().st_dev:
            return scratch_bytes + output_bytes
        return scratch_bytes

    if destination is not None and output_bytes > free_bytes(destination):
        message = (
            f"{output} needs at least {_size(output_bytes)} of disk, and {_size(free_bytes(destination))} are free"
        )
        raise UsageError(message, "Free some space, or name another place with -o.")
    for folder in sorted(folders, key=_is_in_memory):
        if needed_in(folder) <= free_bytes(folder):
            return folder
    needs = f"{_size(scratch_bytes)} for a temporary copy of its weights"
    if output_bytes:
        needs += f" and {_size(output_bytes)} for the output"
    free = " and ".join(f"{folder} has {_size(free_bytes(folder))}" for folder in dict.fromkeys(folders))
    hint = "Free some space, or set TMPDIR to a folder on a larger disk."
    raise UsageError(f"{name} needs at least {needs}, but {free} free", hint)


def refuse_beyond_memory(name: Path, needed: int, purpose: str) -> None:
    """`needed` must be a lower bound."""
    limit = memory_limit()
    if limit is not None and needed > limit:
        message = f"{name} needs at least {_size(needed)} of memory {purpose}, and a job can have {_size(limit)} here"
        raise UsageError(message, "Use a machine or a container with more memory, or add swap.")


def free_bytes(folder: Path) -> int:
    free = shutil.disk_usage(folder).free
    limit = memory_limit()
    if limit is not None and _is_in_memory(folder):
        # ramfs has no size, and reports that nothing is free.
        return min(free, limit) if shutil.disk_usage(folder).total else limit
    return free


def memory_limit() -> int | None:
    """With swap, and within a container's limit. None where swap grows as needed, as on macOS and Windows."""
    kibibytes = dict(re.findall(r"(\w+): +(\d+) kB", _text_of(PROC / "meminfo")))
    if "MemTotal" not in kibibytes:
        return None
    memory = 1024 * int(kibibytes["MemTotal"])
    swap = 1024 * int(kibibytes.get("SwapTotal", 0))
    return _within_cgroups(memory, "memory.max", "memory/memory.limit_in_bytes") + _within_cgroups(
        swap, "memory.swap.max"
    )


def _within_cgroups(amount: int, *limit_files: str) -> int:
    limits = [_text_of(CGROUPS / name).strip() for name in limit_files]
    return min([amount, *(int(limit) for limit in limits if limit.isdigit())])


def _is_in_memory(folder: Path) -> bool:
    kinds = {}
    for line in _text_of(PROC / "self/mounts").splitlines():
        _, mount_point, kind, *_ = line.split()
        kinds[Path(mount_point.replace(r"\040", " "))] = kind
    folder = folder.resolve()
    nearest = next((place for place in (folder, *folder.parents) if place in kinds), None)
    return nearest is not None and kinds[nearest] in IN_MEMORY


def _text_of(path: Path) -> str:
    """Empty on a system that has no such file."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB"
