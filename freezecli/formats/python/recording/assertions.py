"""Record `assert` and `raise` on a tensor's values as assertions, which become the file's conditions.

if (scale <= 0).any():                assert_async(logical_not(any(le(scale, 0))))
    raise ValueError("...")     ->
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from freezecli.base.names import module_label
from freezecli.formats.exported._torch import ASSERT_TENSOR
from freezecli.formats.exported.graph.nodes import all_calls, module_path
from freezecli.formats.python.recording import _torch
from freezecli.formats.python.recording.arms import Check, answer_that_skips_a_report, check_at
from freezecli.formats.python.recording.operators import Operators

# Begins the message of such an assertion until the program is complete, when its module is known.
MARK = "freezecli check: "


@contextlib.contextmanager
def checks_recorded(operators: Operators) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cls in (_torch.FakeTensor, torch.SymBool):
            stack.enter_context(mock.patch.object(cls, "__bool__", _answering_checks(cls.__bool__, operators)))
        for name, as_tensor in (("equal", _equal), ("allclose", _allclose)):
            for owner in (torch, _torch.FakeTensor):
                stack.enter_context(mock.patch.object(owner, name, _on_fakes(getattr(owner, name), as_tensor)))
        stack.enter_context(_torch.asserting_plainly())
        stack.enter_context(_torch.handling_checks(functools.partial(_record_torchs_check, operators)))
        yield


def _answering_checks(truth_of: Callable[[Any], bool], operators: Operators) -> Callable[[Any], bool]:
    def answer(value: Any) -> bool:
        if operators.is_inside_one or not _torch.is_decided_by_data(value):
            return truth_of(value)
        if isinstance(value, torch.SymBool) and not _torch.is_undecided(value):
            return truth_of(value)
        frame = _caller()
        if check := check_at(frame):
            _require(value, check.passes_on, _message(check, frame))
            return check.passes_on
        skipping = answer_that_skips_a_report(frame)
        if skipping is None:
            return truth_of(value)
        return skipping

    return answer


def _caller() -> types.FrameType:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    assert frame is not None
    return frame


def _record_torchs_check(operators: Operators, truth: torch.SymBool, message: Any) -> bool:
    if operators.is_inside_one:
        return False
    _require(truth, True, _fixed_text_of(message))
    return True


def _fixed_text_of(message: Any) -> str:
    """The text that a function would give, without calling it: what it fills in has no values yet."""
    if not isinstance(message, types.FunctionType):
        return ""
    candidates = [*inspect.getclosurevars(message).nonlocals.values(), *message.__code__.co_consts]
    return next((text for text in candidates if isinstance(text, str)), "")


def require(test: Tensor, message: str) -> None:
    """For code of ours that goes into a file. It raises when run eagerly, and is a condition once recorded."""
    ASSERT_TENSOR(test, MARK + message)


def _require(value: Any, passes_on: bool, message: str) -> None:
    if isinstance(value, torch.SymBool):
        value = torch.scalar_tensor(value, dtype=torch.bool)  # type: ignore[arg-type]
    if value.dtype is not torch.bool:
        value = value != 0
    if value.dim():
        value = value.reshape(())
    if not passes_on:
        value = value.logical_not()
    ASSERT_TENSOR(value, MARK + message)


def _message(check: Check, frame: types.FrameType) -> str:
    """The messages of torch.distributions are nearly all filled in."""
    names = frame.f_locals
    distribution = names.get("self")
    if isinstance(distribution, torch.distributions.Distribution) and frame.f_globals["__name__"].startswith("torch."):
        return f"{names.get('param', 'the value')} of {type(distribution).__name__} must be valid"
    if frame.f_globals is vars(_torch):  # the stand-in for torch's own function of asserting
        return str(names["message"])
    return check.message


def _on_fakes(original: Callable[..., Any], as_tensor: Callable[..., Tensor]) -> Callable[..., Any]:
    """These functions give a Python boolean, which a fake tensor cannot. They give a tensor of one in its place."""

    def compare(first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Any:
        if _torch.is_decided_by_data(first) or _torch.is_decided_by_data(second):
            return as_tensor(first, second, *args, **kwargs)
        return original(first, second, *args, **kwargs)

    return compare


def _equal(first: Tensor, second: Tensor) -> Tensor:
    if first.shape != second.shape:
        return torch.tensor(False)
    return (first == second).all()


def _allclose(first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.isclose(first, second, *args, **kwargs).all()


def name_checks(module: fx.GraphModule) -> None:
    """By the author's message: the line of code must not get into the file."""
    for node in all_calls(module):
        if node.target is not ASSERT_TENSOR or not str(node.args[1]).startswith(MARK):
            continue
        message = str(node.args[1]).removeprefix(MARK)
        place = module_label(module_path(node))
        text = f"a check in {place} passes"
        if message:
            text = f"the check '{message}' in {place} passes"
        node.update_arg(1, f"the model requires that {text}")
        node.meta["custom"] = node.meta.get("custom", {}) | {"condition": text}
