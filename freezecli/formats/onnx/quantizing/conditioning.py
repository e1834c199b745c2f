"""Change a linear layer's input and weight in ways that cancel, so that both round better.

x @ W    ->    ((x - centre) / smoothing) @ (W * smoothing) + centre @ W
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# How much of an input channel's outliers is moved into the weights (SmoothQuant, Xiao et al. 2022).
STRENGTHS = (0.4, 0.6, 0.8)
# A channel that was nearly silent in calibration is not made louder than this, relative to the loudest.
QUIETEST_CHANNEL = 1e-3
# In int4 the weights are coarse. Those of loud inputs are made larger, and so round finer (AWQ, Lin et al. 2023).
INT4_STRENGTH = 0.35
# As a share of the mean. A channel that adds less than this in calibration may add more on other inputs.
LEAST_CONTRIBUTION = 0.1
# The share of the inputs' energy that their mean must have for it to be worth taking out.
LEAST_MEAN_SHARE = 0.3
LEAST_MEAN_SHARE_IN_INT4 = 0.95
# The loudest input channels of a tied head may stay in float32 (LLM.int8, Dettmers et al. 2022).
LOUD_SHARE = 1 / 48
TINY = 1e-30


@dataclass(frozen=True, eq=False)
class Conditioning:
    centre: Tensor | None = None
    smoothing: Tensor | None = None
    # The input channels that are multiplied in float32, beside the others.
    loud: Tensor | None = None

    def centred(self, rows: Tensor) -> Tensor:
        return rows if self.centre is None else rows - self.centre

    def factors(self, width: int) -> Tensor:
        """What the centred input is multiplied with."""
        factors = torch.ones(width) if self.smoothing is None else 1 / self.smoothing
        return factors if self.loud is None else factors.index_fill(0, self.loud, 0)

    def inputs(self, rows: Tensor) -> Tensor:
        return self.centred(rows) * self.factors(rows.shape[1])

    def weight(self, matrix: Tensor) -> Tensor:
        matrix = matrix.contiguous()
        return matrix if self.smoothing is None else matrix * self.smoothing[:, None]


def importance(rows: Tensor) -> Tensor:
    """A few rows are often huge, and a norm scales them down later. They must not outweigh all others."""
    energy: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True).square()
    return 1 / (energy + energy.median()).clamp_min(TINY)


def _centre(rows: Tensor, least_share: float) -> Tensor | None:
    weights = importance(rows)[:, 0]
    weights = weights / weights.sum()
    centre = weights @ rows
    energy = weights @ torch.linalg.vector_norm(rows, dim=1).square()
    return centre if centre.square().sum() > least_share * energy else None


def for_int4(rows: Tensor, weight: Tensor, *, may_centre: bool) -> Conditioning:
    """The result is the same whatever units the input's channels come in."""
    plain = Conditioning(_centre(rows, LEAST_MEAN_SHARE_IN_INT4) if may_centre else None)
    rows = plain.centred(rows)
    sizes = torch.linalg.vector_norm(weight, dim=1).double()
    # A row of zeros takes any factor.
    sizes = torch.where(sizes > 0, sizes, sizes.max().clamp_min(TINY))
    contributions = (importance(rows)[:, 0] @ rows.square()) * sizes.square()
    contributions = contributions / contributions.mean().clamp_min(TINY) + LEAST_CONTRIBUTION
    smoothing = contributions ** (INT4_STRENGTH / 2) * (sizes.median() / sizes)
    return dataclasses.replace(plain, smoothing=smoothing.float())


def for_int8(rows: Tensor, extremes: Tensor, weight: Tensor, *, may_centre: bool) -> Iterator[list[Conditioning]]:
    """Candidates: those that leave the mean in, and then any that take it out."""
    yield _smoothings(Conditioning(), extremes, weight)
    if may_centre and (centre := _centre(rows, LEAST_MEAN_SHARE)) is not None:
        yield _smoothings(Conditioning(centre), extremes, weight)


def with_loud_channels(start: Conditioning, rows: Tensor, extremes: Tensor, weight: Tensor) -> list[Conditioning]:
    count = math.ceil(LOUD_SHARE * rows.shape[1])
    loud = start.centred(rows).square().sum(0).topk(count).indices.sort().values
    return _smoothings(Conditioning(start.centre, loud=loud), extremes, weight)


def _smoothings(plain: Conditioning, extremes: Tensor, weight: Tensor) -> list[Conditioning]:
    peaks = plain.centred(extremes).abs().amax(0)
    if plain.loud is not None:
        peaks = peaks.index_fill(0, plain.loud, peaks.median())
    inputs = _floored(peaks)
    weights = _floored(weight.abs().amax(1))
    smoothings = [inputs**strength / weights ** (1 - strength) for strength in STRENGTHS]
    return [plain, *(dataclasses.replace(plain, smoothing=smoothing) for smoothing in smoothings)]


def _floored(peaks: Tensor) -> Tensor:
    return (peaks / peaks.max().clamp_min(TINY)).clamp_min(QUIETEST_CHANNEL)
