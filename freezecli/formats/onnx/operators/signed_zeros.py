"""Forms that give a zero the sign that torch does. They serve only the calls that `zero_signs.py` has marked.

Translation makes each `where` in such a call keep the sign.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx.operators.elementary import has_sign_bit
from freezecli.formats.onnx.operators.tools import being_traced, is_fixed, promoted
from freezecli.formats.onnx.translating.zero_signs import Stake, stake_of


def _if_marked(form: Callable[..., Any]) -> Callable[..., Any]:
    def marked_form(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (stake_of(being_traced().node) and isinstance(x, Tensor) and x.is_floating_point()):
            return NotImplemented
        return form(x, *args, **kwargs)

    return marked_form


def _passing_zeros_on(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return torch.where(x == 0, x, function(x, *args, **kwargs))

    return form


def _without_negative_zeros(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if not result.is_floating_point():
            return result
        return torch.where(result == 0, 0.0, result)

    return form


def _clamping(function: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """torch leaves a zero alone that equals a bound, and onnxruntime takes the bound."""
        bounds = [*args, *kwargs.values()]
        if not any(isinstance(bound, int | float) and bound == 0 for bound in bounds):
            return NotImplemented
        result = function(x, *args, **kwargs)
        return torch.where(result == x, x, result)

    return form


def _adding(sign: int) -> Callable[..., Any]:
    def form(left: Tensor, right: Any, *, alpha: Any = 1) -> Any:
        """`x + 0.0` turns -0.0 into 0.0, and onnxruntime drops the sum with a single constant zero."""
        if not (_may_be_a_lone_zero(left) or _may_be_a_lone_zero(right)):
            return NotImplemented
        x, y = promoted(left, right)
        if x.is_complex():
            return NotImplemented
        y = y * (sign * alpha)
        total = x + y
        return torch.where((total == 0) & ~(has_sign_bit(x) & has_sign_bit(y)), 0.0, total)

    return form


def _may_be_a_lone_zero(operand: Any) -> bool:
    if not isinstance(operand, Tensor):
        return isinstance(operand, int | float) and operand == 0
    # A divisor often has an epsilon added that is such a tensor.
    return stake_of(being_traced().node) is Stake.VALUE and is_fixed(operand.numel()) and operand.numel() == 1


def _xlogy(x: Tensor, y: Any) -> Tensor:
    result = torch.xlogy(x, y)
    return torch.where((x == 0) & (result == 0), 0.0, result)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    return torch.copysign(torch.atan2(y, x), y)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _passing_zeros_on(getattr(torch, name)) for name in ("asin", "atan", "asinh", "erf", "erfinv")},
    **{name: _passing_zeros_on(getattr(functional, name)) for name in ("selu", "celu")},
    **{name: _without_negative_zeros(getattr(torch, name)) for name in ("frac", "sum", "mean", "cumsum")},
    "softshrink": _without_negative_zeros(functional.softshrink),
    **{name: _clamping(getattr(torch, name)) for name in ("clamp", "clamp_min", "clamp_max")},
    "add": _adding(1),
    "sub": _adding(-1),
    "xlogy": _xlogy,
    "atan2": _atan2,
}
FORMS = {name: _if_marked(function) for name, function in FUNCTIONS.items()}
