"""Keep a model of pictures off its shortcut for the size that it was trained at.

Many resample their table of positions, unless the picture has the table's own size:

    if not torch.jit.is_tracing() and num_patches == num_positions and height == width:

Recorded as it is, that test becomes a condition, and the file rejects either that size or all others. The general way
is the library's own for exports, and verification probes that size (`Hints.trained_sizes`).
"""

import ast
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from unittest import mock

import torch

from freezecli.formats.python.syntax import parsed

ARCHITECTURES = "transformers.models."


@contextlib.contextmanager
def without_size_shortcuts() -> Iterator[None]:
    """Only those tests are told of a trace. Others would take sizes for tensors, or leave out the cache."""
    really_is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

    def is_tracing() -> bool:
        own_frame = inspect.currentframe()
        assert own_frame is not None and own_frame.f_back is not None
        asker = own_frame.f_back
        is_architecture = str(asker.f_globals.get("__name__")).startswith(ARCHITECTURES)
        if is_architecture and asker.f_lineno in _lines_that_test_equality(asker.f_code.co_filename):
            return True
        return really_is_tracing()

    with mock.patch.object(torch.jit, "is_tracing", is_tracing):
        yield


@functools.cache
def _lines_that_test_equality(file: str) -> set[int]:
    """Those of each `if` that has `==` or `!=` in its test."""
    lines: set[int] = set()
    for node in ast.walk(parsed(file) or ast.Pass()):
        if not isinstance(node, ast.If):
            continue
        if any(isinstance(part, ast.Eq | ast.NotEq) for part in ast.walk(node.test)):
            lines.update(range(node.test.lineno, (node.test.end_lineno or node.test.lineno) + 1))
    return lines
