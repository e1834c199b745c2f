"""Run the source again on a call that is in dispute: in float64, or with its rounding disturbed."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.base._torch import undecomposed
from freezecli.base.errors import is_out_of_memory
from freezecli.core.model import Results, Runner, Sample
from freezecli.verify.calling import make_call
from freezecli.verify.plan import Call, Kind
from freezecli.verify.recording import Recording
from freezecli.verify.shelf import Shelf
from freezecli.verify.watching.approximating import Approximating
from freezecli.verify.watching.float64 import Float64
from freezecli.verify.watching.guard import Guard
from freezecli.verify.watching.misrounding import Misrounding
from freezecli.verify.watching.shaking import Shaking

# The guard also sees the operator calls and tensors that widen and disturb the model's own.
GUARD_SLACK = 30


class NoResults(enum.Enum):
    """Why a rerun has no results."""

    # The model itself raised, so the call lies at the edge of what it accepts.
    REJECTED = enum.auto()
    # This way does not apply to the model, or failed on our side. That shows nothing.
    UNAVAILABLE = enum.auto()


@dataclass(frozen=True)
class InFloat64:
    pass


@dataclass(frozen=True)
class Nudged:
    """With the inputs moved by some units in the last place."""

    ulps: float


@dataclass(frozen=True)
class Shaken:
    """With the inputs and each rounded result moved, and ties broken the other way."""

    ulps: float
    precision: torch.dtype | None


@dataclass(frozen=True)
class Misrounded:
    """For a quantized source: with some values a step off."""

    seed: int


@dataclass(frozen=True)
class Approximated:
    """With the errors of onnxruntime's sigmoid and its kin."""

    seed: int


Way = InFloat64 | Nudged | Shaken | Misrounded | Approximated


class Reruns:
    """Loads the reference when first asked. `rest` drops that load, and keeps what it answered."""

    def __init__(self, load: Callable[[], Runner], recording: Recording, shelf: Shelf) -> None:
        self._load = load
        self._shelf = shelf
        self._recording = recording
        self._runner: Runner | None = None
        self._known: dict[tuple[Hashable, Way], Results | NoResults] = {}
        # The ways for which the model has no operator.
        self._idle: set[type] = set()
        self._shaking: Shaking | None = None

    def rest(self) -> None:
        self._runner = None

    def recorded(self, call: Call) -> Results:
        """The source's own answer."""
        return self._recording.answers[call].results

    def has_results(self, call: Call, way: Way) -> bool:
        return (self._key(call), way) in self._known

    def results(self, call: Call, way: Way) -> Results | NoResults:
        if type(way) in self._idle:
            return NoResults.UNAVAILABLE
        calls = self._recording.leading_to(call)
        if isinstance(way, Nudged) and not any(map(_has_floats, calls)):
            return NoResults.UNAVAILABLE
        key = self._key(call)
        if (key, way) not in self._known:
            outcome = self._run(calls, way)
            if isinstance(outcome, Results):
                outcome = self._shelf.keep(outcome)
            self._known[key, way] = outcome
        return self._known[key, way]

    def _key(self, call: Call) -> Hashable:
        """Without state, calls on one sample have one answer, unless an edit lies between them."""
        if self._recording.has_state or call.edits:
            return call
        return call.method, id(call.sample), len(self._recording.leading_to(call))

    def _run(self, calls: list[Call], way: Way) -> Results | NoResults:
        runner = self._runner or self._load()
        changes_state = self._recording.has_state or any(call.edits for call in calls)
        self._runner = runner
        if changes_state:
            self._runner = None  # the next rerun needs a new load
        self._shaking = None
        try:
            outcomes = [self._call(runner, call, way) for call in calls]
        except Exception as error:  # a model may raise anything, and whose fault it is gets decided below
            if is_out_of_memory(error):
                raise
        else:
            return outcomes[-1]
        del runner
        if isinstance(way, Shaken) and self._is_the_models_error(calls, way):
            return NoResults.REJECTED
        return NoResults.UNAVAILABLE

    def _is_the_models_error(self, calls: list[Call], way: Shaken) -> bool:
        """Whether the model raised for being shaken: our watcher raised nothing, and the run succeeds unshaken."""
        if not way.ulps or self._shaking is None or self._shaking.has_failed:
            return False
        return isinstance(self._run(calls, dataclasses.replace(way, ulps=0.0)), Results)

    def _call(self, runner: Runner, call: Call, way: Way) -> Results | NoResults:
        with self._guard():
            match way:
                case InFloat64():
                    return _in_float64(runner, call)
                case Nudged():
                    return make_call(runner, _nudged(call, Shaking(way.ulps, None))).results
                case Shaken():
                    return self._shaken(runner, call, way)
                case Approximated():
                    return _approximated(runner, call, way)
                case Misrounded():
                    return self._misrounded(runner, call, way)

    def _shaken(self, runner: Runner, call: Call, way: Shaken) -> Results:
        shaking = Shaking(way.ulps, way.precision)
        call = _nudged(call, shaking)
        self._shaking = shaking
        return make_call(runner, call, shaking).results

    def _misrounded(self, runner: Runner, call: Call, way: Misrounded) -> Results | NoResults:
        misrounding = Misrounding(way.seed)
        results = make_call(runner, call, misrounding).results
        if not misrounding.has_rounded:
            self._idle.add(Misrounded)
            return NoResults.UNAVAILABLE
        return results

    def _guard(self) -> contextlib.AbstractContextManager[object]:
        """A guard, if the model needs one: a loop that ends on a small difference may not once it is disturbed."""
        if self._recording.budget is None:
            return contextlib.nullcontext()
        return Guard(self._recording.budget.times(GUARD_SLACK))


def _in_float64(runner: Runner, call: Call) -> Results | NoResults:
    widening = Float64()
    with undecomposed():
        results = make_call(runner, call, widening).results
    if not widening.has_computed:
        return NoResults.UNAVAILABLE
    return results


def _approximated(runner: Runner, call: Call, way: Approximated) -> Results | NoResults:
    approximating = Approximating(way.seed)
    results = make_call(runner, call, approximating).results
    if not approximating.has_approximated:
        return NoResults.UNAVAILABLE
    return results


def _has_floats(call: Call) -> bool:
    values = call.sample.values()
    return any(isinstance(value, Tensor) and value.is_floating_point() and value.numel() for value in values)


def _nudged(call: Call, shaking: Shaking) -> Call:
    sample: Sample = dict(call.sample)
    for name, value in call.sample.items():
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            continue
        if call.kind is Kind.ZEROS and not value.any():
            sample[name] = shaking.nudged_zeros(value)
        else:
            sample[name] = shaking.nudged(value)
    return dataclasses.replace(call, sample=sample)
