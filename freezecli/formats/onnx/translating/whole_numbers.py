"""Restate a condition in integers, where that is exact. Some runtimes have no float64, and float32 rounds otherwise.

    floor(width * 0.5) >= 3    ->    width // 2 >= 3
    ceil(length / 3) == 4      ->    -(-length // 3) == 4

Python's floats are exact as long as they only hold sizes over a small power of two. One division on top of that is
close enough for rounding it to a whole number, or comparing it, to be exact too.
"""

import functools
from typing import NamedTuple

from freezecli.formats.exported.conditions.formulas import COMPARISONS, Formula, Operation

LARGEST_DENOMINATOR = 1 << 10


class _Ratio(NamedTuple):
    numerator: Formula
    denominator: int  # positive


def in_whole_numbers(formula: Formula, floats: frozenset[str]) -> Formula:
    """`floats` are the variables that are no integers. What cannot be restated stays as it is."""
    if not isinstance(formula, Operation):
        return formula
    restated = Operation(formula.name, tuple(in_whole_numbers(part, floats) for part in formula.operands))
    quotient = functools.partial(_quotient, floats=floats)
    if restated.name in COMPARISONS:
        left, right = map(quotient, restated.operands)
        if left and right:
            sides = _times(left.numerator, right.denominator), _times(right.numerator, left.denominator)
            return Operation(restated.name, sides)
    if restated.name in ("math.floor", "math.ceil", "int") and (parts := _division(restated.operands[0], floats)):
        return _rounded(restated.name, *parts)
    return restated


def _rounded(name: str, dividend: Formula, divisor: Formula) -> Formula:
    if divisor == 1:
        return dividend
    down = Operation("floordiv", (dividend, divisor))
    up = _times(Operation("floordiv", (_times(dividend, -1), divisor)), -1)
    if name == "int":
        return Operation("if", (Operation("ge", (down, 0)), down, up))
    return down if name == "math.floor" else up


def _division(formula: Formula, floats: frozenset[str]) -> tuple[Formula, Formula] | None:
    """The dividend and the divisor, both integers."""
    if not (isinstance(formula, Operation) and formula.name == "truediv"):
        return _exact(formula, floats)
    left, right = (_exact(part, floats) for part in formula.operands)
    if left is None or right is None:
        return None
    return _times(left.numerator, right.denominator), _times(right.numerator, left.denominator)


def _quotient(formula: Formula, floats: frozenset[str]) -> _Ratio | None:
    parts = _division(formula, floats)
    if parts is None or not isinstance(parts[1], int) or parts[1] <= 0:
        return None
    return _Ratio(parts[0], parts[1])


def _exact(formula: Formula, floats: frozenset[str]) -> _Ratio | None:
    """A formula that Python computes without rounding."""
    if isinstance(formula, float):
        if abs(formula) < 2**31 and (formula * LARGEST_DENOMINATOR).is_integer():
            return _Ratio(*formula.as_integer_ratio())
        return None
    if not _has_floats(formula, floats):
        return _Ratio(formula, 1)
    if not isinstance(formula, Operation):
        return None
    if formula.name == "truediv":
        ratio = _quotient(formula, floats)
        return ratio if ratio and LARGEST_DENOMINATOR % ratio.denominator == 0 else None
    parts = [ratio for part in formula.operands if (ratio := _exact(part, floats))]
    if len(parts) < len(formula.operands):
        return None
    if formula.name == "float":
        return parts[0]
    if formula.name == "mul":
        left, right = parts
        return _Ratio(Operation("mul", (left.numerator, right.numerator)), left.denominator * right.denominator)
    if formula.name in ("add", "sub", "min", "max", "abs"):
        common = max(part.denominator for part in parts)
        numerators = tuple(_times(part.numerator, common // part.denominator) for part in parts)
        return _Ratio(Operation(formula.name, numerators), common)
    return None


def _has_floats(formula: Formula, floats: frozenset[str]) -> bool:
    """Whether its value is a float, and not merely computed from some."""
    if not isinstance(formula, Operation):
        return isinstance(formula, float) or formula in floats
    if formula.name in ("float", "truediv", "math.sqrt", "math.log2"):
        return True
    if formula.name in ("int", "round", "math.floor", "math.ceil", *COMPARISONS):
        return False
    return any(_has_floats(part, floats) for part in formula.operands)


def _times(formula: Formula, factor: int) -> Formula:
    if factor == 1:
        return formula
    if isinstance(formula, int):
        return formula * factor
    return Operation("mul", (formula, factor))
