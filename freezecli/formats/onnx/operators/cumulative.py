"""Running products, extremes and sums of exponentials. ONNX has only the running sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.loops import running


def running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Like torch, it multiplies floats as doubles."""
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    factors = x.to(dtype).double() if dtype.is_floating_point else x.to(dtype)
    return (running([factors], dim, lambda earlier, later: [earlier * later])[0] if x.dim() else factors).to(dtype)


def _running_extreme(wins: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def combine(earlier: Tensor, earlier_place: Tensor, later: Tensor, later_place: Tensor) -> list[Tensor]:
        takes_later = wins(later, earlier) | (later != later)
        return [torch.where(takes_later, later, earlier), torch.where(takes_later, later_place, earlier_place)]

    def form(x: Tensor, dim: int) -> Any:
        if not x.dim():
            return x.clone(), torch.zeros_like(x, dtype=torch.int64)
        places = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
        return running([x, places], dim, combine)

    return form


def _log_of_running_sum(x: Tensor, dim: int) -> Any:
    """The library subtracts the overall maximum, under which early terms vanish."""
    if x.is_complex():
        return NotImplemented
    return running([x], dim, lambda earlier, later: [earlier.logaddexp(later)])[0] if x.dim() else x.clone()


FORMS = {
    "cumprod.default": running_product,
    "cummax.default": _running_extreme(torch.ge),
    "cummin.default": _running_extreme(torch.le),
    "logcumsumexp.default": _log_of_running_sum,
}
