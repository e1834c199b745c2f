"""Reductions. onnxruntime adds and multiplies integers as doubles, skips NaN, and has no answer for empty tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.cumulative import running_product
from freezecli.formats.onnx.operators.tools import (
    axes_of,
    can_be_zero,
    depends_on_data,
    is_fixed,
    is_integer,
    may_be_empty,
    may_select_nothing,
    number,
)

aten = torch.ops.aten
Axes = int | Sequence[int] | None
# Sums of up to 2^21 numbers below this are exact in a double.
HALF_WORD = 2**32


def _sum(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """The two halves of each 64-bit integer are added apart."""
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return NotImplemented
    whole, axes = x.to(dtype).long(), axes_of(x, dim)
    if not axes:
        return whole.to(dtype)
    if x.dtype.itemsize < 8 and not x.is_floating_point():
        return whole.sum(axes, keepdim).to(dtype)
    low = whole % HALF_WORD
    high = (whole - low).div(HALF_WORD, rounding_mode="trunc")
    return (high.sum(axes, keepdim) * HALF_WORD + low.sum(axes, keepdim)).to(dtype)


def _product(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """Of integers. Along a fixed axis, by multiplying one half with the other until one is left."""
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    factors = (x.flatten() if dim is None or not x.dim() else x.movedim(dim, 0)).to(dtype)
    if not is_integer(factors):
        return NotImplemented
    if not is_fixed(factors.shape[0]) or factors.shape[0] == 0:
        factors = running_product(torch.cat([factors.new_ones(1, *factors.shape[1:]), factors]), 0, dtype=dtype)[-1][
            None
        ]
    while (count := int(factors.shape[0])) > 1:
        half = count // 2
        products = factors[:half] * factors[half : 2 * half]
        factors = torch.cat([products, factors[-1:]]) if count % 2 else products
    return factors.movedim(0, dim) if keepdim and dim is not None and x.dim() else factors[0]


def _mean(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    axes = axes_of(x, dim)
    if not may_be_empty(x, axes):
        return NotImplemented
    return x.sum(axes, keepdim, dtype=dtype) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    """The variance and the mean."""
    axes = axes_of(x, dim)
    if x.is_complex() or not (may_be_empty(x, axes) or (correction or 0) > 1):
        return NotImplemented
    count = number(math.prod(x.shape[axis] for axis in axes), x.dtype, x)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return (x - x.mean(axes, True)).square().sum(axes, keepdim) / freedom, x.mean(axes, keepdim)


def _from_moments(finish: Callable[[Tensor, Tensor], Any]) -> Callable[..., Any]:
    def form(*args: Any, **kwargs: Any) -> Any:
        moments = _moments(*args, **kwargs)
        return moments if moments is NotImplemented else finish(*moments)

    return form


def _taken_apart_if_empty(operator: Any) -> Callable[..., Any]:
    """For the overloads that torch turns into the one with a `correction`."""
    return lambda x, *args, **kwargs: operator(x, *args, **kwargs) if may_be_empty(x) else NotImplemented


def _any(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    if dim == [] or not (may_select_nothing(x) or may_be_empty(x, axes_of(x, dim))):
        return NotImplemented
    return (x.bool().sum(axes_of(x, dim), keepdim) > 0).to(x.dtype if x.dtype is torch.uint8 else torch.bool)


def _all(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
    result = _any(x.logical_not(), dim, keepdim)
    return result if result is NotImplemented else (~result).to(x.dtype if x.dtype is torch.uint8 else torch.bool)


def _extreme(reduce: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Any:
        if not x.dim():
            return NotImplemented
        axes = axes_of(x, dim)
        if not x.is_floating_point():
            # The library's `amax` has to be told its axes.
            return reduce(x, axes, keepdim) if dim is None else NotImplemented
        return torch.where(x.isnan().any(axes, keepdim), math.nan, reduce(x, axes, keepdim))

    return form


def _position(find: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        """torch takes the first NaN for both the largest and the smallest."""
        if not (x.is_floating_point() and x.dim()):
            return NotImplemented
        flat, axis, keeps = (x.flatten(), 0, False) if dim is None else (x, dim, keepdim)
        is_nan = flat.isnan()
        first_nan = _torch.as_one_call(aten.argmax.default, is_nan.to(torch.uint8), axis, keeps)
        position = torch.where(is_nan.any(axis, keeps), first_nan, find(flat, axis, keeps))
        return position.reshape([1] * x.dim()) if dim is None and keepdim else position

    return form


def _with_position(reduce: Callable[..., Tensor], find: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(x: Tensor, dim: int, keepdim: bool = False) -> Any:
        is_plain = x.is_floating_point() and x.dim()
        return (reduce(x, dim, keepdim), find(x, dim, keepdim)) if is_plain else NotImplemented

    return form


def _vector_norm(
    x: Tensor, ord: float = 2, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Any:
    """The library drops the axes if none is named, and NaN."""
    axes = axes_of(x, dim)
    if x.is_complex() or not axes:
        return NotImplemented
    if math.isinf(ord):
        sizes = x.to(dtype or x.dtype).abs()
        return sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)
    return aten.linalg_vector_norm(x, ord, axes, keepdim, dtype=dtype) if keepdim and not dim else NotImplemented


def _log_sum(x: Tensor, dim: Axes, keepdim: bool = False) -> Any:
    """onnxruntime's kernel underflows where hidden positions stand beside very negative ones."""
    axes = axes_of(x, dim)
    if not (x.is_floating_point() and axes) or any(depends_on_data(x.shape[axis]) for axis in axes):
        return NotImplemented
    largest = _torch.as_one_call(aten.amax.default, x, axes, True)
    shift = largest.where(largest.abs() < math.inf, 0)
    result = (x - shift).exp().sum(axes, True).log() + shift
    return result if keepdim else result.squeeze(axes)


