"""Solve the equations in a formula for one size. A search at random would miss the few sizes at which they hold."""

import bisect
from collections.abc import Iterator

from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Operation, Point

SIZES = range(1, 1 << 20)
LONGEST_PERIOD = 64


def sizes_where_sides_meet(formula: Formula, start: Point, label: str) -> Iterator[int]:
    """For each `==` and `!=`, the first size that makes its sides equal while the other variables stay at `start`."""
    for part in formulas.parts(formula):
        if not isinstance(part, Operation) or part.name not in ("eq", "ne") or label not in formulas.variables(part):
            continue
        equation = Operation("eq", part.operands)
        for size in _candidates(equation, start, label):
            if formulas.holds(equation, {**start, label: size}):
                yield size
                break


def _candidates(equation: Operation, start: Point, label: str) -> Iterator[int]:
    for part in formulas.parts(equation):
        match part:
            case Operation("mod", (_, int(period))):
                yield from range(2, 2 + min(period, LONGEST_PERIOD))
    # Without a remainder, one side overtakes the other at most once in nearly all tests.
    for name in ("ge", "le"):
        comparison = Operation(name, equation.operands)
        if not formulas.holds(comparison, {**start, label: SIZES[0]}):
            yield _first_size_with(comparison, start, label)
    yield SIZES[0]


def _first_size_with(comparison: Operation, start: Point, label: str) -> int:
    place = bisect.bisect_left(SIZES, True, key=lambda size: formulas.holds(comparison, {**start, label: size}))
    return SIZES[0] + place
