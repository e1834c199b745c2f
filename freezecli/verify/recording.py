"""The reference's answers, which outlive its load."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor
from freezecli.base.limits import MIB
from freezecli.core.model import Results, Runner
from freezecli.verify.calling import Answer, make_call, repeatable, try_call
from freezecli.verify.compare import Tolerance, compare
from freezecli.verify.plan import Call
from freezecli.verify.rejection import Rejection
from freezecli.verify.scouting import fatal_calls
from freezecli.verify.shelf import Shelf
from freezecli.verify.watching.chance import Chance
from freezecli.verify.watching.everyday import EverydayKernels
from freezecli.verify.watching.guard import Budget, Guard
from freezecli.verify.watching.operands import is_plain
from freezecli.verify.watching.uses import Uses, UsesWatcher, observe_uses

# A probe may make this many times the operator calls of the given input, plus the spare ones.
MORE_CALLS = 20
SPARE_CALLS = 5000
# Likewise for the size of its largest tensor.
LARGER = 4
SPARE_BYTES = 32 * MIB


@dataclass
class Recording:
    answers: dict[Call, Answer]
    # Where a probe is stopped, if the model needs a guard.
    budget: Budget | None = None
    # Whether a call's results depend on the calls before it.
    has_state: bool = False
    # For each call, the results that chance decides. None if it decides even their shapes.
    random: dict[Call, frozenset[str] | None] = field(default_factory=dict)

    @property
    def is_random(self) -> bool:
        return any(answer.drew_random_numbers for answer in self.answers.values())

    def leading_to(self, call: Call) -> list[Call]:
        """The calls that shape the state in which this one is answered, and then itself."""
        calls = list(self.answers)
        earlier_calls = calls[: calls.index(call)]
        shaping = [earlier for earlier in earlier_calls if earlier.edits or self.has_state]
        return [*shaping, call]


class Recorder:
    """Makes calls on one load of the reference."""

    def __init__(self, runner: Runner, shelf: Shelf | None = None) -> None:
        self._runner = runner
        self.shelf = shelf or Shelf()
        self.answers: dict[Call, Answer] = {}
        self.budget: Budget | None = None
        self._uses: dict[Call, Uses] = {}

    def make(self, call: Call, mode: Interceptor | None = None) -> None:
        self._keep(call, make_call(self._runner, call, mode))

    def make_watched(self, call: Call) -> None:
        """Make a call of a model without state, and learn from that same run what `uses` is to return."""
        watcher = UsesWatcher(call.sample)
        try:
            self._keep(call, try_call(self._runner, call, watcher))
        except Rejection:  # it may be the watcher's
            self.make(call)
        else:
            self._uses[call] = watcher.uses

    def attempt(self, call: Call) -> bool:
        """Make a call that the source may reject. Even a lack of memory only means that we asked for too much."""
        guard = None
        if self.budget is not None:
            guard = Guard(self.budget)
        try:
            answer = try_call(self._runner, call, guard)
        except Rejection:
            if guard is not None and guard.fault is not None:
                raise guard.fault from None
            return False
        self._keep(call, answer)
        return True

    def _keep(self, call: Call, answer: Answer) -> None:
        self.answers[call] = dataclasses.replace(answer, results=self.shelf.keep(answer.results))

    def is_harmless(self, call: Call, most_operator_calls: int) -> bool:
        """Whether a model in torch, and without state, answers or rejects a call with everyday kernels alone."""
        watcher = EverydayKernels(most_operator_calls)
        with contextlib.suppress(Rejection):
            try_call(self._runner, call, watcher)
        return not watcher.has_stopped

    def fatal(self, calls: Sequence[Call]) -> list[Call]:
        return fatal_calls(self._runner, calls)

    def forget(self, call: Call) -> None:
        del self.answers[call]

    def uses(self, call: Call) -> Uses:
        """Watch a call, and from then on guard the probes if values steer the model or a kernel trusts them."""
        uses = self._uses.get(call)
        if uses is None:
            with repeatable(0):
                uses = observe_uses(self._runner, call.method, call.sample)
        if uses.reads_truths or uses.reads_numbers or uses.trusts_bounds or torch.cuda.is_initialized():
            self.budget = Budget(MORE_CALLS * uses.operator_calls + SPARE_CALLS, LARGER * uses.largest + SPARE_BYTES)
        return uses

    def shows_state(self) -> bool:
        """Whether equal calls gave other results, up to one more after all the others."""
        given = [call for call in self.answers if not call.is_made_up]
        first_results: dict[tuple[str, int], Results] = {}
        for call in given:
            if call.edits:
                first_results.clear()
            results = self.answers[call].results
            first = first_results.setdefault((call.method, id(call.sample)), results)
            if not _are_alike(first, results):
                return True
        last = given[-1]
        try:
            again = try_call(self._runner, dataclasses.replace(last, edits=()))
        except Rejection:
            return True  # it took the same call before
        return not _are_alike(self.answers[last].results, again.results)


def record_again(new_recorder: Callable[[], Recorder], calls: Sequence[Call], budget: Budget | None) -> Recording:
    """Record a model with state on new loads, until no call that it rejects comes before the others."""
    while True:
        recorder = new_recorder()
        recorder.budget = budget
        for call in calls:
            if not call.is_made_up:
                recorder.make(call)
            elif not recorder.attempt(call):
                calls = [other for other in calls if other is not call]
                break
        else:
            return Recording(recorder.answers, budget, has_state=True)
        del recorder


def find_random_results(runner: Runner, recording: Recording) -> None:
    """Note in the recording, for each call, which results chance decides."""
    chance = Chance()
    for call in recording.answers:
        results = make_call(runner, call, chance).results
        if chance.has_steered:
            recording.random[call] = None
        else:
            drawn = {name for name, value in results.values.items() if chance.is_random(value)}
            recording.random[call] = results.random | drawn


def _are_alike(first: Results, second: Results) -> bool:
    """Whether two results differ by rounding at most. TorchScript changes kernels after the first calls."""
    if first.values.keys() != second.values.keys():
        return False
    tolerance = Tolerance(1e-6, 1e-6)
    for name, value in first.values.items():
        other = second.values[name]
        if not _is_same(value, other) and compare("", value, other, tolerance, "").severity > 1:
            return False
    return True


def _is_same(first: object, second: object) -> bool:
    """A quick answer for the usual case."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and is_plain(first) and is_plain(second)):
        return False
    return first.dtype is second.dtype is torch.float32 and first.equal(second)


def bytes_in(values: Mapping[str, object]) -> int:
    total = 0
    for value in values.values():
        if isinstance(value, Tensor):
            total += value.numel() * value.element_size()
    return total
