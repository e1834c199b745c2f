"""Arithmetic on numbers that are not known until run time, such as free sizes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.formats.torchscript.lift.builder import NUMBER_DTYPES, Builder, aten
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, number_type

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "pow", "floordiv")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "remainder": operator.mod,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__not__": torch.sym_not,
    "min": torch.sym_min,
    "max": torch.sym_max,
}


def compute(builder: Builder, name: str, arguments: list[Any]) -> Any:
    """Record the operation that TorchScript calls `name`."""
    if name in ("Int", "Float", "Bool", "ScalarImplicit"):
        return arguments[0]
    if name == "sqrt":
        return builder.call(operator.pow, convert(builder, arguments[0], float), 0.5)
    if name == "__range_length":
        return _range_length(builder, *arguments)
    if name == "__derive_index":
        index, start, step = arguments
        return builder.call(operator.add, builder.call(operator.mul, index, step), start)
    if name in ("floor", "ceil"):
        return _rounded(builder, name, arguments[0])
    if name in OPERATORS:
        return builder.call(OPERATORS[name], *arguments)
    if len(arguments) == 1 and hasattr(aten, name):
        tensor = builder.tensor_of(convert(builder, arguments[0], float))
        return builder.number_in(builder.call(getattr(aten, name).default, tensor))
    raise CannotLift(f"`{name}` is not supported on a number that depends on the input")


def convert(builder: Builder, number: Any, wanted: type) -> Any:
    found = number_type(number)
    if found is wanted:
        return number
    if fake_of(number) is number:
        return wanted(number)
    if wanted is int and number.target is torch.sym_float:
        return number.args[0]
    if wanted is bool:
        return builder.call(operator.ne, number, 0)
    if found is bool:
        tensor = builder.call(aten.to.dtype, builder.tensor_of(number), NUMBER_DTYPES[wanted])
        return builder.call(aten.item.default, tensor)
    return builder.call(torch.sym_float if wanted is float else math.trunc, number)


def _rounded(builder: Builder, name: str, number: Any) -> Any:
    """By floor division: a .pt2 cannot hold `math.floor` or `math.ceil`."""
    if number_type(number) is not float:
        return number
    if isinstance(number, fx.Node) and number.target is operator.truediv:
        dividend, divisor = number.args
        if number.graph is builder.region.module.graph and number_type(dividend) is number_type(divisor) is int:
            if name == "floor":
                return builder.call(operator.floordiv, dividend, divisor)
            if isinstance(divisor, int) and divisor > 0:
                return builder.call(operator.floordiv, builder.call(operator.add, dividend, divisor - 1), divisor)
    sign = 1 if name == "floor" else -1
    whole = builder.call(operator.floordiv, builder.call(operator.mul, number, float(sign)), 1.0)
    return builder.call(operator.mul, convert(builder, whole, int), sign)


def _range_length(builder: Builder, start: Any, stop: Any, step: Any) -> Any:
    if not isinstance(step, int):
        raise CannotLift("the step of a `range` depends on the input")
    if step <= 0:
        start, stop = stop, start
    span = builder.call(operator.sub, stop, start)
    rounded_up = builder.call(operator.floordiv, builder.call(operator.add, span, abs(step) - 1), abs(step))
    return builder.call(torch.sym_max, rounded_up, 0)


def both(builder: Builder, first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return first and second
    if isinstance(second, bool):
        return second and first
    return builder.call(operator.and_, first, second)


def either(builder: Builder, first: Any, second: Any) -> Any:
    if isinstance(first, bool):
        return first or second
    if isinstance(second, bool):
        return second or first
    return builder.call(operator.or_, first, second)


def negation(builder: Builder, condition: Any) -> Any:
    return builder.call(torch.sym_not, condition)