def _einsum(equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Any:
    """As the products and sums that torch takes it apart into, where onnxruntime's kernel fails.

    That is on integers, on ellipses of unequal length, and on empty tensors.
    """
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    ellipses = {each.dim() - len(term) for term, each in zip(terms, operands, strict=True) if "..." in term}
    has_empty_axes = any(can_be_zero(size) for operand in operands for size in operand.shape)
    is_plain = not is_integer(operands[0]) and len(ellipses) <= 1 and not has_empty_axes
    return NotImplemented if is_plain else aten.einsum(equation, operands, path=path)


def _added_products(summand: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    if not is_integer(left):
        return NotImplemented
    return summand * int(beta) + (left @ right).sum(0).to(left.dtype) * int(alpha)


def _batch_of_products(summand: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """torch ignores the summand if `beta` is 0, and models then pass one that holds whatever was in its memory."""
    if beta != 0 or is_integer(left):
        return NotImplemented
    return torch.bmm(left, right) * alpha


FORMS = {
    **dict.fromkeys(("sum.default", "sum.dim_IntList"), _sum),
    **dict.fromkeys(("prod.default", "prod.dim_int"), _product),
    **dict.fromkeys(("mean.default", "mean.dim"), _mean),
    "var.correction": _from_moments(lambda variance, _: variance),
    "std.correction": _from_moments(lambda variance, _: variance.sqrt()),
    "var_mean.correction": _moments,
    "std_mean.correction": _from_moments(lambda variance, mean: (variance.sqrt(), mean)),
    **{
        f"{name}.{overload}": _taken_apart_if_empty(getattr(getattr(aten, name), overload))
        for name in ("var", "std", "var_mean", "std_mean")
        for overload in ("default", "dim")
    },
    **dict.fromkeys(("any.default", "any.dim", "any.dims"), _any),
    **dict.fromkeys(("all.default", "all.dim", "all.dims"), _all),
    **dict.fromkeys(("amax", "max.default"), _extreme(torch.amax)),
    **dict.fromkeys(("amin", "min.default"), _extreme(torch.amin)),
    "aminmax": lambda x, *, dim=None, keepdim=False: tuple(
        each(x, () if dim is None else dim, keepdim) for each in (torch.amin, torch.amax)
    ),
    "argmax": _position(torch.argmax),
    "argmin": _position(torch.argmin),
    "max.dim": _with_position(torch.amax, torch.argmax),
    "min.dim": _with_position(torch.amin, torch.argmin),
    "linalg_vector_norm": _vector_norm,
    "logsumexp.default": _log_sum,
    "einsum": _einsum,
    "baddbmm.default": _batch_of_products,
    "addbmm": _added_products,
}
