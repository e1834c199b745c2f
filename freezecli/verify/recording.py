"""The reference's answers, which outlive its load."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor
from freezecli.base.limits import MIB
from freezecli.core.model import Results, Runner
from freezecli.verify.calling import Answer, make_call, repeatable
from freezecli.verify.compare import Tolerance, compare
from freezecli.verify.plan import Call
from freezecli.verify.scouting import fatal_calls
from freezecli.verify.watching.chance import Chance
from freezecli.verify.watching.guard import Budget, Guard
from freezecli.verify.watching.uses import Uses, observe_uses

# A probe may make this many times the operator calls of the given input, plus the spare ones.
MORE_CALLS, SPARE_CALLS = 20, 5000
# Likewise for the size of its largest tensor.
LARGER, SPARE_BYTES = 4, 32 * MIB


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
        return [*(each for each in calls[: calls.index(call)] if each.edits or self.has_state), call]


class Recorder:
    """Makes calls on one load of the reference."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.answers: dict[Call, Answer] = {}
        self.budget: Budget | None = None

    def make(self, call: Call, mode: Interceptor | None = None) -> None:
        self.answers[call] = make_call(self._runner, call, mode)

    def attempt(self, call: Call) -> bool:
        """Make a call that the source may reject. Even a lack of memory only means that we asked for too much."""
        try:
            self.make(call, None if self.budget is None else Guard(self.budget))
        except Exception:
            return False
        return True

    def fatal(self, calls: Sequence[Call]) -> list[Call]:
        return fatal_calls(self._runner, calls)

    def forget(self, call: Call) -> None:
        del self.answers[call]

    def uses(self, call: Call) -> Uses:
        """Watch a call, and from then on guard the probes if values steer the model or a kernel trusts them."""
        with repeatable(0):
            uses = observe_uses(self._runner, call.method, call.sample)
        if uses.reads_truths or uses.reads_numbers or uses.trusts_bounds or torch.cuda.is_initialized():
            self.budget = Budget(MORE_CALLS * uses.operator_calls + SPARE_CALLS, LARGER * uses.largest + SPARE_BYTES)
        return uses

    def shows_state(self) -> bool:
        """Whether equal calls gave other results, up to one more after all the others."""
        if any(answer.drew_random_numbers for answer in self.answers.values()):
            return True  # the draws would hide it
        given = [call for call in self.answers if not call.is_made_up]
        known: dict[tuple[str, int], Results] = {}
        for call in given:
            if call.edits:
                known.clear()
            results = self.answers[call].results
            if not _are_alike(known.setdefault((call.method, id(call.sample)), results), results):
                return True
        try:
            again = make_call(self._runner, dataclasses.replace(given[-1], edits=()))
        except Exception:
            return True
        return not _are_alike(self.answers[given[-1]].results, again.results)


def record_again(load: Callable[[], Runner], calls: Sequence[Call], budget: Budget | None) -> Recording:
    """Record a model with state on new loads, until no call that it rejects comes before the others."""
    while True:
        recorder = Recorder(load())
        recorder.budget = budget
        for call in calls:
            if not call.is_made_up:
                recorder.make(call)
            elif not recorder.attempt(call):
                calls = [each for each in calls if each is not call]
                break
        else:
            return Recording(recorder.answers, budget, has_state=True)
        del recorder


def find_random_results(runner: Runner, recording: Recording) -> None:
    chance = Chance()
    for call in recording.answers:
        results = make_call(runner, call, chance).results
        random = results.random | {name for name, value in results.values.items() if chance.is_random(value)}
        recording.random[call] = None if chance.has_steered else random


def _are_alike(first: Results, second: Results) -> bool:
    """Not equal: TorchScript changes kernels after the first calls."""
    if first.values.keys() != second.values.keys():
        return False
    tolerance = Tolerance(1e-6, 1e-6)
    pairs = ((value, second.values[name]) for name, value in first.values.items())
    return all(compare("", old, new, tolerance, "").severity <= 1 for old, new in pairs)


def bytes_in(values: Mapping[str, Any]) -> int:
    return sum(each.numel() * each.element_size() for each in values.values() if isinstance(each, Tensor))
