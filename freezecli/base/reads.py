"""Notice which files a user's code opens or looks for, and which folders it lists."""

import contextlib
import functools
import os
import stat
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from freezecli.base.digests import stamp_of
from freezecli.base.installed import is_installed

SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
# They search Python's path, or read source code to show it.
MACHINERY = {"importlib", "_frozen_importlib_external", "zipimport", "linecache", "tokenize", "pkgutil"}
WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# Functions that open a file in native code, where no audit event tells of it. Most others first ask whether it exists.
NATIVE_READERS = {"safetensors": "safe_open", "torch": "from_file"}
Stamp = tuple[int, ...] | None


@dataclass
class Reads:
    # Each with its stamp when it was read. None if it was looked for in vain.
    files: dict[Path, Stamp] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)

    def update(self, other: "Reads") -> None:
        self.files.update(other.files)
        self.folders.update(other.folders)

    def are_current(self) -> bool:
        return all(_stamp(file) == stamp for file, stamp in self.files.items())

    def note(self, file: Path) -> None:
        self.files[file.absolute()] = _stamp(file)


def _stamp(file: Path) -> Stamp:
    try:
        return stamp_of(file)
    except (OSError, ValueError):
        return None


class _Listener:
    def __init__(self) -> None:
        self.reads = Reads()
        self.written: set[Path] = set()
        self._is_busy = False

    def hear(self, what: str, name: object, caller: types.FrameType | None) -> None:
        if self._is_busy or not isinstance(name, str | bytes | os.PathLike):
            return
        if caller and str(caller.f_globals.get("__name__")).partition(".")[0] in MACHINERY:
            return
        self._is_busy = True  # looking at the file is heard too
        try:
            with contextlib.suppress(OSError, ValueError):
                self._note(what, Path(os.fsdecode(name)).absolute())
        finally:
            self._is_busy = False

    def _note(self, what: str, path: Path) -> None:
        if f"{path}/".startswith(SYSTEM_FOLDERS) and not path.is_relative_to("/dev/shm"):
            return
        if is_installed(str(path)) and not (what == "read" and _is_package_data(path)):
            return
        if what == "write":
            self.written.add(path)
        elif what == "list":
            self.reads.folders.add(path)
        elif not path.exists() or stat.S_ISREG(path.stat().st_mode):
            self.reads.note(path)


def _is_package_data(path: Path) -> bool:
    return path.is_file() and path.suffix not in (".py", ".pyc") and ".dist-info" not in str(path)


_LISTENERS: list[_Listener] = []


@contextlib.contextmanager
def noting_reads() -> Iterator[Reads]:
    """The result is complete on leaving. What the code wrote itself is no part of it."""
    _add_audit_hook()
    listener = _Listener()
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(os, "stat", _telling(os.stat, "look")))
        for module, name in _native_readers():
            stack.enter_context(mock.patch.object(module, name, _telling(getattr(module, name), "read")))
        _LISTENERS.append(listener)
        stack.callback(_LISTENERS.remove, listener)
        yield listener.reads
    for file, stamp in list(listener.reads.files.items()):
        was_temporary = stamp is not None and not file.exists()
        if file in listener.written or was_temporary or file.is_dir():
            del listener.reads.files[file]


def _native_readers() -> Iterator[tuple[types.ModuleType, str]]:
    """Under each module that has imported one."""
    for package, name in NATIVE_READERS.items():
        try:
            reader = getattr(__import__(package), name)
        except ImportError:
            continue
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is reader:
                yield module, name


def _telling(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def telling(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("dir_fd"):
            _tell(what, args[0] if args else kwargs.get("filename"))
        return function(*args, **kwargs)

    return telling


@functools.cache
def _add_audit_hook() -> None:
    """Once, since a hook cannot be removed."""
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _LISTENERS:
        return
    if event == "open":
        name, _, flags = arguments
        _tell("write" if flags & WRITING else "read", name)
    elif event == "sqlite3.connect":
        _tell("read", arguments[0])
    elif event in ("os.listdir", "os.scandir"):
        _tell("list", arguments[0] or ".")


def _tell(what: str, name: object) -> None:
    for listener in _LISTENERS:
        # Two frames up is the code that opens the file.
        listener.hear(what, name, sys._getframe(1).f_back)
