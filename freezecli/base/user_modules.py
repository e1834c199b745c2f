"""Import a user's own modules, as they are now."""

import contextlib
import functools
import importlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from freezecli.base.digests import stamp_of

# The modules that were imported from a user's folder, each with its file and that file's stamp.
_IMPORTED: dict[str, tuple[Path, object]] = {}


@contextlib.contextmanager
def importable(folder: Path) -> Iterator[None]:
    """Search the folder first. If a module that an earlier job took from a folder was edited, all are read again."""
    folder = folder.resolve()
    if any(not file.is_relative_to(folder) or _stamp(file) != stamp for file, stamp in _IMPORTED.values()):
        for name in _IMPORTED:
            sys.modules.pop(name, None)
        _IMPORTED.clear()
    importlib.invalidate_caches()
    known, wrote_none = set(sys.modules), sys.dont_write_bytecode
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
                _IMPORTED[name] = file, _stamp(file)


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether a file belongs to Python, to an installed package or to freezecli."""
    return file.startswith("<frozen") or os.path.realpath(file).startswith(_installed_folders())


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    ours = str(Path(__file__).parents[1])
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), ours]
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def _stamp(file: Path) -> object:
    return stamp_of(file) if file.exists() else None
