"""Turn a made-up sample into a call, try it on the reference, and keep within what a job can afford."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import sympy
import torch
from torch import Tensor

from freezecli.base.limits import MIB
from freezecli.core.model import Sample, SizesByAxis
from freezecli.core.safeguards import Safeguard
from freezecli.verify.compare import is_vacuous
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.probes import variations
from freezecli.verify.probes.ranges import Ranges
from freezecli.verify.probes.relations import Sizes, truth_at
from freezecli.verify.recording import Recorder, bytes_in
from freezecli.verify.scouting import can_scout

# Costs are reckoned from bytes rather than timed, so that a job makes the same probes on every machine.
MOST_WORK = 1024 * MIB
MOST_SAMPLE_BYTES = 256 * MIB
LARGEST_TENSOR = 128 * MIB
# A model that does more work than this in a call gets only the first probes of each kind.
CHEAP_WORK = 64 * MIB
# However much work a call is, its inputs may grow by this factor.
MODEST_GROWTH = 2.5
# What a call of onnxruntime is taken to compute, as a multiple of its inputs and results.
UNSEEN_WORK = 100


@dataclass(frozen=True)
class Scope:
    """What is known of the sizes that the candidates take."""

    conditions: Sequence[sympy.Basic] = ()
    turning_points: Sequence[sympy.Basic] = ()
    trained_sizes: SizesByAxis = field(default_factory=dict)
    # For `diff`, where neither file need take every size that the other does.
    accepts_size: Callable[[Sample], bool] = lambda _: True
    # Some candidates compute in half precision, and are held only to calls within the range of the given inputs.
    is_for_half_precision: bool = False
    tries_empty_axes: bool = True
    without_noise: Callable[[Sample], Sample] | None = None
    # Calls of the model are dear, so it gets none that would only repeat what another shows.
    is_large: bool = False
    may_have_state: bool = True
    # Whether a large model's probes may start from smaller sizes than the given ones.
    may_shrink: bool = True


class Prober:
    """What the probes of sizes and of values share: the sample that they start from, and the record of their calls."""

    def __init__(self, plan: Plan, scope: Scope, recorder: Recorder) -> None:
        first = plan.calls[0]
        self.plan = plan
        self.scope = scope
        self.recorder = recorder
        self.free_axes = plan.inputs.free_axes
        self.method = first.method
        # The first given sample, until a better one to start from is found.
        self.sample = first.sample
        self.given_sizes = symbol_sizes(first.sample, self.free_axes)
        self.uses = recorder.uses(first)
        self.masks = variations.find_masks(first.sample, self.uses)
        self.ranges = Ranges({}, self.free_axes)
        if scope.is_for_half_precision:
            self.ranges = Ranges(first.sample, self.free_axes)
        # For a large model, the long axes made short, and then those together with a batch of one.
        self.shorter_sizes: Sizes = {}
        self.small_sizes: Sizes = {}
        self._small_sample: Sample | None = None
        self._sample_bytes = 0
        self._answer_bytes = 0
        self.call_bytes = bytes_in(first.sample) + bytes_in(recorder.answers[first].results.values)
        self.work = self.uses.work
        if not self.uses.is_known:
            self.work = UNSEEN_WORK * self.call_bytes

    @property
    def small_sample(self) -> Sample:
        """What the probes of values start from."""
        return self._small_sample or self.sample

    @property
    def has_one_row(self) -> bool:
        """Whether the model is so heavy that its probes start from a batch of one."""
        return self.small_sizes != self.shorter_sizes

    def start_from(self, small: Sample, sizes: Sizes) -> None:
        self._small_sample = small
        self.small_sizes = sizes
        self.plan.small_sizes = {str(symbol): size for symbol, size in sizes.items()}

    @property
    def is_cheap(self) -> bool:
        return self.work <= CHEAP_WORK

    def growth(self, changes: Sizes) -> float:
        """The factor by which the input that grows most would grow. It is below 1 if all that change get smaller."""
        factors = []
        for axes in self.free_axes.values():
            symbols = [symbol for size in axes.values() for symbol in size.free_symbols & changes.keys()]
            if symbols:
                factors.append(math.prod(changes[symbol] / max(self.given_sizes[symbol], 1) for symbol in symbols))
        return max(factors, default=1.0)

    def can_afford(self, changes: Sizes) -> bool:
        """Whether a call at these sizes is small enough. Work may grow with an input's square, as attention's does."""
        growth = self.growth(changes)
        if growth > 1 and growth * max(self.uses.largest, self.call_bytes) > LARGEST_TENSOR:
            return False
        return growth <= MODEST_GROWTH or self.work * growth**2 <= MOST_WORK

    def sample_at(self, changes: Sizes) -> Sample:
        resized = at_sizes(self.sample, self.free_axes, {**self.given_sizes, **changes})
        return self.ranges.clamped(resized)

    def describe(self, sizes: Sizes) -> str:
        """The sizes that differ from the given ones, for a call's label."""
        return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items() if size != self.given_sizes[symbol])

    def breaks_condition(self, sizes: Sizes) -> bool:
        return any(truth_at(relation, sizes) is False for relation in self.scope.conditions)

    def place_of(self, sample: Sample) -> str:
        """The end of a label, for a sample that has other sizes than the given ones."""
        if sizes := self.describe(symbol_sizes(sample, self.free_axes)):
            return f", at {sizes}"
        return ""

    def count_vacuous_outputs(self, call: Call) -> int:
        return sum(is_vacuous(value) for value in self.recorder.answers[call].results.values.values())

    def try_values(self, kind: Kind, label: str, sample: Sample, start: Sample | None = None) -> Call | None:
        """Record a call on other values, unless they are after all those of the sample that they were made from."""
        start = start or self.small_sample
        if not any(_differ(value, start[name]) for name, value in sample.items()):
            return None
        return self.record(self.call(kind, f"on {label}{self.place_of(sample)}", sample))

    def call(self, kind: Kind, label: str, sample: Sample, safeguard: Safeguard | None = None) -> Call:
        return Call(
            self.method,
            sample,
            f"a call {label}",
            kind=kind,
            breaks_condition=self.breaks_condition(symbol_sizes(sample, self.free_axes)),
            safeguard=safeguard,
            leaves_range=not self.ranges.hold(sample),
        )

    def fatal(self, calls: Sequence[Call]) -> list[Call]:
        """The calls that would end the process. Copying a large one to find out is dear, and may be refused."""
        may_try_here = self.scope.is_large and self.uses.is_known and not self.scope.may_have_state
        if may_try_here and can_scout():
            calls = [call for call in calls if not self.recorder.is_harmless(call, self.uses.operator_calls)]
        return self.recorder.fatal(calls)

    def record(self, call: Call) -> Call | None:
        """Make a call and keep its answer. None if the source rejects it, or if there is no room for the answer."""
        is_full = self._sample_bytes > MOST_SAMPLE_BYTES or self._answer_bytes > self.recorder.shelf.room
        if is_full and call.kind is not Kind.EMPTY:
            self.plan.unprobed.append(call.label)
            return None
        if not self.recorder.attempt(call):
            return None
        made_up = {name: value for name, value in call.sample.items() if value is not self.sample[name]}
        self._sample_bytes += bytes_in(made_up)
        self._answer_bytes += bytes_in(self.recorder.answers[call].results.values)
        return call


def _differ(new: Tensor, old: Tensor) -> bool:
    return new is not old and not new.equal(torch.as_tensor(old))
