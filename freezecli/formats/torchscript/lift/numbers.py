"""Arithmetic on numbers that are not known until run time, such as free sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from freezecli.formats.exported import _torch
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, number_type

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": torch.sym_not,
    "floor": math.floor,
    "ceil": math.ceil,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def compute(builder: Builder, name: str, arguments: list[Any], result_type: type | None) -> Any:
    """`name` is TorchScript's for the operation."""
    if name in ("Int", "Float", "Bool", "ScalarImplicit"):
        result = arguments[0]
    elif name == "sqrt":
        result = builder.call(operator.pow, convert(builder, arguments[0], float), 0.5)
    elif name == "__range_length":
        result = _range_length(builder, *arguments)
    elif name == "__derive_index":
        index, start, step = arguments
        result = builder.call(operator.add, builder.call(operator.mul, index, step), start)
    elif name in OPERATORS:
        result = builder.call(OPERATORS[name], *arguments)
    elif len(arguments) == 1 and hasattr(aten, name):
        tensor = builder.tensor_of(convert(builder, arguments[0], float))
        result = builder.number_in(builder.call(getattr(aten, name).default, tensor))
    else:
        raise CannotLift(f"`{name}` is not supported on a number that depends on the input")
    return convert(builder, result, result_type) if result_type else result


def convert(builder: Builder, number: Any, wanted: type) -> Any:
    found = number_type(number)
    if found is wanted or fake_of(number) is number:
        return wanted(number) if found is not wanted else number
    if wanted is bool:
        return builder.call(operator.ne, number, 0)
    if found is bool:
        return builder.call(aten.item.default, builder.call(aten.to.dtype, builder.tensor_of(number), _dtype(wanted)))
    return builder.call(torch.sym_float if wanted is float else math.trunc, number)


def _dtype(wanted: type) -> torch.dtype:
    return torch.float64 if wanted is float else torch.int64


def _range_length(builder: Builder, start: Any, stop: Any, step: Any) -> Any:
    if not isinstance(step, int):
        raise CannotLift("the step of a `range` depends on the input")
    span = builder.call(operator.sub, *((stop, start) if step > 0 else (start, stop)))
    rounded_up = builder.call(operator.floordiv, builder.call(operator.add, span, abs(step) - 1), abs(step))
    return builder.call(torch.sym_max, rounded_up, 0)


def both(builder: Builder, first: Any, second: Any) -> Any:
    if isinstance(first, bool) or isinstance(second, bool):
        constant, other = (first, second) if isinstance(first, bool) else (second, first)
        return other if constant else False
    return builder.call(operator.and_, first, second)


def either(builder: Builder, first: Any, second: Any) -> Any:
    if isinstance(first, bool) or isinstance(second, bool):
        constant, other = (first, second) if isinstance(first, bool) else (second, first)
        return True if constant else other
    return builder.call(operator.or_, first, second)


def negation(builder: Builder, condition: Any) -> Any:
    return builder.call(torch.sym_not, condition)


def require(builder: Builder, condition: Any, line: str) -> None:
    """The source raises unless the condition holds. Outside branches and loops, what follows may rely on it."""
    if isinstance(condition, bool):
        return
    builder.record(_torch.ASSERT_SCALAR, (condition, f"the model rejects this input at `{line}`"), {}, None)
    if builder.region is builder.root:
        try:
            _torch.assume(fake_of(condition))
        except RuntimeError as error:
            raise CannotLift("a free axis cannot stay free: this check allows only its example size") from error
        builder.check_free_sizes("this check")
