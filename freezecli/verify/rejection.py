"""Tell a model that rejects a call from a fault of ours around that call."""

import contextlib
import traceback
from collections.abc import Iterator

from freezecli.base.errors import is_out_of_memory
from freezecli.core.results import Results


class Rejection(Exception):
    """The model raised on a call, was stopped by the guard, or ran out of memory."""

    def __init__(self, error: Exception) -> None:
        super().__init__(str(error))
        self.error = error


class Stopped(Exception):
    """The guard ended a call on purpose."""


@contextlib.contextmanager
def as_rejection() -> Iterator[None]:
    """Raise what a model raises as a Rejection. It goes around `Runner.call` and nothing else."""
    try:
        yield
    except Exception as error:  # a model is its author's code, and may raise anything
        if _is_fault_in_copying(error):
            raise
        raise Rejection(error) from error


def _is_fault_in_copying(error: Exception) -> bool:
    """Whether the error arose where a runner copies the arguments or the results, which is no part of the model."""
    if isinstance(error, Stopped) or is_out_of_memory(error):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == Results.__module__ for frame, _ in frames)
