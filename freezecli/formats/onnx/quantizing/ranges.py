"""The range that an activation's 8 bits cover."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

LEVELS = 255
# A range with this code for 0 can be stored as int8 with a zero point of 0.
MIDDLE_CODE = 128
BINS = 2048
CLIPPINGS = torch.linspace(1, 0.2, 33).tolist()
# Above 2, since a network suffers more from the few numbers that are clipped than their squared error says.
ERROR_EXPONENT = 3
# For an input that is scaled row by row: the codes that may stand for 0. One after a ReLU needs few below it.
ROW_ZEROS = (MIDDLE_CODE, *range(16, 241, 16))
SMALLEST_ROW_SCALE = 1e-30


@dataclass(frozen=True)
class Range:
    scale: float
    zero: int

    @classmethod
    def between(cls, low: float, high: float) -> "Range":
        """Zero stays exact, as padding needs."""
        low, high = min(low, 0), max(high, 0)
        scale = max((high - low) / LEVELS, torch.finfo(torch.float32).tiny) if high > low else 1.0
        return cls(scale, min(round(-low / scale), LEVELS))

    @classmethod
    def around_zero(cls, low: float, high: float) -> "Range":
        peak = max(-low, high)
        scale = max(peak / (LEVELS - MIDDLE_CODE), torch.finfo(torch.float32).tiny) if peak > 0 else 1.0
        return cls(scale, MIDDLE_CODE)

    def rounded(self, x: Tensor) -> Tensor:
        return (x / self.scale).round_().clamp_(-self.zero, LEVELS - self.zero).mul_(self.scale)


@dataclass
class Histogram:
    """Each call has bins of its own, so that one pass over the inputs is enough."""

    centres: list[Tensor] = field(default_factory=list)
    counts: list[Tensor] = field(default_factory=list)

    def add(self, x: Tensor) -> None:
        if x.numel():
            low, high = map(float, torch.aminmax(x))
            self.centres.append(torch.linspace(low, high, BINS, dtype=torch.float64))
            self.counts.append(torch.histc(x, BINS, low, high))

    def best_range(self, *, is_signed: bool = False) -> Range:
        covering = Range.around_zero if is_signed else Range.between
        if not self.centres:
            return covering(0, 0)
        centres, counts = torch.cat(self.centres), torch.cat(self.counts)
        low, high = map(float, torch.aminmax(centres))
        ranges = [covering(low * share, high * share) for share in CLIPPINGS]
        return min(
            ranges, key=lambda each: float(((each.rounded(centres) - centres).abs() ** ERROR_EXPONENT * counts).sum())
        )


def row_factors(zero: int) -> tuple[float, float]:
    """A row's scale is the larger of its highest number times the first and its lowest times the second."""
    return 1 / (LEVELS - zero), -1 / zero


def _row_scales(highs: Tensor, lows: Tensor, zero: int) -> Tensor:
    above, below = row_factors(zero)
    return torch.maximum(highs * above, lows * below).clamp_min(SMALLEST_ROW_SCALE)


def best_zero(rows: Tensor) -> int:
    """The code for 0 that leaves the rows the finest scales. Whichever it is, no number is clipped."""
    highs = rows.amax(1)
    lows = rows.amin(1)
    even = _row_scales(highs, lows, LEVELS // 2)
    return min(ROW_ZEROS, key=lambda zero: float((_row_scales(highs, lows, zero) / even).square().mean()))


def rounded_by_row(rows: Tensor, zero: int) -> Tensor:
    scales = _row_scales(rows.amax(1), rows.amin(1), zero)[:, None]
    return (rows / scales).round_().mul_(scales)


def rounded_in_blocks(rows: Tensor, block: int) -> Tensor:
    blocks = torch.nn.functional.pad(rows, (0, -rows.shape[1] % block)).reshape(-1, block)
    return rounded_by_row(blocks, LEVELS // 2).reshape(len(rows), -1)[:, : rows.shape[1]]
