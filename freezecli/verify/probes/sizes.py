"""Probe at other sizes of the free axes."""

from collections.abc import Callable, Iterable, Sequence

import sympy

from freezecli.base.limits import MIB
from freezecli.core.model import Sample
from freezecli.core.safeguards import NotEmpty
from freezecli.verify.inputs.samples import at_sizes, symbol_sizes
from freezecli.verify.plan import Call, Kind, round_of
from freezecli.verify.probes import variations
from freezecli.verify.probes.prober import MODEST_GROWTH, Prober
from freezecli.verify.probes.relations import Sizes, both_sides, truth_at, with_equations_met

MOST_AXES_ALONE = 4
MOST_AXES_EMPTIED = 12
MOST_CONDITION_PROBES = 24
# A large model's long axes are shortened unless a call is cheap, and its inputs and results are no larger than this.
CHEAP_CALL_BYTES = 16 * MIB
SHORTENING_DIVISORS = (8, 2)
# Strided layers ask for a multiple, and leave only a single position of a shorter axis.
SIZE_MULTIPLE = 32
SHORTEST_SIZE = 64
# A call that is still more work than this gets a batch of one.
HEAVY_WORK = 256 * MIB
# From the given size and its distance to the near one. Steps of that distance keep a multiple that the model needs.
FAR_SIZES: Sequence[Callable[[int, int], int]] = (
    lambda size, step: 3 * size + 29 * step,
    lambda size, step: 2 * size + step,
    lambda size, step: 2 * size,
    lambda size, step: size + 3 * step,
)


