"""Replace functions that transformers repeats, under one name, in the code of each architecture that uses them."""

import contextlib
import sys
import types
from collections.abc import Iterator, Mapping
from unittest import mock

from torch import nn


def code_of(model: nn.Module) -> set[types.ModuleType]:
    """The Python modules that define its layers."""
    return {sys.modules[type(module).__module__] for module in model.modules()}


@contextlib.contextmanager
def replacing(model: nn.Module, functions: Mapping[str, object]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for code in code_of(model):
            for name in functions.keys() & vars(code).keys():
                stack.enter_context(mock.patch.object(code, name, functions[name]))
        yield
