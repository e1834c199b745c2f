"""After a mismatch, ask the source whether it is a fault. A rerun that cannot be made excuses nothing."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from freezecli.report.data import OutputRecord, RefereeRecord
from freezecli.verify.compare import Tolerance, as_real, as_tensor, compare, is_inexact, typical_magnitude
from freezecli.verify.plan import Call
from freezecli.verify.reruns import Approximated, InFloat64, Misrounded, NoResults, Nudged, Reruns, Shaken, Way
from freezecli.verify.watching.approximating import KERNEL_ERROR

# The file may be this many times as far from float64 as the source is: runtimes sum in other orders.
ABOUT_AS_CLOSE = 4
# On a probe, it may be this many times as far from the source as a disturbed run of the source is.
WITHIN_DOUBT = 8
# In units of the tolerance. An error beyond this is a jump or another computation, unless most elements have it.
ROUNDING_AT_MOST = 100
MOST_ELEMENTS = 0.75
INPUT_NUDGES = (Nudged(1.0), Nudged(-1.0))
SHAKES = (2.0, -2.0, 8.0, -8.0)
APPROXIMATED_RUNS = tuple(Approximated(seed) for seed in range(6))
MISROUNDED_RUNS = tuple(Misrounded(seed) for seed in range(1, 9))
# How many times as far as those runs the file's largest and mean error may be. Behind one rounding, that admits one
# step and not two.
WITHIN_STEPS = 1.5
WITHIN_STEPS_ON_AVERAGE = 2


@dataclass(frozen=True)
class Dispute:
    """One result that missed the tolerance."""

    call: Call
    name: str
    expected: object
    actual: object
    record: OutputRecord
    floor: float


@dataclass(frozen=True)
class Ruling:
    """A dispute that rounding explains."""

    record: OutputRecord
    distances: RefereeRecord


class Referee:
    def __init__(self, reruns: Reruns, *, has_other_kernels: bool) -> None:
        self._reruns = reruns
        self._approximated_runs: tuple[Way, ...] = ()
        self._misrounded_runs: tuple[Way, ...] = ()
        # Two torch files round alike. Only another runtime has kernels that approximate, or are a step off.
        if has_other_kernels:
            self._approximated_runs = APPROXIMATED_RUNS
            self._misrounded_runs = MISROUNDED_RUNS

    def rest(self) -> None:
        self._reruns.rest()

    def as_rounding(self, dispute: Dispute) -> Ruling | None:
        """Whether the file is about as close to float64 as the source is, but for what its runtime's kernels err by.

        That error is allowed only in the elements that it reaches, and only as far as it is no larger than in the
        kernel itself, or negligible beside the output's mean.
        """
        expected = as_tensor(dispute.expected, like=dispute.actual)
        if dispute.record.mismatch or not is_inexact(expected):
            return None
        exact = self._result(dispute, InFloat64())
        if not _has_shape_of(exact, expected):
            return None
        errors = _Errors(dispute, expected, exact)
        if errors.are_explained():
            return errors.ruling()
        for approximated in self._results_like(expected, dispute, self._approximated_runs):
            errors.allow_for_kernels(approximated)
            if errors.are_explained():
                return errors.ruling()
        # The source may be close by luck, above all in a small output. Neighbouring inputs show what is usual.
        for nudged in self._results_like(expected, dispute, INPUT_NUDGES):
            errors.allow_for_inputs(nudged)
            if errors.are_explained():
                return errors.ruling()
        return None

    def within_a_step(self, dispute: Dispute) -> OutputRecord | None:
        """The file's record, if the source is quantized and moves as far when some roundings go the other way."""
        expected = as_tensor(dispute.expected, like=dispute.actual)
        if dispute.record.mismatch or not is_inexact(expected):
            return None
        errors = (as_real(as_tensor(dispute.actual, like=expected)) - as_real(expected)).abs().nan_to_num(0)
        largest = 0.0
        mean = 0.0
        for result in self._results_like(expected, dispute, self._misrounded_runs):
            moves = (as_real(result) - as_real(expected)).abs().nan_to_num(0, 0, 0)
            largest = max(largest, float(moves.max()))
            mean = max(mean, float(moves.mean()))
            if errors.max() <= WITHIN_STEPS * largest and errors.mean() <= WITHIN_STEPS_ON_AVERAGE * mean:
                return dataclasses.replace(dispute.record, error=float(errors.max()), allowed=WITHIN_STEPS * largest)
        return None

    def is_due_to_kernels(self, dispute: Dispute) -> bool:
        """Whether the model magnifies the error of its runtime's kernels to about that of the file."""
        return self._moves_as_far(dispute, self._approximated_runs[:2])

    def is_in_doubt(self, dispute: Dispute, tolerance: Tolerance) -> bool:
        """Whether the source's own answer moves about as far when only its rounding or its order of ties changes."""
        shakes = [Shaken(ulps, tolerance.precision) for ulps in SHAKES]
        return self._moves_as_far(dispute, [InFloat64(), *shakes, *self._misrounded_runs])

    def _moves_as_far(self, dispute: Dispute, ways: Iterable[Way]) -> bool:
        expected = as_tensor(dispute.expected, like=dispute.actual)
        fixed = Tolerance(dispute.record.rtol, dispute.record.atol)
        for way in ways:
            result = self._result(dispute, way)
            if result is NoResults.REJECTED:
                return True
            if result is NoResults.UNAVAILABLE:
                continue
            wanted = expected
            if is_inexact(expected) and is_inexact(result):
                wanted = expected.to(result.dtype)
            moved = compare("", wanted, result, fixed, "", dispute.floor)
            if dispute.record.severity <= WITHIN_DOUBT * moved.severity:
                return True
        return False

    def _result(self, dispute: Dispute, way: Way) -> Any:
        results = self._reruns.results(dispute.call, way)
        if isinstance(results, NoResults):
            return results
        return as_tensor(results.values.get(dispute.name), like=None)

    def _results_like(self, expected: Tensor, dispute: Dispute, ways: Iterable[Way]) -> Iterator[Tensor]:
        """The reruns' results that have the expected shape, up to the first way that does not apply."""
        for way in ways:
            result = self._result(dispute, way)
            if result is NoResults.UNAVAILABLE and not isinstance(way, Nudged):
                return
            if _has_shape_of(result, expected):
                yield result


