"""Import a user's own modules, as they are now."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

from freezecli.base.reads import Reads, noting_reads

# The modules that were imported from a user's folder, each with its file.
_IMPORTED: dict[str, Path] = {}
# Those files, and the ones whose content the modules may have kept.
_READS = Reads()
# Whoever wants to know what a recipe's own code reads.
_COLLECTORS: list[Reads] = []


@contextlib.contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Search the folder first. If a module that an earlier job took from a folder is outdated, all are read again."""
    folder = folder.resolve()
    if not (_READS.are_current() and all(file.is_relative_to(folder) for file in _IMPORTED.values())):
        for name in _IMPORTED:
            sys.modules.pop(name, None)
        _IMPORTED.clear()
        _READS.files.clear()
        _READS.folders.clear()
    importlib.invalidate_caches()
    known = set(sys.modules)
    wrote_none = sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    # Python takes bytecode as current if the source's size and second agree, which would hide a quick edit.
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        sys.path.remove(str(folder))
        for name in sys.modules.keys() - known:
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            top = folder / name.partition(".")[0]
            if file == top.with_suffix(".py") or file.is_relative_to(top):
                _IMPORTED[name] = file
                _READS.note(file)


def with_earlier_reads(reads: Reads, *, but: Path | None) -> Reads:
    """Add what earlier jobs read: a module that stays imported does not read it again.

    `but` is a file that runs anew in each job. If it imports no module of the user's, nothing stays.
    """
    if set(_IMPORTED.values()) <= {but}:
        return reads
    _READS.update(reads)
    return Reads(dict(_READS.files), set(_READS.folders))


@contextlib.contextmanager
def running_recipe_code(folder: Path) -> Iterator[None]:
    """For a pass or a metric of the user's. What it reads can change the file or its verdict."""
    with importable(folder), noting_reads() as reads:
        yield
    for collector in _COLLECTORS:
        collector.update(with_earlier_reads(reads, but=None))


@contextlib.contextmanager
def reads_of_recipe_code() -> Iterator[Reads]:
    reads = Reads()
    _COLLECTORS.append(reads)
    try:
        yield reads
    finally:
        _COLLECTORS.pop()
