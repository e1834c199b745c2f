"""Find sizes on both sides of a relation between free axes."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import sympy

Sizes: TypeAlias = Mapping[sympy.Symbol, int]
# Every size within this distance is tried, which finds the multiples that a remainder asks for.
NEIGHBOURHOOD = 64
FARTHEST = 1 << 20


def truth_at(relation: sympy.Basic, sizes: Sizes) -> bool | None:
    """None if the sizes do not decide it. Symbols pair by name, since their assumptions may differ."""
    named = {str(symbol): sympy.Integer(size) for symbol, size in sizes.items()}
    try:
        value = relation.xreplace({each: named[str(each)] for each in relation.free_symbols if str(each) in named})
        return bool(value) if value in (sympy.true, sympy.false) else None
    except (ArithmeticError, TypeError, ValueError, AssertionError):  # such as a division by a size minus one
        return None


def both_sides(relation: sympy.Basic, sizes: Sizes) -> Iterator[Sizes]:
    """For each of its axes, below and above the example: the sizes next to where the relation turns, and turns back."""
    names = {str(symbol) for symbol in relation.free_symbols}
    if truth_at(relation, sizes) is None:
        return
    for symbol in (each for each in sizes if str(each) in names):
        start = sizes[symbol]
        landmarks = _landmarks(relation, sizes, start)
        for way in ([size for size in landmarks if size > start], [size for size in landmarks[::-1] if size < start]):
            for size in _turns(relation, sizes, symbol, way):
                if size != start:
                    yield {**sizes, symbol: size}


def _landmarks(relation: sympy.Basic, sizes: Sizes, start: int) -> list[int]:
    """Enough sizes that the relation is unlikely to turn twice between two of them."""
    numbers = {abs(int(each)) for each in relation.atoms(sympy.Integer)} | set(sizes.values())
    landmarks = {1, FARTHEST} | {number * times + step for number in numbers for times in (1, 2) for step in (-1, 0, 1)}
    if not _is_linear_inequality(relation):
        landmarks.update(range(start - NEIGHBOURHOOD, start + NEIGHBOURHOOD + 1))
    return sorted(size for size in landmarks if 1 <= size <= FARTHEST)


def _is_linear_inequality(relation: sympy.Basic) -> bool:
    is_inequality = isinstance(relation, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)
    return is_inequality and not relation.atoms(sympy.Function, sympy.Pow)


def _turns(relation: sympy.Basic, sizes: Sizes, symbol: sympy.Symbol, way: list[int]) -> Iterator[int]:
    def truth(size: int) -> bool | None:
        return truth_at(relation, {**sizes, symbol: size})

    previous, turns = sizes[symbol], 0
    current = truth(previous)
    for size in way:
        if (found := truth(size)) != current:
            before, after = previous, size
            while abs(after - before) > 1:
                middle = (before + after) // 2
                before, after = (middle, after) if truth(middle) == current else (before, middle)
            yield from (after,) if turns else (before, after)
            current, turns = found, turns + 1
            if turns == 2:
                return
        previous = size
