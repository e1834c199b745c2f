"""Operators that pick, place or rearrange elements."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph import shapes
from freezecli.formats.onnx.operators.tools import being_traced, can_be_zero, is_fixed, is_integer, number


def _squeeze(x: Tensor, axes: int | list[int]) -> Any:
    """torch leaves a named axis that is not 1, where ONNX would fail."""
    named = [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in named if x.dim() and _torch.is_known(x.shape[axis] == 1)]
    if len(ones) == len(named):
        return NotImplemented
    return x.squeeze(ones) if ones else x


def _chunk(x: Tensor, chunks: int, dim: int = 0) -> Any:
    """The library needs a fixed axis. How many pieces there are is a condition of the recording."""
    length = x.shape[dim]
    if is_fixed(length):
        return NotImplemented
    width = (length + chunks - 1) // chunks
    count = len(being_traced().node.meta["val"])
    return [torch.ops.aten.slice(x, dim, index * width, (index + 1) * width) for index in range(count)]


def _unbind(x: Tensor, dim: int = 0) -> Any:
    """On a free axis the library makes a sequence. How many pieces there are is a condition of the recording."""
    if is_fixed(x.shape[dim]):
        return NotImplemented
    return [x.select(dim, index) for index in range(len(being_traced().node.meta["val"]))]


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """The library multiplies with a mask and adds, which spreads NaN and rounds large integers."""
    matrices = x.movedim((dim1, dim2), (-2, -1))
    first_row, first_column = max(-offset, 0), max(offset, 0)
    rows, columns = matrices.shape[-2:]
    length = torch.sym_max(torch.sym_min(rows - first_row, columns - first_column), 0)
    steps = torch.arange(length, device=x.device)
    return matrices.flatten(-2).index_select(-1, (steps + first_row) * columns + steps + first_column)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """The library needs a fixed shift that is smaller than the axis."""
    if not dims:
        return _roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        length = x.shape[axis]
        if not is_fixed(shift, length):
            period = number(length, torch.int64, x).clamp(min=1) if can_be_zero(length) else length
            x = x.index_select(axis, (torch.arange(length, device=x.device) - shift) % period)
        elif length and (kept := -shift % length):
            x = torch.cat([x.narrow(axis, kept, length - kept), x.narrow(axis, 0, kept)], axis)
    return x.clone()


def _meshgrid(vectors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    places = list(range(len(vectors)))
    if indexing == "xy" and len(vectors) > 1:
        places[:2] = 1, 0
    lengths = [math.prod(vectors[place].shape) for place in places]
    return [
        vector.reshape([-1 if axis == place else 1 for axis in range(len(places))]).expand(lengths)
        for vector, place in zip(vectors, places, strict=True)
    ]


def _copy(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    """The library does not broadcast."""
    return (source.to(x.dtype) if isinstance(source, Tensor) else number(source, x.dtype, x)).expand(x.shape)


def _covered(src: Tensor, index: Tensor) -> Tensor:
    """torch reads only the corner of `src` that `index` covers, where ONNX wants one shape for both."""
    for axis, (length, covered) in enumerate(zip(src.shape, index.shape, strict=False)):
        if not _torch.is_known(length == covered):
            src = src.narrow(axis, 0, covered)
    return src


def _scatter(operator: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    covered = _covered(src, index)
    return NotImplemented if covered is src else operator(x, dim, index, covered)


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    """The library takes the last member of each group for its mean."""
    whole, src = src, _covered(src, index)
    if reduce != "mean":
        return NotImplemented if src is whole else x.scatter_reduce(dim, index, src, reduce, include_self=include_self)
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src))
    if include_self:
        totals, counts = x.scatter_add(dim, index, src), counts + 1
    else:
        totals, counts = torch.where(counts > 0, 0, x).scatter_add(dim, index, src), counts.clamp(min=1)
    return totals // counts if is_integer(x) else totals / counts


def _scatter_by(x: Tensor, dim: int, index: Tensor, src: Any, *, reduce: str) -> Tensor:
    src = src if isinstance(src, Tensor) else torch.full_like(index, src, dtype=x.dtype)
    return x.scatter_reduce(dim, index, src, "sum" if reduce == "add" else "prod")


def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True) -> Any:
    if not x.dim():
        return _index_reduce(x[None], 0, index, source.reshape(1), reduce, include_self=include_self)[0]
    places = index.long().reshape(-1, *[1] * (x.dim() - 1 - dim % x.dim())).expand(source.shape)
    return x.scatter_reduce(dim, places, source, reduce, include_self=include_self)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[:, mask] = y`. The library takes no mask beside an axis that is left whole."""
    given = [each for each in indices if each is not None]
    if len(given) == len(indices) or all(each.dtype is not torch.bool for each in given):
        return NotImplemented
    if len(given) == 1 and not values.dim():
        axis = [each is None for each in indices].index(False)
        mask = given[0].reshape(*given[0].shape, *[1] * (x.dim() - axis - given[0].dim()))
        return torch.where(mask, x + values if accumulate else values.to(x.dtype), x)
    places: list[Tensor | None] = []
    for each in indices:
        places += each.nonzero().unbind(1) if each is not None and each.dtype is torch.bool else [each]
    return torch.ops.aten.index_put(x, places, values, accumulate)


def _take_along(x: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    """torch's decomposition fixes free sizes."""
    if dim is None or is_fixed(*x.shape, *indices.shape):
        return NotImplemented
    shape = shapes.taken_along(x, indices, dim).shape
    sizes = [x.shape[dim] if axis == dim % x.dim() else size for axis, size in enumerate(shape)]
    return x.expand(sizes).gather(dim, (indices % x.shape[dim]).expand(shape))  # torch wraps round too


def _diagonal_scatter(x: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    places = torch.arange(math.prod(x.shape), device=x.device).reshape(x.shape)
    return _put(x, _diagonal(places, offset, dim1, dim2), src)


def triangle_indices(triangle: Callable[..., Tensor], rows: int, columns: int, offset: int = 0, **made: Any) -> Tensor:
    is_inside = triangle(torch.ones(rows, columns, device=made.get("device")), offset)
    return is_inside.nonzero().T.to(made.get("dtype") or torch.int64)


FORMS = {
    **dict.fromkeys(("scatter.reduce", "scatter.value_reduce"), _scatter_by),
    "index_reduce": _index_reduce,
    "put": _put,
    "index_put.default": _index_put,
    "take_along_dim": _take_along,
    "diagonal_scatter": _diagonal_scatter,
    "tril_indices": functools.partial(triangle_indices, torch.tril),
    "triu_indices": functools.partial(triangle_indices, torch.triu),
    **dict.fromkeys(("squeeze.dim", "squeeze.dims", "squeeze_copy.dim", "squeeze_copy.dims"), _squeeze),
    **dict.fromkeys(("diagonal.default", "diagonal_copy.default"), _diagonal),
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    "unbind.int": _unbind,
    "copy.default": _copy,
    "roll": _roll,
    "meshgrid": _meshgrid,
    "scatter.src": functools.partial(_scatter, torch.scatter),
    "scatter_add": functools.partial(_scatter, torch.scatter_add),
    "scatter_reduce": _scatter_reduce,
}