class _Errors:
    """The file's and the source's distances from float64, in units of each finite element's tolerance."""

    def __init__(self, dispute: Dispute, expected: Tensor, exact: Tensor) -> None:
        self._record = record = dispute.record
        self._finite = as_real(expected).isfinite()
        self._expected = self._elements(expected)
        typical = max(typical_magnitude(self._expected), dispute.floor)
        self._unit = record.atol * typical + record.rtol * self._expected.abs()
        actual = as_tensor(dispute.actual, like=expected)
        self._of_file = (self._elements(actual) - self._elements(exact)).abs() / self._unit
        self._of_source = (self._expected - self._elements(exact)).abs() / self._unit
        self._of_kernels = torch.zeros_like(self._unit)
        self._noise = self._of_source
        self._most_noise = float(ROUNDING_AT_MOST)

    def allow_for_kernels(self, approximated: Tensor) -> None:
        negligible = max(KERNEL_ERROR, self._record.atol * float(self._expected.abs().mean()))
        moves = self._moves(approximated).minimum(negligible / self._unit)
        self._of_kernels = self._of_kernels.maximum(moves)

    def allow_for_inputs(self, nudged: Tensor) -> None:
        moves = self._moves(nudged)
        is_jump = moves > ROUNDING_AT_MOST
        if len(moves) > 2 and bool(is_jump.double().mean() > MOST_ELEMENTS):
            self._most_noise = max(self._most_noise, ABOUT_AS_CLOSE * float(moves.median()))
        self._noise = self._noise.maximum(moves.masked_fill(is_jump, 0))

    def are_explained(self) -> bool:
        """Whether every error is allowed. They pair by rank, so that one bad element of the source excuses one."""
        return bool((_sorted(self._unexplained()) <= self._allowed()).all())

    def ruling(self) -> Ruling:
        worst = self._unexplained().argmax()
        unit = float(self._unit[worst])
        error = float(self._of_file[worst]) * unit
        allowed = float(self._allowed()[-1] + self._of_kernels[worst]) * unit
        record = dataclasses.replace(self._record, error=error, allowed=max(allowed, error))
        file_error = float((self._of_file * self._unit).max())
        source_error = float((self._of_source * self._unit).max())
        return Ruling(record, RefereeRecord(record.name, record.call, file_error, source_error))

    def _unexplained(self) -> Tensor:
        return self._of_file - self._of_kernels

    def _allowed(self) -> Tensor:
        return (ABOUT_AS_CLOSE * _sorted(self._noise.clamp(max=self._most_noise))).clamp(min=1)

    def _moves(self, result: Tensor) -> Tensor:
        return ((self._elements(result) - self._expected).abs() / self._unit).nan_to_num(0, 0, 0)

    def _elements(self, result: Tensor) -> Tensor:
        return as_real(result)[self._finite]


def _sorted(values: Tensor) -> Tensor:
    """Sort with numpy, which is many times as fast at it as torch."""
    return torch.from_numpy(numpy.sort(values.numpy()))


def _has_shape_of(result: Any, expected: Tensor) -> bool:
    return is_inexact(result) and result.shape == expected.shape
