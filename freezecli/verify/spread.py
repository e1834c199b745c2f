"""The metric of `max_error`: a file's error as a share of what varies in its source's results."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.verify.bounds import Mean, headroom

# A variance below this share of the mean square is float32's rounding.
NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Estimate:
    value: float
    bound: float


def sum_of_squares(values: Tensor) -> float:
    numbers = values.reshape(-1)
    return float(numbers @ numbers)


class _Variance:
    """Of rows about their mean, by Chan's update. It pools over runs of rows of one width."""

    def __init__(self) -> None:
        self.mean = Mean()
        self._centre = torch.empty(0)
        self._rows = 0

    def begin_example(self) -> None:
        self.mean.add(0.0, 0.0)

    def add(self, rows: Tensor, repeats: int = 1) -> None:
        """Each number stands for `repeats` equal ones."""
        count, width = rows.shape
        centre = rows.mean(0)
        squares = sum_of_squares(rows - centre) if count > 1 else 0.0
        freedom = count - 1
        if len(self._centre) == width:
            step = centre - self._centre
            total = self._rows + count
            squares += sum_of_squares(step) * self._rows * count / total
            freedom += 1
            self._centre = self._centre + step * (count / total)
            self._rows = total
        else:
            self._centre = centre
            self._rows = count
        self.mean.sums[-1] += squares * repeats
        self.mean.weights[-1] += freedom * width * repeats


class _Spread:
    """The variance of numbers, as that of their rows' means and that of the rest."""

    def __init__(self) -> None:
        self.of_means = _Variance()
        self.of_rest = _Variance()

    def begin_example(self) -> None:
        self.of_means.begin_example()
        self.of_rest.begin_example()

    @property
    def whole(self) -> Mean:
        rest = self.of_rest.mean
        sums = [first + second for first, second in zip(self.of_means.mean.sums, rest.sums, strict=True)]
        return Mean(sums, rest.weights)


class RelativeError:
    """Root mean square error over spread. An offset is no spread, whether all examples share it or a row's entries."""

    def __init__(self) -> None:
        self._errors = Mean()
        self._errors_within_rows = Mean()
        # What examples share is taken place by place if they have one shape, and else column by column.
        self._by_place = _Spread()
        self._by_column = _Spread()
        # For results that nothing can be seen to vary in: one row, or a constant.
        self._within_rows = Mean()
        self._squares = Mean()

    def begin_example(self) -> None:
        for mean in (self._errors, self._errors_within_rows, self._within_rows, self._squares):
            mean.add(0.0, 0.0)
        self._by_place.begin_example()
        self._by_column.begin_example()

    def add(self, wanted: Tensor, found: Tensor, *, is_whole_example: bool) -> None:
        """Finite rows of the current example."""
        width = wanted.shape[1]
        means = wanted.mean(1, keepdim=True)
        rest = wanted - means
        errors = found - wanted
        error_means = errors.mean(1, keepdim=True)
        error_within_rows = sum_of_squares(errors.sub_(error_means))
        within_rows = sum_of_squares(rest)
        totals = (
            (self._errors, error_within_rows + width * sum_of_squares(error_means)),
            (self._errors_within_rows, error_within_rows),
            (self._within_rows, within_rows),
            (self._squares, within_rows + width * sum_of_squares(means)),
        )
        for mean, total in totals:
            mean.sums[-1] += total
            mean.weights[-1] += wanted.numel()
        self._by_column.of_means.add(means, width)
        self._by_column.of_rest.add(rest)
        if is_whole_example and len(wanted) > 1:
            self._by_place.of_means.add(means.reshape(1, -1), width)
            self._by_place.of_rest.add(rest.reshape(1, -1))

    def estimate(self) -> Estimate:
        least = NEGLIGIBLE * self._squares.value
        for spread in (self._by_place, self._by_column):
            if spread.whole.value > least:
                ratios = [_ratio(self._errors, spread.whole)]
                if spread.of_rest.mean.value > least:
                    ratios.append(_ratio(self._errors_within_rows, spread.of_rest.mean))
                return Estimate(max(ratio.value for ratio in ratios), max(ratio.bound for ratio in ratios))
        if self._within_rows.value > least:
            return _ratio(self._errors, self._within_rows)
        return _ratio(self._errors, self._squares)


def _ratio(errors: Mean, variance: Mean) -> Estimate:
    if not errors.value:
        return Estimate(0.0, 0.0)
    if not variance.value:
        return Estimate(math.inf, math.inf)
    square = errors.value / variance.value
    return Estimate(math.sqrt(square), math.sqrt(square * headroom(errors, variance)))
