"""Sorting, searching and what follows from an order. ONNX's `TopK` keeps equal values in their order."""

import math
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.loops import over_rows, powers_of_two
from freezecli.formats.onnx.operators.tools import is_fixed, number, promoted

# Up to this many candidates are compared with every element, rather than searched.
MOST_COMPARED = 64


def _order(x: Tensor, axis: int, descending: bool = False) -> Tensor:
    """The indices that sort. NaN counts as the largest value, where onnxruntime would put it anywhere."""
    key = x
    if x.is_floating_point():
        key = torch.where(x.isnan(), math.inf, x.double().clamp(max=torch.finfo(torch.float64).max))
    return key.sort(axis, descending).indices


def _stable_sort(x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False) -> tuple[Tensor, Tensor]:
    if not x.dim():
        return _only_element(x)
    order = _order(x, dim, descending)
    return x.gather(dim, order), order


def _only_element(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.clone(), torch.zeros_like(x, dtype=torch.int64)


def _picked(x: Tensor, axis: int, places: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    values = x.gather(axis, places)
    return (values, places) if keepdim else (values.squeeze(axis), places.squeeze(axis))


def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    if not x.dim():
        return _only_element(x)
    return _picked(x, dim, _order(x, dim).index_select(dim, number(k - 1, torch.int64, x)[None]), keepdim)


def _median(x: Tensor, dim: int, keepdim: bool = False, *, skips_nan: bool = False) -> tuple[Tensor, Tensor]:
    """The lower of two middle values. NaN sorts last, so the count of the others is also the first NaN's rank."""
    if not x.dim():
        return _only_element(x)
    count = (x == x).sum(dim, keepdim=True)
    rank = (count - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = torch.where(count < number(x.shape[dim], torch.int64, x), count, rank)
    return _picked(x, dim, _order(x, dim).gather(dim, rank), keepdim)


def _nan_median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _median(x, dim, keepdim, skips_nan=True)


def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The smallest of the most frequent values, at its last place."""
    if not x.dim():
        return _only_element(x)
    ordered, order = (each.movedim(dim, -1) for each in _stable_sort(x, stable=True, dim=dim))
    repeats = torch.arange(x.shape[dim], device=x.device) - search_sorted(ordered, ordered)
    return _picked(x, dim, order.gather(-1, repeats.argmax(-1, keepdim=True)).movedim(-1, dim), keepdim)


def search_sorted(
    sequence: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """By torch's own bisection, so that the answer is the same even if the sequence is not sorted."""
    sequence, values = promoted(sequence, values)
    if sequence.dtype is torch.bool:
        sequence, values = sequence.int(), values.int()
    if sorter is not None:
        sequence = sequence.gather(-1, sorter)

    def halve(start: Tensor, end: Tensor, _: Tensor, knots: Tensor, sought: Tensor) -> tuple[Tensor, Tensor]:
        middle = (start + end).div(2, rounding_mode="trunc")
        # Once the range is empty it may lie just beyond the last knot.
        inside = middle.minimum(number(knots.shape[-1] - 1, torch.int64, knots))
        knot = knots[inside[None]][0] if knots.dim() == 1 else knots.gather(-1, inside)
        is_past = (knot > sought if right or side == "right" else knot >= sought) | (start >= end)
        return torch.where(is_past, start, middle + 1), torch.where(is_past, middle, end)

    start, length = torch.zeros_like(values, dtype=torch.int64), sequence.shape[-1]
    end = start + number(length, torch.int64, start)
    found = over_rows(halve, [start, end], [powers_of_two(length, start)], sequence, values)[0]
    return found.int() if out_int32 else found


def _is_in(elements: Any, candidates: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    elements, candidates = promoted(elements, candidates)
    candidates = candidates.flatten()
    if is_fixed(candidates.shape[0]) and 0 < candidates.shape[0] <= MOST_COMPARED:
        found = (elements[..., None] == candidates).any(-1)
    else:
        ordered = _stable_sort(candidates, stable=True)[0]
        # The copy at the end serves an element that is larger than every candidate.
        places = search_sorted(ordered, elements)
        found = (torch.cat([ordered, ordered.new_zeros(1)])[places] == elements) & (places < ordered.shape[0])
    return torch.logical_not(found) if invert else found


def _quantile(skips_nan: bool) -> Any:
    def form(x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear") -> Any:
        rows = x.flatten() if dim is None or not x.dim() else x.movedim(dim, -1)
        ordered = _stable_sort(rows, stable=True)[0]
        shares = q if isinstance(q, Tensor) else number(q, x.dtype, x)
        count, length = (rows == rows).sum(-1, keepdim=True), number(rows.shape[-1], torch.int64, x)
        ranks = shares.reshape(-1) * (count - 1).clamp(min=0)
        if not skips_nan:
            ranks = torch.where(count < length, (length - 1).to(ranks.dtype), ranks)
        if interpolation in ("linear", "midpoint"):
            low, high = (ordered.gather(-1, each.long()) for each in (ranks.floor(), ranks.ceil()))
            result = low.lerp(high, ranks - ranks.floor() if interpolation == "linear" else 0.5)
        else:
            rounded = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}[interpolation](ranks)
            result = ordered.gather(-1, rounded.long())
        if keepdim and x.dim():
            result = result.reshape(*[1] * x.dim(), -1) if dim is None else result.unsqueeze(dim % x.dim())
        return result.movedim(-1, 0) if shares.dim() else result.squeeze(-1)

    return form


FORMS = {
    "sort.stable": _stable_sort,
    "argsort.stable": lambda x, **settings: _stable_sort(x, **settings)[1],
    "kthvalue.default": _kth_value,
    "median.default": lambda x: _median(x.flatten(), 0)[0],
    "median.dim": _median,
    "nanmedian.default": lambda x: _nan_median(x.flatten(), 0)[0],
    "nanmedian.dim": _nan_median,
    "mode.default": _mode,
    "quantile": _quantile(skips_nan=False),
    "nanquantile": _quantile(skips_nan=True),
    "searchsorted": search_sorted,
    "bucketize": lambda values, boundaries, **settings: search_sorted(boundaries, values, **settings),
    "isin": _is_in,
}
