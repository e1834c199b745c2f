"""Arithmetic on complex tensors, part by part. The library's overflows, or takes a real operand for a complex one."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _is_complex(operand: Any) -> bool:
    return isinstance(operand, complex) or (isinstance(operand, Tensor) and operand.is_complex())


def _parts(operand: Any) -> tuple[Any, Any]:
    if not _is_complex(operand):
        return operand, 0
    if isinstance(operand, complex):
        return operand.real, operand.imag
    pairs = torch.view_as_real(operand)
    return pairs[..., 0], pairs[..., 1]


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary.to(real.dtype).expand(real.shape)], -1))


def _of_complex(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """A form that declines unless a tensor among the operands is complex."""

    def form(*operands: Any, **options: Any) -> Any:
        applies = any(isinstance(each, Tensor) and each.is_complex() for each in operands)
        return function(*operands, **options) if applies else NotImplemented

    return form


def _magnitude(z: Tensor) -> Tensor:
    return torch.hypot(*_parts(z))


def _angle(z: Tensor) -> Tensor:
    real, imaginary = _parts(z)
    return torch.atan2(imaginary, real)


def _sum(combine: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def of_parts(left: Any, right: Any, alpha: Any = 1) -> Tensor:
        (a, b), (c, d) = _parts(left), _parts(right if alpha == 1 else right * alpha)
        return _joined(combine(a, c), combine(b, d))

    return of_parts


def _divide(dividend: Any, divisor: Any) -> Tensor:
    (a, b), (c, d) = _parts(dividend), _parts(divisor)
    if not _is_complex(divisor):
        return _joined(a / c, b / c)
    size = abs(divisor)
    # Scaled first, since the square of the divisor may overflow or vanish.
    c, d = c / size, d / size
    real, imaginary = (a * c + b * d) / size, (b * c - a * d) / size
    if isinstance(size, Tensor):
        real, imaginary = torch.where(size == 0, a / size, real), torch.where(size == 0, b / size, imaginary)
    return _joined(real, imaginary)


FORMS = {
    "abs": _of_complex(_magnitude),
    "angle": _of_complex(_angle),
    **dict.fromkeys(("add.Tensor", "add.Scalar"), _of_complex(_sum(operator.add))),
    **dict.fromkeys(("sub.Tensor", "sub.Scalar"), _of_complex(_sum(operator.sub))),
    **dict.fromkeys(("div.Tensor", "div.Scalar"), _of_complex(_divide)),
    "reciprocal": _of_complex(lambda z: _divide(1, z)),
}
