"""Operands that torch takes as they come, where ONNX wants another dtype and the library does not cast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import pytree
from freezecli.formats.onnx.operators.tools import being_traced, promoted

aten = torch.ops.aten


def _in_one_dtype(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """None if they are in one already."""
    dtypes = [each.dtype for each in tensors]
    common = functools.reduce(torch.promote_types, dtypes)
    return [each.to(common) for each in tensors] if len(set(dtypes)) > 1 else None


def _joining(join: Callable[..., Tensor]) -> Callable[..., Any]:
    def form(tensors: Sequence[Tensor], dim: int = 0) -> Any:
        return join(alike, dim) if (alike := _in_one_dtype(tensors)) else NotImplemented

    return form


def _einsum(equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Any:
    return torch.einsum(equation, *alike) if (alike := _in_one_dtype(operands)) else NotImplemented


def _power(base: Tensor, exponent: Tensor) -> Any:
    return torch.pow(*promoted(base, exponent)) if base.dtype != exponent.dtype else NotImplemented


def _times_power_of_two(x: Tensor, exponent: Tensor) -> Any:
    is_mixed = x.dtype != exponent.dtype and exponent.is_floating_point()
    return torch.ldexp(*promoted(x, exponent)) if is_mixed else NotImplemented


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor) -> Any:
    return x.index_fill(dim, index, value.to(x.dtype)) if value.dtype != x.dtype else NotImplemented


def _cast_first(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """The library casts the result."""

    def form(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return NotImplemented if dtype is None or dtype is x.dtype else function(x.to(dtype), dim)

    return form


def _with_long_indices(operator: Any, *positions: int) -> Callable[..., Any]:
    """ONNX gathers and scatters by int64 alone. Further results would have the indices' dtype."""

    def form(*args: Any, **kwargs: Any) -> Any:
        indices = pytree.tree_leaves([args[position] for position in positions])
        if not any(map(_is_int32, indices)) or not being_traced().reads_only(0):
            return NotImplemented
        widened = list(args)
        for position in positions:
            widened[position] = pytree.tree_map_only(_is_int32, Tensor.long, args[position])
        return operator(*widened, **kwargs)

    return form


def _is_int32(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.int32


FORMS = {
    "index.Tensor": _with_long_indices(aten.index.Tensor, 1),
    "index_put.default": _with_long_indices(aten.index_put.default, 1),
    "index_add.default": _with_long_indices(aten.index_add.default, 2),
    "embedding_bag": _with_long_indices(aten.embedding_bag, 1, 2),
    "stack.default": _joining(torch.stack),
    **dict.fromkeys(("concat.default", "concatenate.default"), _joining(torch.cat)),
    "softmax.int": _cast_first(torch.softmax),
    "log_softmax.int": _cast_first(torch.log_softmax),
    "einsum": _einsum,
    "pow.Tensor_Tensor": _power,
    "ldexp.Tensor": _times_power_of_two,
    "index_fill.int_Tensor": _index_fill,
}
