"""One-sided 95% bounds on what is estimated from a few examples.

The unit is the example, since the tokens or pixels of one are not independent.
"""

import math
from dataclasses import dataclass, field

import numpy

NORMAL_QUANTILE = 1.6449
# Student's, for 1, 2, ... degrees of freedom. Beyond these, a series is right to three digits.
T_QUANTILES = (6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812)
# One example shows no spread. If losses are exponentially distributed, their mean is below this multiple of it.
SINGLE_EXAMPLE_FACTOR = -1 / math.log(0.95)


@dataclass
class Mean:
    """A mean over rows, which is gathered example by example."""

    sums: list[float] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    def add(self, total: float, weight: float) -> None:
        self.sums.append(total)
        self.weights.append(weight)

    @property
    def weight(self) -> float:
        return sum(self.weights)

    @property
    def value(self) -> float:
        if not self.weight:
            return 0.0
        return sum(self.sums) / self.weight

    @property
    def upper_bound(self) -> float:
        return self.value * headroom(self)

    def influences(self) -> numpy.ndarray:
        """How far each example pulls the mean, as a share of it."""
        residuals = numpy.array(self.sums) - self.value * numpy.array(self.weights)
        return numpy.asarray(residuals / sum(self.sums))


def headroom(mean: Mean, divisor: Mean | None = None) -> float:
    """The bound as a multiple of the estimate: of a mean, or of its ratio to another mean of the same examples."""
    examples = len(mean.sums)
    if not 0 < mean.value < math.inf:
        return 1.0
    if examples == 1:
        return SINGLE_EXAMPLE_FACTOR
    influences = mean.influences()
    if divisor is not None:
        influences -= divisor.influences()
    relative_error = math.sqrt(float(influences @ influences) * examples / (examples - 1))
    return 1 + _t_quantile(examples - 1) * relative_error


def share_bound(misses: Mean) -> float:
    """For a share of rows that are wrong. Wilson's bound sees to it that a few rows without a miss prove little."""
    rows = misses.weight
    share = misses.value
    pull = NORMAL_QUANTILE**2 / rows
    wilson = (share + pull / 2 + math.sqrt(pull * share * (1 - share) + pull**2 / 4)) / (1 + pull)
    if len(misses.sums) == 1:
        return wilson
    return min(max(wilson, misses.upper_bound), 1.0)


def _t_quantile(freedom: int) -> float:
    if freedom <= len(T_QUANTILES):
        return T_QUANTILES[freedom - 1]
    z = NORMAL_QUANTILE
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
