"""After a mismatch, ask the source whether it is a fault: run it in float64, and with its rounding disturbed."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from freezecli.base._torch import undecomposed
from freezecli.core.model import Results, Runner, Sample
from freezecli.report.data import OutputRecord, RefereeRecord
from freezecli.verify.calling import make_call
from freezecli.verify.compare import Tolerance, as_real, as_tensor, compare, is_inexact, typical_magnitude
from freezecli.verify.plan import Call, Kind
from freezecli.verify.recording import Recording
from freezecli.verify.watching.float64 import Float64
from freezecli.verify.watching.guard import Guard
from freezecli.verify.watching.misrounding import Misrounding
from freezecli.verify.watching.shaking import Shaking

# The file may be this many times as far from float64 as the source is: runtimes sum in other orders.
ABOUT_AS_CLOSE = 4
# On a probe, it may be this many times as far from the source as a disturbed run of the source is.
WITHIN_DOUBT = 8
# In units of the tolerance. An error beyond this is a jump or another computation, unless most elements have it.
ROUNDING_AT_MOST = 100
# The guard also sees the operator calls and tensors that widen and disturb the model's own.
GUARD_SLACK = 30
INPUT_NUDGES = (1.0, -1.0)
SHAKES = (2.0, -2.0, 8.0, -8.0)
# Runs of a quantized source in which some values are a step off, and how many times as far the file's largest and mean
# error may be. Behind one rounding, that admits one step and not two.
MISROUNDED_RUNS = range(1, 9)
WITHIN_STEPS, WITHIN_STEPS_ON_AVERAGE = 1.5, 2


@dataclass(frozen=True)
class Dispute:
    """One result that missed the tolerance."""

    call: Call
    name: str
    expected: Any
    actual: Any
    record: OutputRecord
    floor: float


@dataclass(frozen=True)
class _Variant:
    """A way to run the source. Without `ulps` or `misrounding`, it is float64."""

    ulps: float = 0.0
    shakes_operators: bool = False
    precision: torch.dtype | None = None
    misrounding: int = 0  # a seed


class Referee:
    """Loads the reference when first asked. `rest` drops that load, and keeps what it answered."""

    def __init__(self, load: Callable[[], Runner], recording: Recording, *, may_be_quantized: bool = False) -> None:
        self._load = load
        self._recording = recording
        self._may_be_quantized = may_be_quantized
        self._runner: Runner | None = None
        self._is_spent = False  # its state is no longer the saved one
        self._known: dict[tuple[object, _Variant], Results | None] = {}

    def rest(self) -> None:
        self._runner, self._is_spent = None, False

    def as_rounding(self, dispute: Dispute) -> tuple[OutputRecord, RefereeRecord] | None:
        """The file's record against float64, if it is about as close to that as the source is.

        Errors are paired by rank, so that one element on which the source is far off excuses only one.
        """
        expected = as_tensor(dispute.expected, like=dispute.actual)
        exact = self._result(dispute, _Variant())
        if dispute.record.mismatch or not (is_inexact(expected) and _has_shape_of(exact, expected)):
            return None
        actual = as_tensor(dispute.actual, like=expected)
        finite = as_real(expected).isfinite()
        exact, own, actual = (as_real(each)[finite] for each in (exact, expected, actual))
        record = dispute.record
        unit = record.atol * max(typical_magnitude(own), dispute.floor) + record.rtol * own.abs()
        source_errors, errors = (own - exact).abs() / unit, (actual - exact).abs() / unit
        ranked = _sorted(errors)
        noise, limit = source_errors, float(ROUNDING_AT_MOST)
        nudged_runs = self._nudged(dispute, expected)
        while True:
            allowed = (ABOUT_AS_CLOSE * _sorted(noise.clamp(max=limit))).clamp(min=1)
            if bool((ranked <= allowed).all()):
                break
            # The source may be close by luck, above all in a small output. Neighbouring inputs show what is usual.
            if (nudged := next(nudged_runs, None)) is None:
                return None
            moves = ((as_real(nudged)[finite] - own).abs() / unit).nan_to_num(0, 0, 0)
            if len(moves) > 2 and bool((moves > ROUNDING_AT_MOST).double().mean() > 0.75):
                limit = max(limit, ABOUT_AS_CLOSE * float(moves.median()))
            noise = noise.maximum(moves.masked_fill(moves > ROUNDING_AT_MOST, 0))
        scale = float(unit[errors.argmax()])
        passed = dataclasses.replace(record, error=float(ranked[-1]) * scale, allowed=float(allowed[-1]) * scale)
        distances = (float((each * unit).max()) for each in (errors, source_errors))
        return passed, RefereeRecord(record.name, record.call, *distances)

    def within_a_step(self, dispute: Dispute) -> OutputRecord | None:
        """The file's record, if the source is quantized and moves as far when some roundings go the other way."""
        expected = as_tensor(dispute.expected, like=dispute.actual)
        if dispute.record.mismatch or not is_inexact(expected):
            return None
        errors = (as_real(as_tensor(dispute.actual, like=expected)) - as_real(expected)).abs().nan_to_num(0)
        largest = mean = 0.0
        for result in self._misrounded(dispute):
            if _has_shape_of(result, expected):
                moves = (as_real(result) - as_real(expected)).abs().nan_to_num(0, 0, 0)
                largest, mean = max(largest, float(moves.max())), max(mean, float(moves.mean()))
            if errors.max() <= WITHIN_STEPS * largest and errors.mean() <= WITHIN_STEPS_ON_AVERAGE * mean:
                return dataclasses.replace(dispute.record, error=float(errors.max()), allowed=WITHIN_STEPS * largest)
        return None

    def _misrounded(self, dispute: Dispute) -> Iterator[Any]:
        """Nothing, unless the source is quantized."""
        for seed in MISROUNDED_RUNS if self._may_be_quantized else ():
            if (result := self._result(dispute, _Variant(misrounding=seed))) is None:
                return
            yield result

    def _nudged(self, dispute: Dispute, expected: Tensor) -> Iterator[Tensor]:
        for ulps in INPUT_NUDGES:
            if _has_shape_of(result := self._result(dispute, _Variant(ulps)), expected):
                yield result

    def is_in_doubt(self, dispute: Dispute, tolerance: Tolerance) -> bool:
        """Whether the source's own answer moves about as far when only its rounding or its order of ties changes."""
        expected = as_tensor(dispute.expected, like=dispute.actual)
        fixed = Tolerance(dispute.record.rtol, dispute.record.atol)
        shakes = [_Variant(ulps, True, tolerance.precision) for ulps in SHAKES]
        results = itertools.chain(
            (self._result(dispute, each) for each in [_Variant(), *shakes]), self._misrounded(dispute)
        )
        for position, result in enumerate(results):
            if result is None:
                if position:
                    return True  # it sits on the edge of what the source accepts
                continue
            wide = expected.to(result.dtype) if is_inexact(expected) and is_inexact(result) else expected
            moved = compare("", wide, result, fixed, "", dispute.floor)
            if dispute.record.severity <= WITHIN_DOUBT * moved.severity:
                return True
        return False

    def _result(self, dispute: Dispute, variant: _Variant) -> Any:
        call = dispute.call
        calls = self._recording.leading_to(call)
        # Without state, calls on one sample have one answer, unless an edit lies between them.
        same = call if self._recording.has_state or call.edits else (call.method, id(call.sample), len(calls))
        if (same, variant) not in self._known:
            self._known[same, variant] = self._run(calls, variant)
        results = self._known[same, variant]
        return as_tensor(results.values.get(dispute.name), like=None) if results else None

    def _run(self, calls: list[Call], variant: _Variant) -> Results | None:
        """The last call's results, or None if the source cannot be run in this way."""
        if self._is_spent or self._runner is None:
            self.rest()
            self._runner = self._load()
        self._is_spent = self._recording.has_state or any(call.edits for call in calls)
        try:
            return [self._call(self._runner, call, variant) for call in calls][-1]
        except Exception:
            return None

    def _call(self, runner: Runner, call: Call, variant: _Variant) -> Results | None:
        # A loop that ends on a small difference may never end once its rounding is disturbed.
        budget = self._recording.budget
        with contextlib.nullcontext() if budget is None else Guard(budget.times(GUARD_SLACK)):
            if variant.misrounding:
                misrounding = Misrounding(variant.misrounding)
                results = make_call(runner, call, misrounding).results
                self._may_be_quantized = misrounding.has_rounded
                return results if misrounding.has_rounded else None
            if not variant.ulps:
                widening = Float64()
                with undecomposed():
                    results = make_call(runner, call, widening).results
                return results if widening.has_computed else None
            shaking = Shaking(variant.ulps, variant.precision)
            nudged = dataclasses.replace(call, sample=_nudged_sample(call, shaking))
            return make_call(runner, nudged, shaking if variant.shakes_operators else None).results


def _sorted(values: Tensor) -> Tensor:
    """numpy's sort is many times as fast as torch's."""
    return torch.from_numpy(numpy.sort(values.numpy()))


def _nudged_sample(call: Call, shaking: Shaking) -> Sample:
    def nudged(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        return shaking.nudged_zeros(value) if call.kind is Kind.ZEROS and not value.any() else shaking.nudged(value)

    return {name: nudged(value) for name, value in call.sample.items()}


def _has_shape_of(result: Any, expected: Tensor) -> bool:
    return is_inexact(result) and result.shape == expected.shape
