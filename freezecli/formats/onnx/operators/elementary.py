"""Functions of one or two floats that the library computes by a formula which overflows, or loses small values.

onnxruntime's `Where` keeps the sign of a zero only in its last operand, so a value that may be -0.0 goes there. Its
test cannot be a `!=`, since onnxruntime then swaps the operands.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.tools import promoted

# Of a Chebyshev fit to the logarithm of erfcx, whose relative error is below 1.2e-7 everywhere. The lowest power first.
ERFCX_COEFFICIENTS = (
    *(-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806),
    *(0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277),
)


def _of_floats(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """Give the function its operands as floats of one dtype. Like torch, compute halves in float32."""

    def form(*operands: Any) -> Any:
        tensors = promoted(*operands, to_float=True)
        dtype = tensors[0].dtype
        if dtype.is_complex:
            return NotImplemented
        return function(*(each.to(torch.promote_types(dtype, torch.float32)) for each in tensors)).to(dtype)

    return form


def log1p(x: Tensor) -> Tensor:
    """The factor makes up for what the sum has rounded away."""
    total = x + 1
    logarithm = total.log()
    corrected = torch.where(total == x, logarithm, logarithm * (x / (total - 1)))
    return torch.where((total - 1).abs() > 0, corrected, x)


def expm1(x: Tensor) -> Tensor:
    power = x.exp()
    near_zero = torch.where((power - 1).abs() > 0, (power - 1) * (x / power.log()), x)
    return torch.where(x.abs() >= 0.5, power - 1, near_zero)


def _logarithm(base: float) -> Callable[[Tensor], Tensor]:
    def logarithm(x: Tensor) -> Tensor:
        """Whole for a power of the base."""
        estimate = x.log() / math.log(base)
        whole = estimate.round()
        return torch.where(torch.pow(base, whole) == x, whole, estimate)

    return logarithm


def _log_sigmoid(x: Tensor) -> Tensor:
    return x.clamp(max=0) - log1p((-x.abs()).exp())


def _log_of_sum(base: float) -> Callable[[Tensor, Tensor], Tensor]:
    def log_of_sum(x: Tensor, y: Tensor) -> Tensor:
        gap = torch.where(x == y, 0, (x - y).abs())  # equal infinities have no difference
        return x.maximum(y) + log1p((gap * -math.log(base)).exp()) / math.log(base)

    return log_of_sum


def has_sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = torch.where(x.abs() == y.abs(), x.sign() * y.sign(), y / x)  # for two zeros and two infinities
    angle = slope.atan()
    return torch.where(has_sign_bit(x), torch.where(has_sign_bit(y), angle - math.pi, angle + math.pi), angle)


def _hypot(x: Tensor, y: Tensor) -> Tensor:
    larger, smaller = x.abs().maximum(y.abs()), x.abs().minimum(y.abs())
    ratio = torch.where(larger == smaller, 1, smaller / larger)
    return larger * (1 + ratio * ratio).sqrt()


def _log_erfcx(size: Tensor) -> Tensor:
    """For operands that are not negative."""
    t = 1 / (1 + size / 2)
    total = t * ERFCX_COEFFICIENTS[-1]
    for coefficient in ERFCX_COEFFICIENTS[-2:0:-1]:
        total = (total + coefficient) * t
    return total + ERFCX_COEFFICIENTS[0] + t.log()


def _erfc(x: Tensor) -> Tensor:
    """The library's 1 - erf(x) has no digits left beyond x = 4."""
    tail = (_log_erfcx(x.abs()) - x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _erfcx(x: Tensor) -> Tensor:
    mirrored = _log_erfcx(x.abs()).exp()
    return torch.where(x < 0, 2 * (x * x).exp() - mirrored, mirrored)


def _log_ndtr(x: Tensor) -> Tensor:
    log_tail = _log_erfcx(x.abs() * math.sqrt(0.5)) - x * (x / 2) - math.log(2)
    return torch.where(x < 0, log_tail, log1p(-log_tail.exp()))


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    [x] = promoted(x, to_float=True)
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


FORMS = {
    "log1p": _of_floats(log1p),
    **dict.fromkeys(("expm1", "special_expm1"), _of_floats(expm1)),
    "log2": _of_floats(_logarithm(2)),
    "log10": _of_floats(_logarithm(10)),
    "log_sigmoid": _of_floats(_log_sigmoid),
    "logaddexp": _of_floats(_log_of_sum(math.e)),
    "logaddexp2": _of_floats(_log_of_sum(2)),
    "atan2": _of_floats(_atan2),
    "hypot": _of_floats(_hypot),
    **dict.fromkeys(("erfc", "special_erfc"), _of_floats(_erfc)),
    "special_erfcx": _of_floats(_erfcx),
    "special_log_ndtr": _of_floats(_log_ndtr),
    "logit": _logit,
    "signbit": lambda x: has_sign_bit(x) if x.is_floating_point() else NotImplemented,
}
