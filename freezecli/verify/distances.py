"""How far a disputed result lies from float64, and how far rounding may take it."""

from dataclasses import dataclass

import numpy
from torch import Tensor

from freezecli.report.data import OutputRecord
from freezecli.verify.compare import Array, as_array, typical_magnitude
from freezecli.verify.watching.approximating import KERNEL_ERROR

# The file may be this many times as far from float64 as the source is: runtimes sum in other orders.
ABOUT_AS_CLOSE = 4
# In units of the tolerance. An error beyond this is a jump or another computation, unless most elements have it.
ROUNDING_AT_MOST = 100
MOST_ELEMENTS = 0.75
# Another call's rounding excuses no more than this share of the elements, and no more than this many units.
PRECEDENT_SHARE = 0.1
PRECEDENT_AT_MOST = 30
# The few largest errors vary much from call to call, so each of a precedent's allowances serves this many ranks.
RANKS_IN_ONE = 4


class Yardstick:
    """Measures distances from the finite elements of a source's result, in units of each one's tolerance."""

    def __init__(self, expected: Tensor, record: OutputRecord, floor: float) -> None:
        elements = as_array(expected)
        self._finite: Array | slice = slice(None)
        if not numpy.isfinite(elements).all():
            self._finite = numpy.isfinite(elements)
        elements = elements[self._finite]
        self.typical = max(typical_magnitude(elements), floor)
        self.expected = elements.astype(numpy.float64)
        self.unit = numpy.abs(self.expected)
        self.unit *= record.rtol
        self.unit += record.atol * self.typical

    def elements(self, result: Tensor) -> Array:
        return as_array(result)[self._finite]

    def between(self, first: Array, second: Array) -> Array:
        with numpy.errstate(all="ignore"):
            distances: Array = numpy.subtract(first, second, dtype=numpy.float64)
            numpy.abs(distances, out=distances)
            distances /= self.unit
        return distances

    def distances_of(self, result: Tensor) -> Array:
        return self.between(self.elements(result), self.expected)


class Errors:
    """The file's and the source's distances from float64."""

    def __init__(self, yardstick: Yardstick, record: OutputRecord, actual: Tensor, exact: Tensor) -> None:
        self._yardstick = yardstick
        self._atol = record.atol
        self._of_file = yardstick.between(yardstick.elements(actual), yardstick.elements(exact))
        self._of_source = yardstick.distances_of(exact)
        self._of_kernels = numpy.zeros(len(self._of_file))
        self._noise = self._of_source
        self._most_noise = float(ROUNDING_AT_MOST)

    def allow_for_kernels(self, approximated: Tensor) -> None:
        negligible = max(KERNEL_ERROR, self._atol * float(numpy.abs(self._yardstick.expected).mean()))
        with numpy.errstate(all="ignore"):
            moves = numpy.minimum(self._moves(approximated), negligible / self._yardstick.unit)
        self._of_kernels = numpy.maximum(self._of_kernels, moves)

    def allow_for_inputs(self, nudged: Tensor) -> None:
        moves = self._moves(nudged)
        is_jump = moves > ROUNDING_AT_MOST
        if len(moves) > 2 and is_jump.mean() > MOST_ELEMENTS:
            median = float(numpy.quantile(moves, 0.5, method="lower"))
            self._most_noise = max(self._most_noise, ABOUT_AS_CLOSE * median)
        moves[is_jump] = 0
        self._noise = numpy.maximum(self._noise, moves)

    def are_explained(self) -> bool:
        """Whether every error is allowed. They pair by rank, so that one bad element of the source excuses one."""
        errors = _misses(self._of_file - self._of_kernels)
        allowed = _allowed_misses(self._noise, self._most_noise)
        return len(errors) <= len(allowed) and bool((errors <= allowed[: len(errors)]).all())

    def worst(self) -> tuple[float, float]:
        """The error of the element that is hardest to explain, and what it is allowed."""
        place = (self._of_file - self._of_kernels).argmax()
        unit = float(self._yardstick.unit[place])
        error = float(self._of_file[place]) * unit
        for_rounding = max(1.0, ABOUT_AS_CLOSE * min(float(self._noise.max()), self._most_noise))
        return error, max(error, (for_rounding + float(self._of_kernels[place])) * unit)

    def largest(self) -> tuple[float, float]:
        """The file's largest distance, and the source's."""
        unit = self._yardstick.unit
        return float((self._of_file * unit).max()), float((self._of_source * unit).max())

    def _moves(self, result: Tensor) -> Array:
        moves = self._yardstick.distances_of(result)
        moves[~numpy.isfinite(moves)] = 0
        return moves


@dataclass(frozen=True)
class Precedent:
    """What the source's own rounding allowed one output in one call."""

    # The allowances beyond the tolerance, the largest first.
    allowed: Array
    element_count: int

    @classmethod
    def of(cls, yardstick: Yardstick, exact: Tensor) -> "Precedent":
        noise = yardstick.distances_of(exact)
        allowed = _allowed_misses(noise, PRECEDENT_AT_MOST / ABOUT_AS_CLOSE)
        if not yardstick.typical:
            allowed = allowed[:0]
        return cls(allowed[: int(PRECEDENT_SHARE * len(noise))].copy(), len(noise))

    def covers(self, distances: Array) -> bool:
        """Whether a file's distances from the source in another call are within these, paired by relative rank."""
        errors = _misses(distances)
        ranks = numpy.arange(len(errors)) * self.element_count // len(distances)
        if not len(ranks) or ranks[-1] >= len(self.allowed):
            return False
        return bool((errors <= self.allowed[ranks // RANKS_IN_ONE]).all())


def _allowed_misses(noise: Array, most_noise: float) -> Array:
    return ABOUT_AS_CLOSE * numpy.minimum(_misses(noise, 1 / ABOUT_AS_CLOSE), most_noise)


def _misses(distances: Array, limit: float = 1.0) -> Array:
    """The distances that are NaN or beyond the limit, the largest first. They are few, and only they need sorting."""
    return numpy.sort(distances[~(distances <= limit)])[::-1]
