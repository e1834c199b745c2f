"""Division, remainders and powers, which must be exact. The library and onnxruntime take integers through floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.elementary import has_sign_bit
from freezecli.formats.onnx.operators.loops import repeated
from freezecli.formats.onnx.operators.tools import is_integer, onnx_node, promoted


def _broadcast(op_type: str, x: Tensor, y: Tensor, **attributes: Any) -> Tensor:
    return onnx_node(op_type, x, y, like=x + y, **attributes)


def _signs_differ(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _fmod(dividend: Any, divisor: Any) -> Any:
    x, y = promoted(dividend, divisor)
    return x - _broadcast("Div", x, y) * y if is_integer(x) else _broadcast("Mod", x, y, fmod=1)


def _remainder(dividend: Any, divisor: Any) -> Tensor:
    x, y = promoted(dividend, divisor)
    if is_integer(x):
        return _broadcast("Mod", x, y)
    rest = _broadcast("Mod", x, y, fmod=1)
    return torch.where(_signs_differ(rest, y), rest + y, rest)


def _floor_divide(dividend: Any, divisor: Any) -> Tensor:
    x, y = promoted(dividend, divisor)
    if is_integer(x):
        quotient = _broadcast("Div", x, y)
        return quotient - _signs_differ(x - quotient * y, y).to(x.dtype)
    # Not floor(x / y): a quotient just below a whole number may round up to it.
    rest = _broadcast("Mod", x, y, fmod=1)
    quotient = (x - rest) / y - _signs_differ(rest, y).to(x.dtype)
    below = quotient.floor()
    result = torch.where(y == 0, x / y, torch.where(quotient - below > 0.5, below + 1, below))
    return torch.where(result.abs() > 0, result, x / y * 0)  # a zero has the quotient's sign


def _truncate(x: Tensor) -> Any:
    """The library's product with the sign turns -0.0 into 0.0."""
    return torch.where(x > 0, x.floor(), x.ceil()) if x.is_floating_point() else NotImplemented


def _divide(dividend: Any, divisor: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(dividend, divisor)
    if rounding_mode is None:
        return NotImplemented
    x, y = promoted(dividend, divisor)
    return _broadcast("Div", x, y) if is_integer(x) else (x / y).trunc()


def _power(base: Any, exponent: Any) -> Any:
    """Of integers, by squaring. torch takes a half power for a root, which differs at -0.0 and -infinity."""
    x, power = promoted(base, exponent)
    if type(exponent) is float and abs(exponent) == 0.5 and x.dtype in (torch.float32, torch.float64):
        return x.sqrt() if exponent > 0 else x.rsqrt()
    if not is_integer(x):
        return NotImplemented
    result = torch.ones_like(x + power)
    if type(exponent) is int:
        for bit in range(exponent.bit_length()):
            result = result * x if exponent >> bit & 1 else result
            x = x * x
        return result
    is_unit, remaining = x.abs() == 1, power.abs()
    for _ in range(torch.iinfo(x.dtype).max.bit_length()):
        result = result * (1 + remaining % 2 * (x - 1))
        x, remaining = x * x, _divide(remaining, 2, rounding_mode="trunc")
    return result * ((power >= 0) | is_unit).to(result.dtype)


def _keeping_nan(function: Callable[[Tensor], Tensor], result_for_nan: float) -> Callable[[Tensor], Any]:
    def form(x: Tensor) -> Any:
        return torch.where(x.isnan(), result_for_nan, function(x)) if x.is_floating_point() else NotImplemented

    return form


def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    return torch.where(x == 0, at_zero, (x > 0).to(x.dtype))


def _is_close(left: Tensor, right: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    x, y = promoted(left, right, to_float=True)
    gap = (x - y).abs()
    is_close = (x == y) | (gap.isfinite() & (gap <= atol + (rtol * y).abs()))
    return is_close | (x.isnan() & y.isnan()) if equal_nan else is_close


def _clamp_min(x: Tensor, bound: Any) -> Any:
    """`Clip` takes a bound that is left out to be the largest finite number."""
    return torch.maximum(*promoted(x, bound)) if x.is_floating_point() else NotImplemented


def _clamp_max(x: Tensor, bound: Any) -> Any:
    return torch.minimum(*promoted(x, bound)) if x.is_floating_point() else NotImplemented


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    if max is None:
        return _clamp_min(x, min)
    if min is None:
        return _clamp_max(x, max)
    if {type(min), type(max)} == {int, float}:
        # The exporter would make a tensor of only one of them, and no overload takes that.
        return torch.clamp(x, float(min), float(max))
    return NotImplemented


def _subtracted_from(x: Tensor, minuend: Any, alpha: Any = 1) -> Tensor:
    x, minuend = promoted(x, minuend)
    return torch.sub(minuend, x if alpha == 1 else x * alpha)


def _skipping_nan(pick: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def form(left: Tensor, right: Tensor) -> Tensor:
        x, y = promoted(left, right)
        return torch.where(x != x, y, torch.where(y != y, x, pick(x, y)))

    return form


def _copy_sign(size: Tensor, sign: Any) -> Tensor:
    x, y = promoted(size, sign, to_float=True)
    return x.abs() * torch.where(has_sign_bit(y), -1, 1).to(x.dtype)


def _common_divisor(left: Tensor, right: Tensor) -> Tensor:
    def reduce(x: Tensor, y: Tensor, _: Tensor) -> list[Tensor]:
        return [torch.where(y == 0, x, y), x % y.clamp(min=1)]

    x, y = torch.broadcast_tensors(*promoted(left, right))
    # Euclid's algorithm is slowest on Fibonacci numbers, which grow by 0.69 bits a step.
    return repeated(torch.iinfo(x.dtype).bits * 3 // 2, reduce, [x.abs(), y.abs()])[0]


def _common_multiple(left: Tensor, right: Tensor) -> Tensor:
    return (left // _common_divisor(left, right).clamp(min=1) * right).abs()


FORMS = {
    # The library does not promote their operands, as it does for the operators that they are other names of.
    **dict.fromkeys(("divide", "true_divide"), torch.div),
    "multiply": torch.mul,
    "subtract": lambda left, right, alpha=1: torch.sub(left, right, alpha=alpha),
    "rsub": _subtracted_from,
    "fmax": _skipping_nan(torch.maximum),
    "fmin": _skipping_nan(torch.minimum),
    "copysign": _copy_sign,
    "gcd": _common_divisor,
    "lcm": _common_multiple,
    **dict.fromkeys(("trunc", "fix"), _truncate),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    **dict.fromkeys(("div.Tensor_mode", "div.Scalar_mode"), _divide),
    "pow": _power,
    **dict.fromkeys(("sign", "sgn"), _keeping_nan(torch.sign, 0.0)),
    "isclose": _is_close,
    "heaviside": _heaviside,
    "clamp_min": _clamp_min,
    "clamp_max": _clamp_max,
    "clamp": _clamp,
}
