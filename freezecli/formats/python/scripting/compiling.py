"""Script a piece of a model, or say in a line why that cannot be done."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from freezecli.base.errors import FreezeError, cause_of, is_out_of_memory
from freezecli.formats.python.scripting import _torch


class CannotScript(Exception):
    """The text says why, and may be empty."""


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except FreezeError as error:
        raise CannotScript(error.message) from error
    except Exception as error:  # the compiler and the tracer raise any kind, and so does the model's code under them
        if isinstance(error, CannotScript) or is_out_of_memory(error):
            raise
        raise CannotScript(cause_of(error).removesuffix(":")) from error


def scripted(code: Any) -> Any:
    """A module or a function."""
    with explained(), warnings.catch_warnings(action="ignore"):
        return _torch.script(code)
