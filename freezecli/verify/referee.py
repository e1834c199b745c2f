"""After a mismatch, ask the source whether it is a fault. A rerun that cannot be made excuses nothing."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from freezecli.report.data import OutputRecord, RefereeRecord
from freezecli.verify.compare import Tolerance, as_real, as_tensor, compare, is_inexact
from freezecli.verify.distances import Errors, Precedent, Yardstick
from freezecli.verify.plan import Call, Kind
from freezecli.verify.recording import bytes_in
from freezecli.verify.reruns import Approximated, InFloat64, Misrounded, NoResults, Nudged, Reruns, Shaken, Way

# On a probe, the file may be this many times as far from the source as a disturbed run of the source is.
WITHIN_DOUBT = 8
# The calls whose rounding says what is usual for a model.
SETTING_PRECEDENTS = (Kind.GIVEN, Kind.NEAR, Kind.SIZES, Kind.VALUES)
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
    """For a large model, where each rerun is dear, it draws on those that it has made before it makes another."""

    def __init__(self, reruns: Reruns, *, has_other_kernels: bool, is_for_large_model: bool = False) -> None:
        self._reruns = reruns
        self._is_for_large_model = is_for_large_model
        # For each call that is run in float64, the precedents that have been worked out so far, by output.
        self._precedents: dict[Call, dict[str, Precedent | None]] = {}
        self._approximated_runs: tuple[Way, ...] = ()
        self._misrounded_runs: tuple[Way, ...] = ()
        # Two torch files round alike. Only another runtime has kernels that approximate, or are a step off.
        if has_other_kernels:
            self._approximated_runs = APPROXIMATED_RUNS
            self._misrounded_runs = MISROUNDED_RUNS

    def rest(self) -> None:
        self._reruns.rest()

    def begin_with_smallest(self, disputes: Sequence[Dispute]) -> None:
        """Have the cheapest of a large model's calls in dispute be the first that is run in float64.

        Among equals it is the one that misses by most, which no other's precedent is likely to cover.
        """
        worst_first = sorted(disputes, key=lambda dispute: -dispute.record.severity)
        calls = [dispute.call for dispute in worst_first if dispute.call.kind in SETTING_PRECEDENTS]
        if self._is_for_large_model and calls:
            smallest = min(calls, key=lambda call: bytes_in(self._reruns.recorded(call).values))
            self._precedents.setdefault(smallest, {})

    def by_precedent(self, dispute: Dispute) -> OutputRecord | None:
        """The file's record, if it lies no further from the source than rounding allowed this output before."""
        expected = as_tensor(dispute.expected, like=dispute.actual)
        earlier_calls = [call for call in self._precedents if call.method == dispute.call.method]
        has_own_run = dispute.call in self._precedents or self._reruns.has_results(dispute.call, InFloat64())
        if has_own_run or not earlier_calls or not is_inexact(expected):
            return None
        record = dispute.record
        distances = Yardstick(expected, record, dispute.floor).distances_of(as_tensor(dispute.actual, like=expected))
        for call in earlier_calls:
            precedent = self._precedent(call, dispute)
            if precedent is not None and precedent.covers(distances):
                allowed = float(precedent.allowed[0]) * record.allowed
                return dataclasses.replace(record, allowed=max(allowed, record.error))
        return None

    def _precedent(self, call: Call, dispute: Dispute) -> Precedent | None:
        """What an earlier call shows of the output that is now in dispute."""
        known = self._precedents[call]
        if dispute.name not in known:
            expected = self._reruns.recorded(call).values.get(dispute.name)
            exact = self._result(dataclasses.replace(dispute, call=call), InFloat64())
            known[dispute.name] = None
            if is_inexact(expected) and _has_shape_of(exact, expected):
                yardstick = Yardstick(as_tensor(expected, like=None), dispute.record, floor=0.0)
                known[dispute.name] = Precedent.of(yardstick, exact)
        return known[dispute.name]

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
        if self._is_for_large_model and dispute.call.kind in SETTING_PRECEDENTS:
            self._precedents.setdefault(dispute.call, {})
        yardstick = Yardstick(expected, dispute.record, dispute.floor)
        errors = Errors(yardstick, dispute.record, as_tensor(dispute.actual, like=expected), exact)
        if errors.are_explained():
            return _ruling(dispute, errors)
        if self.is_plainly_in_doubt(dispute):
            return None
        for approximated in self._results_like(expected, dispute, self._approximated_runs):
            errors.allow_for_kernels(approximated)
            if errors.are_explained():
                return _ruling(dispute, errors)
        # The source may be close by luck, above all in a small output. Neighbouring inputs show what is usual.
        for nudged in self._results_like(expected, dispute, INPUT_NUDGES):
            errors.allow_for_inputs(nudged)
            if errors.are_explained():
                return _ruling(dispute, errors)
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

    def is_plainly_in_doubt(self, dispute: Dispute) -> bool:
        """Whether float64 alone shows a large model's probe to be ambiguous. No further run could then fail it."""
        return self._is_for_large_model and dispute.call.is_made_up and self._moves_as_far(dispute, [InFloat64()])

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


def _ruling(dispute: Dispute, errors: Errors) -> Ruling:
    error, allowed = errors.worst()
    record = dataclasses.replace(dispute.record, error=error, allowed=allowed)
    return Ruling(record, RefereeRecord(record.name, record.call, *errors.largest()))


def _has_shape_of(result: Any, expected: Any) -> bool:
    return is_inexact(result) and result.shape == expected.shape
