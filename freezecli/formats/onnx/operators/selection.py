"""Operators that pick or count elements, so that the data decides how many results there are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.operators.sorting import search_sorted
from freezecli.formats.onnx.operators.tools import number


def _places(mask: Tensor) -> Tensor:
    return mask.flatten().nonzero().flatten()


def _as_size(count: Tensor) -> Any:
    size = count.item()
    _torch.assume(size >= 0)
    return size


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, _places(mask))


def _first_nonzeros(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    found = x.nonzero()
    return torch.cat([found, found.new_full((size, x.dim()), fill_value)])[torch.arange(size, device=x.device)]


def _repeated_indices(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    """The library compares every result with every count."""
    total = _as_size(repeats.sum()) if output_size is None else output_size
    return search_sorted(repeats.cumsum(0), torch.arange(total, device=repeats.device), right=True).to(repeats.dtype)


def _repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, *, output_size: int | None = None) -> Tensor:
    x, axis = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    if not isinstance(repeats, Tensor):
        copies = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return copies.reshape(*x.shape[:axis], x.shape[axis] * repeats, *x.shape[axis + 1 :])
    return x.index_select(axis, _repeated_indices(repeats.expand(x.shape[axis]), output_size=output_size))


def _count_values(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    size = _as_size(torch.cat([x.long() + 1, number(minlength, torch.int64, x)[None]]).max())
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).scatter_add(0, x.long(), weights)


def _one_hot(x: Tensor, num_classes: int = -1) -> Tensor:
    classes = _as_size(x.max() + 1) if type(num_classes) is int and num_classes == -1 else num_classes
    return (x[..., None] == torch.arange(classes, device=x.device)).long()


def _unique_in_a_row(x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    steps = torch.arange(rows.shape[0], device=x.device)
    differs = rows != rows[(steps - 1).clamp(min=0)]
    is_first = (differs.flatten(1).any(1) if rows.dim() > 1 else differs) | (steps == 0)
    firsts, inverse, nothing = _places(is_first), is_first.cumsum(0) - 1, steps.new_zeros(0)
    counts = torch.zeros_like(firsts).scatter_add(0, inverse, torch.ones_like(inverse))
    if dim is not None:
        return rows[firsts].movedim(0, dim), inverse, counts
    return rows[firsts], inverse.reshape(x.shape) if return_inverse else nothing, counts if return_counts else nothing


FORMS: dict[str, Callable[..., Any]] = {
    "masked_select": _masked_select,
    "nonzero_static": _first_nonzeros,
    "repeat_interleave.Tensor": _repeated_indices,
    **dict.fromkeys(("repeat_interleave.self_Tensor", "repeat_interleave.self_int"), _repeat_interleave),
    "bincount": _count_values,
    "one_hot": _one_hot,
    "unique_consecutive": _unique_in_a_row,
}
