"""The range that an activation's 8 bits cover."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

LEVELS = 255
BINS = 2048
CLIPPINGS = torch.linspace(1, 0.2, 33).tolist()
# Above 2, since a network suffers more from the few numbers that are clipped than their squared error says.
ERROR_EXPONENT = 3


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

    def best_range(self) -> Range:
        if not self.centres:
            return Range.between(0, 0)
        centres, counts = torch.cat(self.centres), torch.cat(self.counts)
        low, high = map(float, torch.aminmax(centres))
        ranges = [Range.between(low * share, high * share) for share in CLIPPINGS]
        return min(
            ranges, key=lambda each: float(((each.rounded(centres) - centres).abs() ** ERROR_EXPONENT * counts).sum())
        )
