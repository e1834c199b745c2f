"""Make up calls and try them on the reference. Those that it answers are the probes; the others are no evidence."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import sympy
import torch
from torch import Tensor

from freezecli.base.limits import MIB
from freezecli.core.model import Sample
from freezecli.core.safeguards import NoNanInInput, NotEmpty, Safeguard
from freezecli.verify.compare import is_vacuous
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes
from freezecli.verify.plan import Call, Kind, Plan, round_of
from freezecli.verify.probes import variations
from freezecli.verify.probes.ranges import Ranges
from freezecli.verify.probes.relations import Sizes, both_sides, truth_at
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
MOST_AXES_ALONE = 4
MOST_AXES_EMPTIED = 12
MOST_CONDITION_PROBES = 24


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


def explore(plan: Plan, scope: Scope, recorder: Recorder) -> None:
    """Record probes after the plan's own calls, and note in the plan what they could not reach."""
    _Explorer(plan, scope, recorder).run()


class _Explorer:
    def __init__(self, plan: Plan, scope: Scope, recorder: Recorder) -> None:
        self._plan, self._scope, self._recorder = plan, scope, recorder
        first = plan.calls[0]
        self._method, self._sample = first.method, first.sample
        self._sizes = symbol_sizes(first.sample, plan.inputs.free_axes)
        self._tried_sizes = [self._sizes]
        self._uses = uses = recorder.uses(first)
        self._masks = variations.find_masks(first.sample, uses)
        self._call_bytes = bytes_in(first.sample) + bytes_in(recorder.answers[first].results.values)
        self._work = uses.work if uses.is_known else UNSEEN_WORK * self._call_bytes
        self._kept_bytes = 0
        self._ranges = Ranges(first.sample if scope.is_for_half_precision else {}, plan.inputs.free_axes)

    def run(self) -> None:
        """The calls from which a model with state may not recover go last."""
        if not bytes_in(self._sample) and not self._sizes:
            return
        self._switch_noise_off()
        self._find_livelier_sample()
        near = self._near()
        self._at_size_one()
        far = self._far(near)
        self._around_relations()
        self._with_padding(far)
        self._with_other_values()
        self._at_size_zero()
        if self._uses.reads_numbers:
            # A loop over plain numbers calls no operator, so the guard could not stop it.
            self._plan.unprobed.append("extreme values, since the model may take a size or a count from its inputs")
        else:
            self._with_extreme_values()

    def _switch_noise_off(self) -> None:
        if self._scope.without_noise is None:
            return
        quiet = self._scope.without_noise(self._sample)
        if self._vary(Kind.VALUES, "the inputs with their noise at zero", quiet):
            self._sample = quiet

    def _with_padding(self, far: Sizes | None) -> None:
        for label, sample in variations.padded(self._sample, self._masks):
            self._vary(Kind.MASKS, label, sample)
        if far:
            # A window or a block meets the padding only in a sequence that is longer than it.
            for label, sample in variations.padded(self._at(far), self._masks):
                self._probe(Kind.MASKS, f"{label}, at {self._named(far)}", sample)

    def _with_other_values(self) -> None:
        others = variations.other_values(self._sample, self._masks)
        self._vary(Kind.VALUES, "other values", others)
        if not self._ranges.hold(others):
            self._vary(Kind.VALUES, "other values within the range of each column", self._ranges.clamped(others))
        self._vary(Kind.VALUES, "values of either sign", variations.other_signs(self._sample, self._masks))

    def _with_extreme_values(self) -> None:
        for kind, label, sample in variations.other_magnitudes(self._sample, self._masks):
            self._vary(kind, label, sample)
        self._vary(Kind.LARGE, "large integers", variations.large_integers(self._sample, self._masks, self._uses))
        for name, sample in variations.with_nan(self._sample, self._masks):
            self._record(self._call(Kind.NAN, f"on a NaN in '{name}'", sample, NoNanInInput(name)))

    def _at_size_zero(self) -> None:
        """torch records a program as if no axis were empty, and so do the forms of many operators."""
        if not self._scope.tries_empty_axes:
            return
        filled = [symbol for symbol, size in self._sizes.items() if size > 0]
        alone = [[symbol] for symbol in filled[:MOST_AXES_EMPTIED]]
        calls = []
        for group in dict.fromkeys(map(frozenset, [*alone, *self._groups(filled), filled])):
            sizes = {symbol: 0 if symbol in group else size for symbol, size in self._sizes.items()}
            if group:
                calls.append(self._call(Kind.EMPTY, f"at {self._named(sizes)}", self._at(sizes), NotEmpty(group)))
        fatal = self._recorder.fatal(calls)
        for call in calls:
            if call not in fatal:
                self._record(call)

    def _find_livelier_sample(self) -> None:
        """If outputs are empty or NaN on all the given inputs, the probes start from inputs on which fewer are."""
        given = [call for call in self._plan.calls if call.method == self._method]
        fewest = min(map(self._vacuous_outputs, given))
        for label, sample in variations.livelier(self._sample, self._masks) if fewest else ():
            call = self._vary(Kind.VALUES, label, sample)
            if call and self._vacuous_outputs(call) < fewest:
                self._sample, fewest = sample, self._vacuous_outputs(call)
            elif call:
                self._recorder.forget(call)
            if not fewest:
                break

    def _vacuous_outputs(self, call: Call) -> int:
        return sum(map(is_vacuous, self._recorder.answers[call].results.values.values()))

    def _near(self) -> Sizes:
        """Another size for each free axis, within the file's conditions. They differ, so that swapped axes show."""
        sizes = self._sizes
        together: dict[sympy.Symbol, int] = {}
        for symbol, size in sizes.items():
            together[symbol] = next(each for each in itertools.count(size + 1) if each not in together.values())
        changes = together if not sizes or self._try_near(together) else self._near_one_by_one()
        self._plan.second_sizes = {str(symbol): size for symbol, size in changes.items()}
        given = [symbol_sizes(sample, self._plan.inputs.free_axes) for sample in self._plan.inputs.samples]
        varied = {symbol for own in given for symbol, size in own.items() if size != sizes.get(symbol)}
        self._plan.rigid_axes = [str(symbol) for symbol in sizes if symbol not in changes.keys() | varied]
        return changes

    def _near_one_by_one(self) -> Sizes:
        changes: dict[sympy.Symbol, int] = {}
        for symbol, size in self._sizes.items():
            found = next((other for other in _other_sizes(size) if self._try_near(changes | {symbol: other})), None)
            changes |= {symbol: found} if found else {}
        if len(changes) < len(self._sizes):
            # Axes that must agree, or keep a ratio, only move together.
            for factor, step in ((1, 1), (2, 0)):
                moved = {symbol: factor * size + step for symbol, size in self._sizes.items()}
                if self._try_near(moved):
                    return moved
        return changes

    def _try_near(self, changes: Sizes) -> bool:
        sizes = {**self._sizes, **changes}
        if self._breaks_condition(sizes) or not self._scope.accepts_size(sample := self._at(sizes)):
            return False
        calls = round_of(sample, self._plan.signatures, "the second size", Kind.NEAR)
        self._tried_sizes.append(sizes)
        return all(self._recorder.attempt(call) for call in calls)

    def _at_size_one(self) -> None:
        """Size 1 is special: it broadcasts and is squeezed, and torch reasons about axes as if it could not occur."""
        larger = [symbol for symbol, size in self._sizes.items() if size > 1]
        is_answered = self._resize(Kind.SIZES, dict.fromkeys(larger, 1))
        for group in self._groups(larger) if self._work <= CHEAP_WORK or not is_answered else ():
            self._resize(Kind.SIZES, dict.fromkeys(group, 1))

    def _far(self, near: Sizes) -> Sizes | None:
        """Probe well above and below the example. Returns the accepted sizes at which the masks are longest."""
        found: list[Sizes] = []
        for group in [list(near), *self._groups(list(near))] if near else ():
            options = [{symbol: far(self._sizes[symbol], near[symbol]) for symbol in group} for far in FAR_SIZES]
            found += filter(None, [self._first_accepted(options)])
        if self._work <= CHEAP_WORK:
            self._resize(Kind.SIZES, {symbol: max(2, self._sizes[symbol] // 2 - 1) for symbol in near})
        return max(found, key=self._mask_length, default=None)

    def _mask_length(self, changes: Sizes) -> int:
        sample = self._at(changes) if self._masks else {}
        return sum(sample[name].shape[-1] for name in self._masks)

    def _first_accepted(self, options: Iterable[Sizes]) -> Sizes | None:
        for changes in options:
            if {**self._sizes, **changes} in self._tried_sizes:
                return None
            if self._is_affordable(changes) and self._resize(Kind.SIZES, changes):
                return changes
        return None

    def _groups(self, symbols: list[sympy.Symbol]) -> Iterator[list[sympy.Symbol]]:
        """Each axis with those that have its place and size in other inputs, and for a cheap model also alone."""
        places: dict[sympy.Expr, int] = {}
        for axes in self._plan.inputs.free_axes.values():
            places = {size: axis for axis, size in axes.items()} | places
        groups: dict[tuple[int | None, int], list[sympy.Symbol]] = {}
        for symbol in symbols:
            groups.setdefault((places.get(symbol), self._sizes[symbol]), []).append(symbol)
        yield from groups.values()
        if self._work <= CHEAP_WORK and len(symbols) <= MOST_AXES_ALONE:
            yield from ([symbol] for symbol in symbols)

    def _around_relations(self) -> None:
        made = 0
        for relation in dict.fromkeys([*self._scope.turning_points, *self._scope.conditions]):
            for sizes in both_sides(relation, self._sizes):
                if made < MOST_CONDITION_PROBES and self._is_affordable(sizes):
                    made += self._resize(Kind.CONDITIONS, sizes) or self._resize(Kind.CONDITIONS, self._tied(sizes))
                elif (note := f"the other side of {relation}") not in self._plan.unprobed:
                    self._plan.unprobed.append(note)

    def _tied(self, sizes: Sizes) -> Sizes:
        """The same change for all the axes that are as long in the example, which the source may need to agree."""
        moves = {self._sizes[symbol]: size for symbol, size in sizes.items() if size != self._sizes[symbol]}
        tied = {symbol: moves.get(size, size) for symbol, size in self._sizes.items()}
        return tied if self._is_affordable(tied) else sizes

    def _is_affordable(self, changes: Sizes) -> bool:
        """Work may grow with the square of an input, as attention's does."""
        growth = 1.0
        for axes in self._plan.inputs.free_axes.values():
            own = 1.0
            for symbol in (symbol for size in axes.values() for symbol in size.free_symbols if symbol in changes):
                own *= changes[symbol] / max(self._sizes[symbol], 1)
            growth = max(growth, own)
        if growth > 1 and growth * max(self._uses.largest, self._call_bytes) > LARGEST_TENSOR:
            return False
        return growth <= MODEST_GROWTH or self._work * growth**2 <= MOST_WORK

    def _resize(self, kind: Kind, changes: Sizes) -> bool:
        sizes = {**self._sizes, **changes}
        if sizes in self._tried_sizes:
            return False
        self._tried_sizes.append(sizes)
        sample = self._at(sizes)
        if not self._scope.accepts_size(sample):
            return False
        return self._probe(kind, self._named(sizes), sample, "at") is not None

    def _vary(self, kind: Kind, label: str, sample: Sample) -> Call | None:
        is_new = any(_differ(value, self._sample[name]) for name, value in sample.items())
        return self._probe(kind, label, sample) if is_new else None

    def _probe(self, kind: Kind, label: str, sample: Sample, preposition: str = "on") -> Call | None:
        return self._record(self._call(kind, f"{preposition} {label}", sample))

    def _call(self, kind: Kind, label: str, sample: Sample, safeguard: Safeguard | None = None) -> Call:
        return Call(
            self._method,
            sample,
            f"a call {label}",
            kind=kind,
            breaks_condition=self._breaks_condition(symbol_sizes(sample, self._plan.inputs.free_axes)),
            safeguard=safeguard,
            leaves_range=not self._ranges.hold(sample),
        )

    def _record(self, call: Call) -> Call | None:
        """None if the source rejects it, or if there is no room for its answer."""
        if self._kept_bytes > MOST_KEPT_BYTES and call.kind is not Kind.EMPTY:
            self._plan.unprobed.append(call.label)
            return None
        if not self._recorder.attempt(call):
            return None
        self._kept_bytes += bytes_in(call.sample) + bytes_in(self._recorder.answers[call].results.values)
        return call

    def _breaks_condition(self, sizes: Sizes) -> bool:
        return any(truth_at(relation, sizes) is False for relation in self._scope.conditions)

    def _at(self, changes: Sizes) -> Sample:
        return self._ranges.clamped(at_sizes(self._sample, self._plan.inputs.free_axes, {**self._sizes, **changes}))

    def _named(self, sizes: Sizes) -> str:
        return ", ".join(f"{symbol}={size}" for symbol, size in sizes.items() if size != self._sizes[symbol])


# From the example's size and the near one. Steps of their distance keep a multiple that the model needs.
FAR_SIZES: Sequence[Callable[[int, int], int]] = (
    lambda size, near: 3 * size + 29 * abs(near - size),
    lambda size, near: 2 * size + abs(near - size),
    lambda size, _: 2 * size,
    lambda size, near: size + 3 * abs(near - size),
)


def _other_sizes(size: int) -> Iterator[int]:
    candidates = (size + 1, 2 * size, size - 1, size + 2, size + 3, size + 4, size + 8, size + 32, size // 2, 3 * size)
    return (other for other in dict.fromkeys(candidates) if other > 0 and other != size)


def _differ(new: Tensor, old: Tensor) -> bool:
    return new is not old and not new.equal(torch.as_tensor(old))
