"""Probe at other sizes of the free axes."""

from collections.abc import Callable, Iterable, Sequence

import sympy

from freezecli.core.safeguards import NotEmpty
from freezecli.verify.inputs.samples import symbol_sizes
from freezecli.verify.plan import Kind, round_of
from freezecli.verify.probes.prober import Prober
from freezecli.verify.probes.relations import Sizes, both_sides

MOST_AXES_ALONE = 4
MOST_AXES_EMPTIED = 12
MOST_CONDITION_PROBES = 24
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
        self._tried = [prober.given_sizes]

    def probe_near(self) -> Sizes:
        """Find another size for each free axis, within the file's conditions, and note it in the plan."""
        changes: Sizes = self._distinct_larger_sizes()
        if changes and not self._try_near(changes):
            changes = self._near_one_by_one()
        plan = self._prober.plan
        plan.second_sizes = {str(symbol): size for symbol, size in changes.items()}
        moved = changes.keys() | self._varied_by_user()
        plan.rigid_axes = [str(symbol) for symbol in self._given if symbol not in moved]
        return changes

    def probe_one(self) -> None:
        """Probe at size 1, which broadcasts and is squeezed. torch reasons about axes as if it could not occur."""
        larger = [symbol for symbol, size in self._given.items() if size > 1]
        is_answered = self._try_sizes(Kind.SIZES, dict.fromkeys(larger, 1))
        if is_answered and not self._prober.is_cheap:
            return
        for group in self._groups(larger):
            self._try_sizes(Kind.SIZES, dict.fromkeys(group, 1))

    def probe_far(self, near: Sizes) -> Sizes | None:
        """Probe well above and below the given sizes. Returns the accepted sizes at which the masks are longest."""
        if not near:
            return None
        accepted = []
        for group in [list(near), *self._groups(list(near))]:
            changes = self._first_accepted_far(group, near)
            if changes:
                accepted.append(changes)
        if self._prober.is_cheap:
            halves = {symbol: max(2, self._given[symbol] // 2 - 1) for symbol in near}
            self._try_sizes(Kind.SIZES, halves)
        return max(accepted, key=self._mask_length, default=None)

    def probe_around_relations(self) -> None:
        """Probe on both sides of each size at which the source or the file changes course."""
        scope = self._prober.scope
        unprobed = self._prober.plan.unprobed
        probe_count = 0
        for relation in dict.fromkeys([*scope.turning_points, *scope.conditions]):
            for sizes in both_sides(relation, self._given):
                if probe_count >= MOST_CONDITION_PROBES or not self._prober.can_afford(sizes):
                    note = f"the other side of {relation}"
                    if note not in unprobed:
                        unprobed.append(note)
                elif self._try_sizes(Kind.CONDITIONS, sizes) or self._try_sizes(Kind.CONDITIONS, self._tied(sizes)):
                    probe_count += 1

    def probe_zero(self) -> None:
        """Probe with empty axes. torch records a program as if there were none, and so are many forms written."""
        prober = self._prober
        filled = [symbol for symbol, size in self._given.items() if size > 0]
        if not filled:
            return
        alone = [[symbol] for symbol in filled[:MOST_AXES_EMPTIED]]
        groups = [*alone, *self._groups(filled), filled]
        calls = []
        for group in dict.fromkeys(map(frozenset, groups)):
            sizes = self._given | dict.fromkeys(group, 0)
            label = f"at {prober.describe(sizes)}"
            calls.append(prober.call(Kind.EMPTY, label, prober.sample_at(sizes), NotEmpty(group)))
        fatal = prober.recorder.fatal(calls)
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
        for together in (one_more, doubled):
            if self._try_near(together):
                return together
        return changes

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

    def _first_accepted_far(self, group: Iterable[sympy.Symbol], near: Sizes) -> Sizes | None:
        steps = {symbol: abs(near[symbol] - self._given[symbol]) for symbol in group}
        for far_size in FAR_SIZES:
            changes = {symbol: far_size(self._given[symbol], step) for symbol, step in steps.items()}
            if self._given | changes in self._tried:
                return None
            if self._prober.can_afford(changes) and self._try_sizes(Kind.SIZES, changes):
                return changes
        return None

    def _mask_length(self, changes: Sizes) -> int:
        if not self._prober.masks:
            return 0
        sample = self._prober.sample_at(changes)
        return sum(sample[name].shape[-1] for name in self._prober.masks)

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
        prober = self._prober
        sizes = {**self._given, **changes}
        if sizes in self._tried:
            return False
        self._tried.append(sizes)
        sample = prober.sample_at(sizes)
        if not prober.scope.accepts_size(sample):
            return False
        call = prober.call(kind, f"at {prober.describe(sizes)}", sample)
        return prober.record(call) is not None


def _other_sizes(size: int) -> list[int]:
    candidates = (size + 1, 2 * size, size - 1, size + 2, size + 3, size + 4, size + 8, size + 32, size // 2, 3 * size)
    return [other for other in dict.fromkeys(candidates) if other > 0 and other != size]