class SizeProbes:
    """`changes` holds new sizes for some symbols; the others keep their given sizes."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._given = prober.given_sizes
        self._tried: list[Sizes] = [prober.given_sizes]
        self._near: Sizes = {}
        # Of the far sizes that the source accepts, those at which the masks are longest.
        self.longest: Sizes | None = None

    def probe_near(self) -> None:
        """Find another size for each free axis, within the file's conditions, and note it in the plan."""
        changes = self._with_equations_met(self._distinct_larger_sizes())
        if changes and not (self._moves_all(changes) and self._try_near(changes)):
            changes = self._near_one_by_one()
        plan = self._prober.plan
        plan.second_sizes = {str(symbol): size for symbol, size in changes.items()}
        moved = changes.keys() | self._varied_by_user()
        plan.rigid_axes = [str(symbol) for symbol in self._given if symbol not in moved]
        self._near = changes

    def start_from_small_sizes(self) -> None:
        """Have the later probes of a large model start from a small call, if it takes the same course there."""
        prober = self._prober
        if not (prober.scope.is_large and prober.scope.may_shrink):
            return
        if prober.is_cheap and prober.call_bytes <= CHEAP_CALL_BYTES:
            return
        long_axes = {symbol: size for symbol, size in self._given.items() if size >= SHORTEST_SIZE + SIZE_MULTIPLE}
        for divisor in SHORTENING_DIVISORS:
            shorter = {symbol: _shortened(size, divisor) for symbol, size in long_axes.items()}
            if self._try_as_start(shorter):
                prober.shorter_sizes = shorter
                break
        if prober.work * prober.growth(prober.shorter_sizes) > HEAVY_WORK:
            # Made-up values often round worse than real ones. This is then the smallest call to run in float64.
            self._try_as_start({**prober.shorter_sizes, **dict.fromkeys(self._batch_axes(), 1)}, varies_values=True)

    def probe_one(self) -> None:
        """Probe at size 1, which broadcasts and is squeezed. torch reasons about axes as if it could not occur."""
        prober = self._prober
        larger = [symbol for symbol, size in self._given.items() if size > 1]
        is_answered = self._try_sizes(Kind.SIZES, dict.fromkeys(larger, 1))
        if is_answered and not prober.is_cheap and not prober.small_sizes:
            return
        for group in self._groups(larger):
            changes = dict.fromkeys(group, 1)
            is_tried = {**self._given, **prober.shorter_sizes, **changes} in self._tried
            if not is_tried and not self._try_beside_shorter_axes(changes):
                self._try_sizes(Kind.SIZES, changes)

    def probe_far(self) -> None:
        """Probe well above and below the given sizes."""
        near = self._near
        if not near:
            return
        accepted = []
        for group in [list(near), *self._groups(list(near))]:
            changes = self._first_accepted_far(group)
            if changes:
                accepted.append(self._with_equations_met(changes))
        if self._prober.is_cheap and not self._prober.small_sizes:
            halves = {symbol: max(2, self._given[symbol] // 2 - 1) for symbol in near}
            self._try_sizes(Kind.SIZES, halves)
        if self._prober.shorter_sizes:
            accepted.append(self._given)
        self.longest = max(accepted, key=self._mask_length, default=None)

    def probe_around_relations(self) -> None:
        """Probe on both sides of each size at which the source or the file changes course."""
        scope = self._prober.scope
        probe_count = 0
        for relation in dict.fromkeys([*scope.turning_points, *scope.conditions]):
            for sizes in both_sides(relation, self._given):
                if probe_count >= MOST_CONDITION_PROBES or not self._prober.can_afford(sizes):
                    self._note_unprobed(f"the other side of {relation}")
                elif self._try_sizes(Kind.CONDITIONS, sizes) or self._try_sizes(Kind.CONDITIONS, self._tied(sizes)):
                    probe_count += 1

    def probe_trained_sizes(self) -> None:
        """Probe at the sizes that the model was made for. One row of those is never too dear."""
        changes: dict[sympy.Symbol, int] = {}
        for name, sizes in self._prober.scope.trained_sizes.items():
            for axis, label in self._prober.free_axes.get(name, {}).items():
                if axis in sizes and label in self._given and sizes[axis] != self._given[label]:
                    changes[label] = sizes[axis]
        if changes:
            self._try_sizes(Kind.CONDITIONS, dict.fromkeys(self._batch_axes(), 1) | changes)

    def probe_zero(self) -> None:
        """Probe with empty axes. torch records a program as if there were none, and so are many forms written."""
        prober = self._prober
        filled = [symbol for symbol, size in self._given.items() if size > 0]
        if not filled or not prober.scope.tries_empty_axes:
            return
        alone = [[symbol] for symbol in filled[:MOST_AXES_EMPTIED]]
        groups = [*alone, *self._groups(filled), filled]
        calls = []
        for group in dict.fromkeys(map(frozenset, groups)):
            emptied = dict.fromkeys(group, 0)
            with_others = self._with_equations_met(emptied)
            is_further = with_others != emptied and not any(with_others[symbol] for symbol in group)
            for changes in [emptied, with_others] if is_further else [emptied]:
                sizes = {**self._given, **changes}
                label = f"at {prober.describe(sizes)}"
                calls.append(prober.call(Kind.EMPTY, label, prober.sample_at(sizes), NotEmpty(group)))
        fatal = prober.fatal(calls)
        for call in calls:
            if call not in fatal:
                prober.record(call)

    def _distinct_larger_sizes(self) -> Sizes:
        """The next size for each axis that no other has taken, so that swapped axes show."""
        sizes: dict[sympy.Symbol, int] = {}
        for symbol, size in self._given.items():
            larger = size + 1
            while larger in sizes.values():
                larger += 1
            sizes[symbol] = larger
        return sizes

    def _varied_by_user(self) -> set[sympy.Symbol]:
        varied = set()
        for sample in self._prober.plan.inputs.samples:
            for symbol, size in symbol_sizes(sample, self._prober.free_axes).items():
                if size != self._given.get(symbol):
                    varied.add(symbol)
        return varied

    def _near_one_by_one(self) -> Sizes:
        changes: dict[sympy.Symbol, int] = {}
        for symbol, size in self._given.items():
            for other in _other_sizes(size):
                if self._try_near(changes | {symbol: other}):
                    changes[symbol] = other
                    break
        if len(changes) == len(self._given):
            return changes
        # Axes that must agree, or keep a ratio, only move together.
        one_more = {symbol: size + 1 for symbol, size in self._given.items()}
        doubled = {symbol: 2 * size for symbol, size in self._given.items()}
        for together in (one_more, doubled, self._with_equations_met(doubled)):
            if (self._moves_all(together) or not changes) and self._try_near(together):
                return together
        return changes

    def _moves_all(self, changes: Sizes) -> bool:
        return all(size != self._given[symbol] for symbol, size in changes.items())

    def _with_equations_met(self, changes: Sizes) -> Sizes:
        """The changes, and those that the file's conditions then ask of other axes."""
        sizes = with_equations_met(self._prober.scope.conditions, {**self._given, **changes})
        return {symbol: size for symbol, size in sizes.items() if symbol in changes or size != self._given[symbol]}

    def _try_near(self, changes: Sizes) -> bool:
        """Whether every method answers at these sizes."""
        sizes = {**self._given, **changes}
        if self._prober.breaks_condition(sizes):
            return False
        sample = self._prober.sample_at(sizes)
        if not self._prober.scope.accepts_size(sample):
            return False
        self._tried.append(sizes)
        calls = round_of(sample, self._prober.plan.signatures, "the second size", Kind.NEAR)
        return all(self._prober.recorder.attempt(call) for call in calls)

    def _try_as_start(self, changes: Sizes, *, varies_values: bool = False) -> bool:
        prober = self._prober
        sizes = {**self._given, **changes}
        if prober.breaks_condition(sizes):
            return False
        if any(truth_at(test, sizes) != truth_at(test, self._given) for test in prober.scope.turning_points):
            return False
        start = self._new_sample(sizes)
        if start is None:
            return False
        samples = {f"at {prober.describe(sizes)}": start}
        if varies_values:
            others = prober.ranges.clamped(variations.other_values(start, prober.masks))
            samples = {f"on other values, at {prober.describe(sizes)}": others} | samples
        for label, sample in samples.items():
            call = prober.record(prober.call(Kind.SIZES, label, sample))
            if call is not None and self._is_as_lively_as_others(call):
                prober.start_from(start, changes)
                return True
        return False

    def _is_as_lively_as_others(self, call: Call) -> bool:
        prober = self._prober
        others = [other for other in prober.recorder.answers if other.method == call.method and other is not call]
        return prober.count_vacuous_outputs(call) <= min(map(prober.count_vacuous_outputs, others))

    def _batch_axes(self) -> list[sympy.Symbol]:
        """The symbols that are the first size of an input, and no other size of any."""
        first: set[sympy.Symbol] = set()
        later: set[sympy.Symbol] = set()
        for axes in self._prober.free_axes.values():
            for axis, size in axes.items():
                (later if axis else first).update(size.free_symbols)
        return [symbol for symbol, size in self._given.items() if size > 1 and symbol in first - later]

    def _try_beside_shorter_axes(self, changes: Sizes) -> bool:
        """Whether there is a probe with these changes in which a large model's other long axes are short."""
        shorter = self._prober.shorter_sizes
        if not shorter.keys() - changes.keys():
            return False
        both = {**shorter, **changes}
        if self._prober.breaks_condition({**self._given, **both}):
            return False
        return self._try_sizes(Kind.SIZES, both)

    def _first_accepted_far(self, group: Iterable[sympy.Symbol]) -> Sizes | None:
        prober = self._prober
        steps = {symbol: abs(self._near[symbol] - self._given[symbol]) for symbol in group}
        for far_size in FAR_SIZES:
            changes = {symbol: far_size(self._given[symbol], step) for symbol, step in steps.items()}
            beside_shorter = {**prober.shorter_sizes, **changes}
            if self._given | changes in self._tried or self._given | beside_shorter in self._tried:
                return None
            is_affordable = prober.can_afford(changes)
            if (is_affordable or prober.growth(beside_shorter) <= 1 / 2) and self._try_beside_shorter_axes(changes):
                return beside_shorter
            if is_affordable and self._is_only_more_rows(changes):
                self._note_unprobed(f"a call at {prober.describe(changes)}")
                return None
            if is_affordable and self._try_sizes(Kind.SIZES, changes):
                return changes
        return None

    def _is_only_more_rows(self, changes: Sizes) -> bool:
        """Whether a heavy model would get a batch that is hardly larger than that of the second size."""
        prober = self._prober
        is_batch = changes.keys() <= set(self._batch_axes())
        return prober.has_one_row and is_batch and prober.growth(changes) <= MODEST_GROWTH

    def _note_unprobed(self, note: str) -> None:
        if note not in self._prober.plan.unprobed:
            self._prober.plan.unprobed.append(note)

    def _mask_length(self, changes: Sizes) -> int:
        prober = self._prober
        masks = {name: prober.sample[name] for name in prober.masks}
        resized = at_sizes(masks, prober.free_axes, {**self._given, **changes})
        return sum(mask.shape[-1] for mask in resized.values())

    def _groups(self, symbols: list[sympy.Symbol]) -> list[list[sympy.Symbol]]:
        """Each axis with those that have its place and size in other inputs, and for a cheap model also alone."""
        places: dict[sympy.Expr, int] = {}
        for axes in self._prober.free_axes.values():
            places = {size: axis for axis, size in axes.items()} | places
        alike: dict[tuple[int | None, int], list[sympy.Symbol]] = {}
        for symbol in symbols:
            place_and_size = (places.get(symbol), self._given[symbol])
            alike.setdefault(place_and_size, []).append(symbol)
        groups = list(alike.values())
        if self._prober.is_cheap and len(symbols) <= MOST_AXES_ALONE:
            groups += [[symbol] for symbol in symbols]
        return groups

    def _tied(self, sizes: Sizes) -> Sizes:
        """The same change for all the axes whose given sizes are equal, since the source may need them to agree."""
        moves = {self._given[symbol]: size for symbol, size in sizes.items() if size != self._given[symbol]}
        tied = {symbol: moves.get(size, size) for symbol, size in self._given.items()}
        if self._prober.can_afford(tied):
            return tied
        return sizes

    def _try_sizes(self, kind: Kind, changes: Sizes) -> bool:
        """Record a call at sizes that were not tried before. Returns whether there is a new probe."""
        return self._try_exactly(kind, changes) or self._try_exactly(kind, self._with_equations_met(changes))

    def _try_exactly(self, kind: Kind, changes: Sizes) -> bool:
        prober = self._prober
        sizes = {**self._given, **changes}
        sample = self._new_sample(sizes)
        if sample is None:
            return False
        call = prober.call(kind, f"at {prober.describe(sizes)}", sample)
        return prober.record(call) is not None

    def _new_sample(self, sizes: Sizes) -> Sample | None:
        """None if these sizes were tried before, or a candidate does not take them."""
        if sizes in self._tried:
            return None
        self._tried.append(sizes)
        sample = self._prober.sample_at(sizes)
        if not self._prober.scope.accepts_size(sample):
            return None
        return sample


def _shortened(size: int, divisor: int) -> int:
    return max(SHORTEST_SIZE, size // divisor // SIZE_MULTIPLE * SIZE_MULTIPLE)


def _other_sizes(size: int) -> list[int]:
    candidates = (size + 1, 2 * size, size - 1, size + 2, size + 3, size + 4, size + 8, size + 32, size // 2, 3 * size)
    return [other for other in dict.fromkeys(candidates) if other > 0 and other != size]
