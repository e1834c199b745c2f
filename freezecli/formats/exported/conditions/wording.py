"""Word a condition on sizes as a person would.

(width - 1) // 32 + 1 != 1    ->    width >= 33
width - 32 * (width // 32) == 0    ->    width is a multiple of 32
"""

import bisect

from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Operation

# A formula in one axis is worded by the sizes below this at which it holds. Its pattern must show in the first part.
TRIED_SIZES = 2048
LONGEST_PATTERN = TRIED_SIZES // 4
MOST_REACH = TRIED_SIZES // 2
LARGEST_SIZE = 2**62
HARD_TO_READ = {"mod", "floordiv", "min", "max"}
PLAIN = {*HARD_TO_READ, *formulas.PROVABLE, *formulas.COMPARISONS, *formulas.CONNECTIVES, "not"}


def worded(formula: Formula, *, is_on_axes: bool) -> str:
    labels = formulas.variables(formula)
    if is_on_axes and len(labels) == 1 and _has_a_short_pattern(formula):
        [label] = labels
        sizes = [size for size in range(1, TRIED_SIZES) if formulas.holds(formula, {label: size})]
        if text := _as_range(label, sizes) or _as_multiples(label, sizes):
            return text
    match formula:
        case Operation("gt" | "ge", (side, int())) if is_on_axes and _only_rises(side) and _stretch(side) > 1:
            [label] = labels
            sizes_from_one = range(1, LARGEST_SIZE)
            place = bisect.bisect_left(sizes_from_one, True, key=lambda size: formulas.holds(formula, {label: size}))
            return f"{label} >= {place + 1}"
        case Operation("eq", (Operation("mod", (dividend, divisor)), 0)):
            return f"{formulas.as_text(dividend)} is a multiple of {formulas.as_text(divisor)}"
    return formulas.as_text(formula)


def _has_a_short_pattern(formula: Formula) -> bool:
    """Whether it needs wording, and no constant leads beyond the sizes that are tried, even behind its divisions."""
    if not formulas.operations(formula) & HARD_TO_READ or not formulas.operations(formula) <= PLAIN:
        return False
    constants = [abs(part) for part in formulas.parts(formula) if isinstance(part, int | float)]
    return max(constants, default=0) * _stretch(formula) <= MOST_REACH


def _only_rises(formula: Formula) -> bool:
    """Whether it is one axis, shifted and divided, as a chain of strided layers leaves it."""
    match formula:
        case Operation("add" | "sub", (inner, int())):
            return _only_rises(inner)
        case Operation("floordiv", (inner, int(divisor))):
            return divisor > 0 and _only_rises(inner)
    return isinstance(formula, str)


def _stretch(formula: Formula) -> int:
    """By how much the axis has been divided, at most."""
    if not isinstance(formula, Operation):
        return 1
    inner = max(map(_stretch, formula.operands))
    divisor = formula.operands[-1]
    if formula.name == "floordiv" and isinstance(divisor, int):
        return inner * abs(divisor)
    return inner


def _as_range(label: str, sizes: list[int]) -> str:
    if not sizes or sizes != list(range(sizes[0], sizes[-1] + 1)):
        return ""
    least = sizes[0]
    most = sizes[-1]
    if most == TRIED_SIZES - 1:
        return f"{label} >= {least}"
    if least == 1:
        return f"{label} <= {most}"
    return f"{least} <= {label} <= {most}"


def _as_multiples(label: str, sizes: list[int]) -> str:
    allowed = set(sizes)
    for period in range(2, LONGEST_PATTERN + 1):
        if all((size in allowed) == (size + period in allowed) for size in range(1, TRIED_SIZES - period)):
            return _as_remainders(label, period, sorted({size % period for size in sizes}))
    return ""


def _as_remainders(label: str, period: int, remainders: list[int]) -> str:
    count = len(remainders)
    if remainders == [0]:
        return f"{label} is a multiple of {period}"
    if remainders == list(range(1, period)):
        return f"{label} is not a multiple of {period}"
    if count == 1:
        return f"{label} is {remainders[0]} more than a multiple of {period}"
    if count < period and remainders == list(range(count)):
        return f"{label} is a multiple of {period}, or up to {count - 1} more"
    if count < period and remainders == [0, *range(period - count + 1, period)]:
        return f"{label} is a multiple of {period}, or up to {count - 1} less"
    return ""
