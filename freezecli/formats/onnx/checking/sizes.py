"""The sizes at which a call is checked: small ones, and several for each free axis."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch as exported
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.translating.calls import alone

Assignment = dict[sympy.Symbol, Any]
LARGEST_KEPT_SIZE = 8
# Elements in all of a call's tensors: what is cheap, and what is still run if nothing smaller is valid.
CHEAP, AFFORDABLE = 1 << 14, 1 << 22
# Their ratios include those at which resampling rounds to the neighbouring row.
FREE_SIZES = (2, 3, 5, 7, 9, 14, 22, 26, 46, 90)
MOST_ASSIGNMENTS = 5


def shrunk(node: fx.Node, mode: exported.FakeMode) -> fx.Node:
    """The call with each large fixed size made small, among its arguments too, if it is still valid then."""
    sizes = [exported.expression_of(size) for tensor in _tensors(node) for size in tensor.shape]
    fixed = [math.prod(size for size in tensor.shape if isinstance(size, int)) for tensor in _tensors(node)]
    large = sorted({size for size in sizes if isinstance(size, int) and size > LARGEST_KEPT_SIZE})
    if sum(fixed) <= CHEAP // 16 or not large:
        return node
    smaller = {size: min(size, 6 + 2 * rank) for rank, size in enumerate(large)}
    with contextlib.suppress(Exception):
        return alone(node, mode, lambda size: smaller.get(size, size) if type(size) is int else size)
    return node


def evaluated(number: Any, assignment: Assignment) -> Any:
    """A size or a symbolic number as a plain one."""
    expression = exported.expression_of(number)
    if not isinstance(expression, sympy.Basic):
        return expression
    value = expression.xreplace(assignment)
    if isinstance(number, torch.SymBool):
        return bool(value)
    return float(value) if isinstance(number, torch.SymFloat) else int(value)


class Assignments:
    """Values for the symbols of a call that the recording's assumptions allow."""

    def __init__(self, mode: exported.FakeMode) -> None:
        self._facts = _torch.SizeFacts(mode)
        self._allowed: dict[frozenset[sympy.Symbol], list[Assignment]] = {}

    def for_call(self, node: fx.Node) -> list[Assignment]:
        """The one for most probes first: the cheapest at which no free size is 0, 1 or 2, if there is such a one."""
        symbols = frozenset(symbol for number in _numbers(node) for symbol in _symbols(number))
        if symbols not in self._allowed:
            self._allowed[symbols] = [each for each in self._candidates(symbols) if self._facts.allow(each)]
        measured = [(cost, each) for each in self._allowed[symbols] if (cost := _cost(node, each))]
        if not measured:
            return []
        main = min(measured, key=lambda pair: pair[0])[1]
        others = [each for (_, elements), each in measured if elements <= 8 * CHEAP and each != main]
        return [main, *others[: MOST_ASSIGNMENTS - 1]]

    def _candidates(self, symbols: frozenset[sympy.Symbol]) -> Iterator[Assignment]:
        ordered, draw = sorted(symbols, key=str), random.Random(0)
        examples = [self._facts.example(symbol) for symbol in ordered]
        rows: list[Sequence[int]] = [
            [0 if example is None else example for example in examples],  # a selection may be empty
            [1] * len(ordered),
            [-3 if example is None else example + 1 for example in examples],
            *([draw.choice(FREE_SIZES) for _ in ordered] for _ in range(3)),
            [3 + index for index in range(len(ordered))],
            [max((example or 3) // 4, 2) for example in examples],
            [example or 3 for example in examples],
        ]
        for row in dict.fromkeys(map(tuple, rows)):
            yield {
                symbol: sympy.Integer(value) if symbol.is_integer else sympy.Float(value * 0.75)
                for symbol, value in zip(ordered, row, strict=True)
            }


def _cost(node: fx.Node, assignment: Assignment) -> tuple[bool, int] | None:
    """Whether a free size is so small as to be a special case, and the number of elements. None if it is invalid."""
    elements, is_special = 0, False
    try:
        for tensor in _tensors(node):
            known = [size for size in tensor.shape if _symbols(size) <= assignment.keys()]
            sizes = [evaluated(size, assignment) for size in known]
            if min(sizes, default=0) < 0:
                return None
            elements += math.prod(sizes)
            is_special |= any(size <= 2 and _symbols(free) for size, free in zip(sizes, known, strict=True))
    except (ArithmeticError, TypeError, ValueError, AssertionError):
        return None
    return (is_special, elements) if elements <= AFFORDABLE else None


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = pytree.tree_leaves([each.meta["val"] for each in [*node.all_input_nodes, node]])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _numbers(node: fx.Node) -> Iterator[Any]:
    for operand in node.all_input_nodes:
        value = operand.meta["val"]
        yield from value.shape if isinstance(value, torch.Tensor) else [value]


def _symbols(number: Any) -> set[sympy.Symbol]:
    return set(getattr(exported.expression_of(number), "free_symbols", ()))


def has_recorded_shape(result: Any, fake: Any, assignment: Assignment) -> bool:
    """False at sizes for which torch took another course than when the call was recorded. The file rejects those."""
    if isinstance(fake, list | tuple):
        pairs = zip(result, fake, strict=False)
        return len(result) == len(fake) and all(has_recorded_shape(*pair, assignment) for pair in pairs)
    if not isinstance(fake, torch.Tensor) or result is None:
        return True
    known = [pair for pair in zip(result.shape, fake.shape, strict=False) if _symbols(pair[1]) <= assignment.keys()]
    return result.dim() == fake.dim() and all(size == evaluated(recorded, assignment) for size, recorded in known)
