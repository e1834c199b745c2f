"""Turn a made-up sample into a call, try it on the reference, and keep within what a job can afford."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from freezecli.base.limits import MIB
from freezecli.core.model import Sample
from freezecli.core.safeguards import Safeguard
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.probes import variations
from freezecli.verify.probes.ranges import Ranges
from freezecli.verify.probes.relations import Sizes, truth_at
from freezecli.verify.recording import Recorder, bytes_in

# Costs are reckoned from bytes rather than timed, so that a job makes the same probes on every machine.
MOST_WORK = 1024 * MIB
MOST_KEPT_BYTES = 256 * MIB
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
    # For `diff`, where neither file need take every size that the other does.
    accepts_size: Callable[[Sample], bool] = lambda _: True
    # Some candidates compute in half precision, and are held only to calls within the range of the given inputs.
    is_for_half_precision: bool = False
    tries_empty_axes: bool = True
    without_noise: Callable[[Sample], Sample] | None = None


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
        self._kept_bytes = 0
        self._call_bytes = self._bytes_of(first)
        self._work = self.uses.work
        if not self.uses.is_known:
            self._work = UNSEEN_WORK * self._call_bytes

    @property
    def is_cheap(self) -> bool:
        return self._work <= CHEAP_WORK

    def can_afford(self, changes: Sizes) -> bool:
        """Whether a call at these sizes is small enough. Work may grow with an input's square, as attention's does."""
        growth = 1.0
        for axes in self.free_axes.values():
            input_growth = 1.0
            for size in axes.values():
                for symbol in size.free_symbols & changes.keys():
                    input_growth *= changes[symbol] / max(self.given_sizes[symbol], 1)
            growth = max(growth, input_growth)
        if growth > 1 and growth * max(self.uses.largest, self._call_bytes) > LARGEST_TENSOR:
            return False
        return growth <= MODEST_GROWTH or self._work * growth**2 <= MOST_WORK

    def sample_at(self, changes: Sizes) -> Sample:
        resized = at_sizes(self.sample, self.free_axes, {**self.given_sizes, **changes})
        return self.ranges.clamped(resized)

    def describe(self, sizes: Sizes) -> str:
        """The sizes that differ from the given ones, for a call's label."""
        return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items() if size != self.given_sizes[symbol])

    def breaks_condition(self, sizes: Sizes) -> bool:
        return any(truth_at(relation, sizes) is False for relation in self.scope.conditions)

    def try_values(self, kind: Kind, label: str, sample: Sample) -> Call | None:
        """Record a call on other values, unless they are the same after all."""
        if not any(_differ(value, self.sample[name]) for name, value in sample.items()):
            return None
        return self.record(self.call(kind, f"on {label}", sample))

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

    def record(self, call: Call) -> Call | None:
        """Make a call and keep its answer. None if the source rejects it, or if there is no room for the answer."""
        if self._kept_bytes > MOST_KEPT_BYTES and call.kind is not Kind.EMPTY:
            self.plan.unprobed.append(call.label)
            return None
        if not self.recorder.attempt(call):
            return None
        self._kept_bytes += self._bytes_of(call)
        return call

    def _bytes_of(self, call: Call) -> int:
        return bytes_in(call.sample) + bytes_in(self.recorder.answers[call].results.values)


def _differ(new: Tensor, old: Tensor) -> bool:
    return new is not old and not new.equal(torch.as_tensor(old))
