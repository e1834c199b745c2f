"""Tell a part's free axes from the sizes that its calls have."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sympy

from freezecli.core.model import FreeAxes
from freezecli.verify.inputs.samples import axis_symbol

# The size of one axis in each call.
Sizes = tuple[int, ...]
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class RunShapes:
    """The shapes of a part's inputs in each call of one run of the whole."""

    calls: Sequence[Shapes]
    # The axis of the whole that has another size than in the first run, if that is all that differs.
    varied: sympy.Symbol | None = None


def free_axes_of(runs: Sequence[RunShapes]) -> FreeAxes:
    """An axis is free if its size ever differs. Axes that always agree are one, and so is a multiple or a sum."""
    calls = [call for run in runs for call in run.calls]
    sizes: dict[tuple[str, int], Sizes] = {}
    for name, shape in calls[0].items():
        for axis in range(len(shape)):
            sizes[name, axis] = tuple(call[name][axis] for call in calls)
    varying = [place for place in sizes if len(set(sizes[place])) > 1]
    symbols: dict[Sizes, sympy.Symbol] = {}
    labels: dict[tuple[str, int], sympy.Expr] = {}
    for place in sorted(varying, key=lambda place: sum(sizes[place])):
        label = _in_terms_of(symbols, sizes[place])
        if label is None:
            label = _followed_axis(runs, *place)
            if label is None or label in symbols.values():
                label = axis_symbol(*place)
            symbols[sizes[place]] = label
        labels[place] = label
    free_axes: FreeAxes = {}
    for name, axis in varying:
        free_axes.setdefault(name, {})[axis] = labels[name, axis]
    return free_axes


def _in_terms_of(symbols: Mapping[Sizes, sympy.Symbol], sizes: Sizes) -> sympy.Expr | None:
    for known, symbol in symbols.items():
        factor = max(sizes) // max(known)
        if sizes == tuple(factor * size for size in known):
            return factor * symbol
    for first, second in itertools.combinations(symbols, 2):
        if sizes == tuple(map(sum, zip(first, second, strict=True))):
            return symbols[first] + symbols[second]
    return None


def _followed_axis(runs: Sequence[RunShapes], name: str, axis: int) -> sympy.Symbol | None:
    """The one axis of the whole with which this one changes, and whose name it can therefore have."""
    by_run = [(run.varied, {call[name][axis] for call in run.calls}) for run in runs if run.calls]
    if any(len(seen) > 1 for _, seen in by_run):
        return None
    causes = {varied for varied, seen in by_run if varied is not None and seen != by_run[0][1]}
    if len(causes) != 1:
        return None
    return causes.pop()
