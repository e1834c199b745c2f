"""Write beside the destination, and move into place only what has been verified."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from freezecli.errors import UsageError


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a path with the output's name in a hidden folder on its file system, which is removed afterwards."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".freezecli-", dir=output.parent) as folder:
            yield Path(folder, output.name)
    except OSError as error:
        raise UsageError(
            f"cannot write {output}: {error.strerror or error}", "Free some space, or name another place with -o."
        ) from error


def publish(stage: Path, output: Path, companions: Sequence[Path] = ()) -> None:
    """Rename the staged file into place, with those of the output's companion files that were staged.

    An earlier output is moved aside before its companions change, so that it never pairs with this run's.
    """
    fresh = [path for path in companions if stage.with_name(path.name).exists()]
    earlier = [path for path in companions if path.exists() and (output.exists() or path in fresh)]
    if (fresh or earlier) and output.exists():
        earlier.insert(0, output)
    moves = [(path, stage.with_name(f"earlier.{path.name}")) for path in earlier]
    moves += [(stage.with_name(path.name), path) for path in [*fresh, output]]
    with contextlib.ExitStack() as undo:
        for origin, destination in moves:
            origin.replace(destination)
            undo.callback(destination.replace, origin)
        undo.pop_all()


def is_same_file(first: Path, second: Path) -> bool:
    return first.samefile(second) if first.exists() and second.exists() else first.resolve() == second.resolve()
