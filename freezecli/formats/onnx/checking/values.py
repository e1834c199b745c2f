"""The values that an operator's operands are filled with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.core.safeguards import Special

Shape = Sequence[int]


class Draw:
    """Seeded random tensors. Floats are float64, and are cast to the operand's dtype afterwards."""

    def __init__(self, own_numbers: Sequence[float]) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._own_numbers = own_numbers

    def normal(self, shape: Shape, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float64) * scale

    def uniform(self, shape: Shape) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float64)

    def integers(self, shape: Shape, low: int, high: int) -> Tensor:
        return torch.randint(low, high, tuple(shape), generator=self._generator)

    def among(self, shape: Shape, pool: Sequence[float]) -> Tensor:
        return torch.tensor(pool, dtype=torch.float64)[self.integers(shape, 0, len(pool))]

    def sprinkled(self, shape: Shape, pool: Sequence[float]) -> Tensor:
        return torch.where(self.uniform(shape) < 0.3, self.among(shape, pool), self.normal(shape))

    def near_own_numbers(self, shape: Shape) -> Tensor:
        """At and around the numbers among the call's arguments, which are often its thresholds."""
        numbers = [number for number in self._own_numbers if abs(number) < 1e30] or [1.0]
        pool: list[float] = []
        for number in numbers:
            pool += [number, -number, number + 1, number / 2]
        return self.among(shape, pool)

    def hidden(self, shape: Shape) -> Tensor:
        """True at some places, and along the whole of the first row."""
        mask = self.uniform(shape) < 0.4
        if mask.numel():
            mask[(0,) * (mask.dim() - 1)] = True
        return mask

    def wide_integers(self, shape: Shape, bits: int, dtype: torch.dtype) -> Tensor:
        """Of every magnitude up to `bits`, as far as the dtype goes. Never the lowest, whose negative overflows."""
        limits = torch.iinfo(dtype)
        values = self.integers(shape, max(limits.min + 1, -(2**bits)), min(limits.max, 2**bits))
        shifts = self.integers(shape, 0, min(bits, limits.bits) // 2) * self.integers(shape, 0, 3)
        return values >> shifts


@dataclass(frozen=True, eq=False)
class Probe:
    label: str
    floats: Callable[[Draw, Shape], Tensor]
    integers: Callable[[Draw, Shape, torch.dtype], Tensor] = lambda draw, shape, _: draw.integers(shape, 1, 6)
    booleans: Callable[[Draw, Shape], Tensor] = lambda draw, shape: draw.uniform(shape) < 0.5
    has_negative_indices: bool = False
    # Whether only the first operand gets its floats, and the others ordinary ones.
    is_for_first_operand: bool = False
    # What to keep away from an operator that differs on this probe.
    special: Special | None = None


ORDINARY = Probe("ordinary values", lambda draw, shape: draw.normal(shape))
FRACTIONS = Probe(
    "values from 0 to 1",
    lambda draw, shape: draw.uniform(shape),
    lambda draw, shape, _: draw.integers(shape, 0, 2),
    lambda _, shape: torch.ones(shape, dtype=torch.bool),
)
REPEATS = Probe(
    "zeros, halves and repeats",
    lambda draw, shape: draw.among(shape, (0, 0, 1, -1, 0.5, -1.5, 2.5, 2)),
    lambda draw, shape, _: draw.integers(shape, -3, 4),
    lambda draw, shape: ~draw.hidden(shape),
    has_negative_indices=True,
)
ZEROS = Probe(
    "zeros",
    lambda _, shape: torch.zeros(shape, dtype=torch.float64),
    lambda _, shape, dtype: torch.zeros(shape, dtype=dtype),
    lambda _, shape: torch.zeros(shape, dtype=torch.bool),
)
FOR_EVERY_OPERATOR = (
    ORDINARY,
    FRACTIONS,
    REPEATS,
    ZEROS,
    Probe(
        "values around 100, and integers beyond 2^24",
        lambda draw, shape: draw.normal(shape, 100),
        lambda draw, shape, dtype: draw.wide_integers(shape, 30, dtype),
    ),
    Probe(
        "values around 1e6, and integers beyond 2^53",
        lambda draw, shape: draw.normal(shape, 1e6),
        lambda draw, shape, dtype: draw.wide_integers(shape, 60, dtype),
    ),
    Probe("a large first operand", lambda draw, shape: draw.normal(shape, 1e7), is_for_first_operand=True),
    Probe("values close to 100", lambda draw, shape: draw.normal(shape) + 100, is_for_first_operand=True),
    Probe(
        "tiny values, and integers of both signs",
        lambda draw, shape: draw.normal(shape, 1e-8),
        lambda draw, shape, _: draw.integers(shape, 1, 20) * (draw.integers(shape, 0, 2) * 2 - 1),
    ),
)
SIGNED_ZEROS = Probe("zeros of both signs", lambda draw, shape: draw.among(shape, (0.0, -0.0, -0.0, 1, -1)))
# Sums and products of these would overflow or not by the order of their terms.
FOR_ELEMENTWISE = (
    SIGNED_ZEROS,
    Probe("huge values", lambda draw, shape: draw.normal(shape, 1e30)),
    Probe("minute values", lambda draw, shape: draw.normal(shape, 1e-30)),
    Probe("whole powers", lambda draw, shape: draw.among(shape, (2, 3, 4, 8, 9, 10, 1000, 8192, 32768, 1e6))),
    Probe("values at its own thresholds", lambda draw, shape: draw.near_own_numbers(shape)),
)
MASKED = Probe(
    "rows masked with the lowest float",
    lambda draw, shape: draw.normal(shape).masked_fill(draw.hidden(shape), torch.finfo(torch.float32).min),
)
HIDDEN = Probe(
    "a mask with -infinity",
    lambda draw, shape: draw.normal(shape).masked_fill(draw.hidden(shape), -math.inf),
    special=Special.NEGATIVE_INFINITY,
)
NOT_FINITE = (
    Probe("NaN", lambda draw, shape: draw.sprinkled(shape, [math.nan]), special=Special.NAN),
    Probe("infinity", lambda draw, shape: draw.sprinkled(shape, [math.inf, -math.inf]), special=Special.INFINITY),
    Probe(
        "-infinity",
        lambda draw, shape: draw.normal(shape, 200).masked_fill(draw.hidden(shape), -math.inf),
        special=Special.NEGATIVE_INFINITY,
    ),
)
