"""Distances between the rows of matrices, and their covariance."""

from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.operators.indexing import triangle_indices
from freezecli.formats.onnx.operators.tools import number

# torch takes differences up to this many rows, and a matrix product beyond. Its compute_mode can ask for either.
MOST_SUBTRACTED_ROWS = 25
NEVER_BY_PRODUCT = 2
# As a share of two rows' squared lengths: what float64 leaves of them when the rows are equal.
CANCELLED = 1e-15


def _between_rows(first: Tensor, second: Tensor, p: float = 2, compute_mode: int | None = None) -> Tensor:
    """A product needs no memory for all the differences. In float64 it is as close as they are in float32."""
    is_small = all(_torch.is_known(each.shape[-2] <= MOST_SUBTRACTED_ROWS) for each in (first, second))
    if p != 2 or is_small or compute_mode == NEVER_BY_PRODUCT or first.dtype is torch.float64:
        return torch.linalg.vector_norm(first[..., :, None, :] - second[..., None, :, :], p, -1)  # type: ignore[no-any-return]
    x, y = first.double(), second.double()
    lengths = x.square().sum(-1)[..., :, None] + y.square().sum(-1)[..., None, :]
    squares = lengths - 2 * x @ y.mT
    return squares.masked_fill(squares <= CANCELLED * lengths, 0).sqrt().to(first.dtype)


def _within_rows(x: Tensor, p: float = 2) -> Tensor:
    earlier, later = triangle_indices(torch.triu, x.shape[0], x.shape[0], 1, device=x.device)
    return torch.linalg.vector_norm(x[earlier] - x[later], p, -1)  # type: ignore[no-any-return]


def _covariance(x: Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Any:
    if x.is_complex():
        return NotImplemented
    rows = (x if x.is_floating_point() else x.float()).reshape(-1 if x.dim() == 2 else 1, x.shape[-1] if x.dim() else 1)
    weights = rows.new_ones(rows.shape[1])
    for given in (each for each in (fweights, aweights) if each is not None):
        weights = weights * given.to(rows.dtype)
    total = weights.sum()
    centred = rows - (rows * weights).sum(1, keepdim=True) / total
    lost = number(correction, rows.dtype, x) * (1 if aweights is None else (weights * aweights).sum() / total)
    result = centred @ (centred * weights).T / (total - lost).clamp(min=0).to(rows.dtype)
    return result.reshape(()) if _torch.is_known(rows.shape[0] == 1) else result


def _correlation(x: Tensor) -> Any:
    if (covariance := _covariance(x)) is NotImplemented:
        return NotImplemented
    if not covariance.dim():
        return covariance / covariance
    deviations = covariance.diagonal().sqrt()
    return (covariance / deviations[:, None] / deviations).clamp(-1, 1)


FORMS = {
    **dict.fromkeys(("cdist", "_cdist_forward"), _between_rows),
    **dict.fromkeys(("pdist", "_pdist_forward"), _within_rows),
    "cov": _covariance,
    "corrcoef": _correlation,
}
