"""Solve formulas for one size. A search at random would miss the few sizes at which an equation holds."""

import bisect
from collections.abc import Iterator, Sequence

from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Operation, Point

SIZES = range(1, 1 << 20)
LONGEST_PERIOD = 64
# A size that moves to meet one formula may break another.
MOST_ROUNDS = 3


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


def mended(point: Point, wanted: Sequence[Formula], broken: Formula) -> dict[str, int]:
    """Move further sizes until as many of `wanted` hold as can, while `broken` stays false.

    Where a mask has half the width of its picture, a model runs at another width only if both move.
    """
    sizes = dict(point)
    own = formulas.variables(broken)
    for _ in range(MOST_ROUNDS):
        before = dict(sizes)
        for formula in wanted:
            if formulas.holds(formula, sizes):
                continue
            for label in sorted(formulas.variables(formula), key=lambda label: label in own):
                if (size := _size_that_mends(formula, sizes, label, broken)) is not None:
                    sizes[label] = size
                    break
        if sizes == before:
            break
    return sizes


def _size_that_mends(formula: Formula, start: Point, label: str, broken: Formula) -> int | None:
    for part in formulas.parts(formula):
        if not isinstance(part, Operation) or part.name not in formulas.COMPARISONS:
            continue
        for meeting in _candidates(Operation("eq", part.operands), start, label):
            for size in (meeting, meeting + 1, meeting - 1):
                moved = {**start, label: size}
                if size in SIZES and formulas.holds(formula, moved) and not formulas.holds(broken, moved):
                    return size
    return None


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
