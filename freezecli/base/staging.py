"""Write beside the destination, and move into place only what has been verified.

Each run stages in a hidden folder that it keeps locked. Renames happen under a lock on the destination's folder, and
a journal lets whoever finds an unlocked staging folder undo a publication that was cut short.
"""

import contextlib
import errno
import filecmp
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from freezecli.base.announcements import announce
from freezecli.base.errors import FreezeError, UsageError

if sys.platform != "win32":
    import fcntl

PREFIX = ".freezecli-"
PROBE_BYTES = 1 << 16
NO_SPACE_HINT = "Free some space, or name another place with -o."


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a path with the output's name in a hidden folder on its file system, which is removed afterwards."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        announce(folder=str(output.parent.absolute()))
        with contextlib.ExitStack() as cleanup:
            with _locked(output.parent):
                _sweep(output.parent)
                folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=output.parent))
                cleanup.enter_context(_locked(folder))
                cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "new").mkdir()
            with _failed_writes_explained(folder):
                yield folder / "new" / output.name
    except OSError as error:
        raise _cannot_write(output, error) from error


def check_writable(output: Path) -> None:
    """Refuse an output that cannot be written, before anybody waits for it."""
    folder = next(each for each in output.absolute().parents if os.path.lexists(each))
    if not folder.is_dir():
        raise UsageError(f"cannot write {output}: {folder} is not a folder", "Name another place with -o.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _cannot_write(output, PermissionError(errno.EACCES, "the folder is read-only"))


def publish(
    stage: Path, output: Path, companions: Sequence[Path] = (), is_ours: Callable[[Path], bool] = lambda _: True
) -> None:
    """Rename the staged file into place, with those of the output's companion files that were staged.

    An earlier output is moved aside before its companions change, so that it never pairs with this run's.
    A file of a companion's name that is not ours is never removed or changed. A companion may lie in a subfolder.
    """
    folder = stage.parent.parent
    with _locked(output.parent):
        _sweep(output.parent)
        names = [path.relative_to(output.parent).as_posix() for path in companions]
        fresh = [name for name in names if (stage.parent / name).exists()]
        there = [name for name in names if os.path.lexists(output.parent / name)]
        stale = [name for name in there if _may_go(output.parent / name, stage.parent / name, stage, is_ours)]
        if not (fresh or stale):
            stage.replace(output)
            return
        if blocked := [name for name in stale if (output.parent / name).is_dir()]:
            raise IsADirectoryError(errno.EISDIR, f"{blocked[0]} is a folder")
        (folder / "earlier").mkdir()
        (folder / "journal").write_text(json.dumps({"output": output.name, "companions": fresh}))
        if os.path.lexists(output):
            stale.insert(0, output.name)
        try:
            for name in stale:
                _move(name, output.parent, folder / "earlier")
            for name in [*fresh, output.name]:
                _move(name, stage.parent, output.parent)
        finally:
            _undo_unfinished(folder)


def _move(name: str, origin: Path, destination: Path) -> None:
    """The subfolders in the name are made as needed, and removed once they are empty."""
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    (origin / name).replace(destination / name)
    with contextlib.suppress(OSError):
        for subfolder in Path(name).parents[:-1]:
            (origin / subfolder).rmdir()


def stays_inside(name: str) -> bool:
    """Whether a name from a file leads to a place within the folder that it is joined to."""
    return not Path(name).anchor and ".." not in Path(name).parts


def _may_go(path: Path, new: Path, stage: Path, is_ours: Callable[[Path], bool]) -> bool:
    if not path.is_file() or is_ours(path):
        return True
    if new.exists() and not filecmp.cmp(path, new, shallow=False):
        hint = "Move it away, or name another output with -o."
        raise UsageError(f"{path} is in the way, and is no part of an earlier {stage.name}", hint)
    return new.exists()


def write_text(path: Path, text: str) -> None:
    with staged(path) as stage:
        stage.write_text(text, encoding="utf-8", errors="backslashreplace")
        publish(stage, path)


def recover(folder: Path) -> None:
    """Put back what runs that died had moved aside, and remove what they staged."""
    with contextlib.suppress(OSError), _locked(folder):
        _sweep(folder)


def is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()


def _sweep(folder: Path) -> None:
    for abandoned in [path for path in folder.glob(PREFIX + "*") if path.is_dir() and not path.is_symlink()]:
        with contextlib.suppress(OSError), _locked(abandoned, wait=False) as is_ours:
            if is_ours and {path.name for path in abandoned.iterdir()} <= {"new", "earlier", "journal"}:
                _undo_unfinished(abandoned)
                shutil.rmtree(abandoned)


def _undo_unfinished(folder: Path) -> None:
    """Put back the files that an unfinished publication moved. This may itself be cut short and run again."""
    try:
        journal = json.loads((folder / "journal").read_text())
    except (OSError, ValueError):
        return  # nothing is moved before the journal is whole
    output = Path(journal["output"]).name
    if (folder / "new" / output).exists():
        for name in filter(stays_inside, journal["companions"]):
            if not (folder / "new" / name).exists():
                _move(name, folder.parent, folder / "new")
        earlier = folder / "earlier"
        files = [path for path in earlier.rglob("*") if path.is_symlink() or not path.is_dir()]
        for path in sorted(files, key=lambda path: path == earlier / output):
            _move(path.relative_to(earlier).as_posix(), earlier, folder.parent)
    (folder / "journal").unlink()


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether the lock is held. Windows and some network file systems cannot lock a folder."""
    with contextlib.ExitStack() as stack:
        is_held = False
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                is_held = True
        yield is_held


@contextlib.contextmanager
def _failed_writes_explained(folder: Path) -> Iterator[None]:
    """Find the system's reason for a failed write: torch's archive writer reports a full disk as a RuntimeError."""
    try:
        yield
    except FreezeError:
        raise
    except OSError as error:
        named = [
            Path(os.fsdecode(each))
            for each in (error.filename, error.filename2)
            if isinstance(each, str | bytes | Path)
        ]
        if named and not any(
            each.absolute().is_relative_to(folder.absolute()) or each == folder.parent for each in named
        ):
            raise UsageError(f"cannot read {named[0]}: {error.strerror}", "Check that file, and run again.") from error
        raise
    except Exception as error:  # each library reports a full disk in its own way; any other error passes on
        if failure := _failure_to_grow(folder):
            raise failure from error
        raise


def failed_write(folder: Path) -> UsageError | None:
    """After a crash: why a file that was being staged here cannot grow, if it cannot. torch aborts on that."""
    for abandoned in folder.glob(PREFIX + "*"):
        with _locked(abandoned, wait=False) as is_ours:
            if is_ours and (error := _failure_to_grow(abandoned)):
                return _cannot_write(f"in {folder}", error)
    return None


def _failure_to_grow(folder: Path) -> OSError | None:
    largest = max((path for path in folder.rglob("*") if path.is_file()), key=os.path.getsize, default=folder / "new/0")
    try:
        with largest.open("ab") as file:
            file.write(bytes(PROBE_BYTES))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return error
    return None


def _cannot_write(output: Path | str, error: OSError) -> UsageError:
    is_access = error.errno in (errno.EACCES, errno.EPERM, errno.EROFS)
    hint = "Make the folder writable, or name another place with -o." if is_access else NO_SPACE_HINT
    return UsageError(f"cannot write {output}: {error.strerror or error}", hint)
