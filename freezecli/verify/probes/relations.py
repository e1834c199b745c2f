"""Find sizes on both sides of a relation between free axes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias

import sympy

Sizes: TypeAlias = Mapping[sympy.Symbol, int]
# Every size within this distance is tried, which finds the multiples that a remainder asks for.
NEIGHBOURHOOD = 64
FARTHEST = 1 << 20


def truth_at(relation: sympy.Basic, sizes: Sizes) -> bool | None:
    """Whether a relation holds, or None if the sizes do not decide it."""
    # Symbols pair by name, since their assumptions may differ.
    by_name = {str(symbol): sympy.Integer(size) for symbol, size in sizes.items()}
    numbers = {symbol: by_name[str(symbol)] for symbol in relation.free_symbols if str(symbol) in by_name}
    try:
        value = relation.xreplace(numbers)
    except (ArithmeticError, TypeError, ValueError, AssertionError):  # such as a division by a size minus one
        return None
    if value in (sympy.true, sympy.false):
        return bool(value)
    return None


def with_equations_met(relations: Iterable[sympy.Basic], sizes: Sizes) -> Sizes:
    """The sizes, with each that an equation gives in terms of others worked out anew, as in `half == width // 2`."""
    met = dict(sizes)
    symbols = {str(symbol): symbol for symbol in sizes}
    for relation in relations:
        if not isinstance(relation, sympy.Eq) or truth_at(relation, met) is not False:
            continue
        for alone, other in (relation.args, relation.args[::-1]):
            if alone.is_Symbol and other.free_symbols and alone not in other.free_symbols:
                size = other.xreplace({each: sympy.Integer(met[symbols[str(each)]]) for each in other.free_symbols})
                if size.is_Integer and size >= 0:
                    met[symbols[str(alone)]] = int(size)
                    break
    return met


def both_sides(relation: sympy.Basic, sizes: Sizes) -> Iterator[Sizes]:
    """For each of its axes, above and below its size: the sizes next to where the relation turns, and turns back."""
    if truth_at(relation, sizes) is None:
        return
    names = {str(symbol) for symbol in relation.free_symbols}
    for symbol, start in sizes.items():
        if str(symbol) not in names:
            continue
        landmarks = _landmarks(relation, sizes, start)
        upwards = [size for size in landmarks if size > start]
        downwards = [size for size in reversed(landmarks) if size < start]
        for path in (upwards, downwards):
            for size in _turns(relation, sizes, symbol, path):
                if size != start:
                    yield {**sizes, symbol: size}


def _landmarks(relation: sympy.Basic, sizes: Sizes, start: int) -> list[int]:
    """Enough sizes that the relation is unlikely to turn twice between two of them."""
    constants = {abs(int(constant)) for constant in relation.atoms(sympy.Integer)}
    landmarks = {1, FARTHEST}
    for number in constants | set(sizes.values()):
        for multiple in (number, 2 * number):
            landmarks.update((multiple - 1, multiple, multiple + 1))
    if not _is_linear_inequality(relation):
        landmarks.update(range(start - NEIGHBOURHOOD, start + NEIGHBOURHOOD + 1))
    return sorted(size for size in landmarks if 1 <= size <= FARTHEST)


def _is_linear_inequality(relation: sympy.Basic) -> bool:
    is_inequality = isinstance(relation, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt)
    return is_inequality and not relation.atoms(sympy.Function, sympy.Pow)


def _turns(relation: sympy.Basic, sizes: Sizes, symbol: sympy.Symbol, path: list[int]) -> Iterator[int]:
    """Walk one axis along a path. Yields the sizes before and after the first turn, and that after the second."""

    def truth(size: int) -> bool | None:
        return truth_at(relation, {**sizes, symbol: size})

    previous = sizes[symbol]
    previous_truth = truth(previous)
    has_turned = False
    for size in path:
        new_truth = truth(size)
        if new_truth != previous_truth:
            before, after = _bisect(truth, previous, size)
            if has_turned:
                yield after
                return
            yield before
            yield after
            has_turned = True
            previous_truth = new_truth
        previous = size


def _bisect(truth: Callable[[int], bool | None], before: int, after: int) -> tuple[int, int]:
    """Narrow two sizes of different truth down to neighbours."""
    truth_before = truth(before)
    while abs(after - before) > 1:
        middle = (before + after) // 2
        if truth(middle) == truth_before:
            before = middle
        else:
            after = middle
    return before, after
