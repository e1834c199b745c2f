"""Follow the sizes inside tensors, so that they stay symbolic. Tracing records `n // 2` as an operator on a tensor."""

import operator
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.torchscript.lift import numbers
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import fake_of, is_tensor, number_type

# These hold any size exactly.
EXACT = (torch.int64, torch.float64, torch.float32)
LARGEST_EXACT_TERM = 16
BINARY = {
    **{name: name for name in ("add", "sub", "mul", "remainder", "min", "max")},
    **{"floor_divide": "floordiv", "minimum": "min", "maximum": "max"},
}
KEEP_WHOLE_NUMBERS = {"clone", "detach", "alias", "to", "type_as", "floor", "ceil", "trunc", "round"}


def result_of(builder: Builder, name: str, named: dict[str, Any]) -> Any:
    """The whole number in an operator's result, or a quotient of two, if that follows from its operands. Else None."""
    x = named.get("self")
    if not is_tensor(x) or "out" in named:
        return None
    if x in builder.quotients and name in ("floor", "ceil"):
        return numbers.compute(builder, name, [builder.quotients[x]])
    if x in builder.quotients and name == "to" and named.get("dtype") in (torch.float32, torch.float64):
        return builder.quotients[x]
    if (left := _whole_in(builder, x)) is None:
        return None
    if name in KEEP_WHOLE_NUMBERS:
        return None if named.get("decimals") else left
    if name == "neg":
        return builder.call(operator.neg, left)
    if name.startswith("clamp"):
        return _clamped(builder, left, named)
    right = _whole_in(builder, named.get("other"))
    if right is None and name == "mul":
        return _scaled(builder, left, named["other"])
    if right is None or named.get("alpha", 1) != 1:
        return None
    if name == "div":
        return _divided(builder, left, right, named.get("rounding_mode"))
    if name == "rsub":
        name, left, right = "sub", right, left
    return (
        numbers.convert(builder, numbers.compute(builder, BINARY[name], [left, right]), int) if name in BINARY else None
    )


def attach(builder: Builder, tensor: fx.Node, shadow: Any) -> None:
    dtype = fake_of(tensor).dtype
    if tensor.graph is not builder.region.module.graph or dtype not in EXACT:
        return
    if not isinstance(shadow, fx.Node):
        builder.known.setdefault(tensor, torch.tensor(shadow, dtype=dtype))
    else:
        (builder.shadows if number_type(shadow) is int else builder.quotients)[tensor] = shadow


def _whole_in(builder: Builder, value: Any) -> Any:
    if is_tensor(value):
        if fake_of(value).dim() or fake_of(value).dtype not in EXACT:
            return None
        value = builder.known[value].item() if value in builder.known else builder.shadows.get(value)
    if type(value) is float and value.is_integer():
        return int(value)
    return value if number_type(value) is int else None


def _scaled(builder: Builder, number: Any, factor: Any) -> Any:
    """A size times a factor such as 0.5 or 1.25, as a quotient. With any other factor the product is rounded."""
    if is_tensor(factor) and factor in builder.known and not fake_of(factor).dim():
        factor = builder.known[factor].item()
    if type(factor) is not float or not 0 < factor < LARGEST_EXACT_TERM:
        return None
    numerator, denominator = factor.as_integer_ratio()
    if max(numerator, denominator) > LARGEST_EXACT_TERM:
        return None
    return builder.call(operator.truediv, builder.call(operator.mul, number, numerator), denominator)


def _clamped(builder: Builder, number: Any, named: dict[str, Any]) -> Any:
    for bound, pick in (("min", "max"), ("max", "min")):
        if named.get(bound) is not None:
            if (limit := _whole_in(builder, named[bound])) is None:
                return None
            number = numbers.compute(builder, pick, [number, limit])
    return number


def _divided(builder: Builder, left: Any, right: Any, rounding: str | None) -> Any:
    if not _torch.is_known(fake_of(right) != 0):
        return None
    if rounding is None:
        return builder.call(operator.truediv, left, right)
    is_positive = _torch.is_known(fake_of(left) >= 0) and _torch.is_known(fake_of(right) > 0)
    return builder.call(operator.floordiv, left, right) if rounding == "floor" or is_positive else None


def as_vector(builder: Builder, sizes: list[Any]) -> Any:
    if not any(isinstance(size, fx.Node) for size in sizes):
        return builder.own_copy(torch.tensor(sizes, dtype=torch.int64))
    vector = builder.call(aten.stack.default, [builder.tensor_of(size) for size in sizes])
    builder.shadow_vectors[vector] = sizes
    return vector


def part_of_vector(builder: Builder, name: str, named: dict[str, Any]) -> Any:
    """What `select` or `slice` takes from a vector of sizes. None for any other call."""
    sizes = builder.shadow_vectors.get(named["self"]) if name in ("select", "slice") else None
    if not sizes or any(isinstance(each, fx.Node) for key, each in named.items() if key != "self"):
        return None
    if name == "select":
        return builder.tensor_of(sizes[named["index"]])
    return as_vector(builder, sizes[named["start"] : named["end"] : named["step"]])
