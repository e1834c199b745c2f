"""The sizes at which a call is checked: small ones, and several for each free axis."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch as exported
from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.translating.calls import alone

Assignment = dict[sympy.Symbol, sympy.Number]
LARGEST_KEPT_SIZE = 8
# Elements in all of a call's tensors: what is cheap, and what is still run if nothing smaller is valid.
CHEAP = 1 << 14
AFFORDABLE = 1 << 22
# Their ratios include those at which resampling rounds to the neighbouring row.
FREE_SIZES = (2, 3, 5, 7, 9, 14, 22, 26, 46, 90)
MOST_ASSIGNMENTS = 5


@dataclass(frozen=True, order=True)
class _Cost:
    """Of a call at some sizes. Those that sort first are the better ones to check it at."""

    # A free size is so small as to be a special case.
    is_special: bool
    elements: int


def shrunk(node: fx.Node, mode: exported.FakeMode) -> fx.Node:
    """The call with each large fixed size made small, among its arguments too, if it is still valid then."""
    large_sizes = set()
    fixed_elements = 0
    for tensor in _tensors(node):
        fixed_elements += math.prod(size for size in tensor.shape if isinstance(size, int))
        for size in map(exported.expression_of, tensor.shape):
            if isinstance(size, int) and size > LARGEST_KEPT_SIZE:
                large_sizes.add(size)
    if fixed_elements <= CHEAP // 16 or not large_sizes:
        return node
    smaller = {size: min(size, 6 + 2 * rank) for rank, size in enumerate(sorted(large_sizes))}

    def resize(argument: object) -> object:
        if type(argument) is int:
            return smaller.get(argument, argument)
        return argument

    try:
        return alone(node, mode, resize)
    except Exception:  # shape rules raise anything at sizes that do not fit; the call is then checked at its own
        return node


def evaluated(number: Any, assignment: Assignment) -> Any:
    """A size or a symbolic number as a plain one."""
    expression = exported.expression_of(number)
    if not isinstance(expression, sympy.Basic):
        return expression
    value = expression.xreplace(assignment)
    if isinstance(number, torch.SymBool):
        return bool(value)
    if isinstance(number, torch.SymFloat):
        return float(value)
    return int(value)


class Assignments:
    """Values for the symbols of a call that the recording's assumptions allow."""

    def __init__(self, mode: exported.FakeMode) -> None:
        self._facts = _torch.SizeFacts(mode)
        self._allowed: dict[frozenset[sympy.Symbol], list[Assignment]] = {}

    def for_call(self, node: fx.Node) -> list[Assignment]:
        """The assignments to check a call at. The first is the cheapest, if possible without a free size below 3."""
        symbols: frozenset[sympy.Symbol] = frozenset()
        for number in _numbers(node):
            symbols |= _symbols(number)
        if symbols not in self._allowed:
            self._allowed[symbols] = list(filter(self._facts.allow, self._candidates(symbols)))
        costed = []
        for assignment in self._allowed[symbols]:
            cost = _cost(node, assignment)
            if cost is not None:
                costed.append((cost, assignment))
        if not costed:
            return []
        _, main = min(costed, key=lambda pair: pair[0])
        others = [assignment for cost, assignment in costed if cost.elements <= 8 * CHEAP and assignment != main]
        return [main, *others[: MOST_ASSIGNMENTS - 1]]

    def _candidates(self, symbols: frozenset[sympy.Symbol]) -> Iterator[Assignment]:
        ordered = sorted(symbols, key=str)
        # None for a number that depends on values, such as the size of a selection.
        examples = [self._facts.example(symbol) for symbol in ordered]
        rows: list[Sequence[int]] = [
            [example or 0 for example in examples],  # a selection may be empty
            [1] * len(ordered),
            [_one_more(example) for example in examples],
        ]
        generator = random.Random(0)
        for _ in range(3):
            rows.append([generator.choice(FREE_SIZES) for _ in ordered])
        rows.append(range(3, 3 + len(ordered)))
        rows.append([max((example or 3) // 4, 2) for example in examples])
        rows.append([example or 3 for example in examples])
        # Cheap where a batch of 2 is special and the other sizes may not be small.
        rows.append([max((example or 3) // 4, 3) + index for index, example in enumerate(examples)])
        for row in dict.fromkeys(map(tuple, rows)):
            yield {symbol: _as_value_of(symbol, value) for symbol, value in zip(ordered, row, strict=True)}


def _cost(node: fx.Node, assignment: Assignment) -> _Cost | None:
    """What a call costs at these sizes, or None if they are invalid or too large."""
    elements = 0
    is_special = False
    for tensor in _tensors(node):
        tensor_elements = 1
        for size in tensor.shape:
            symbols = _symbols(size)
            if not symbols <= assignment.keys():
                continue
            try:
                length = evaluated(size, assignment)
            except (ArithmeticError, TypeError, ValueError, AssertionError):  # it is undefined at these sizes
                return None
            if length < 0:
                return None
            if symbols and length <= 2:
                is_special = True
            tensor_elements *= length
        elements += tensor_elements
    if elements > AFFORDABLE:
        return None
    return _Cost(is_special, elements)


def _one_more(example: int | None) -> int:
    """The number after an example. One without an example may be negative."""
    if example is None:
        return -3
    return example + 1


def _as_value_of(symbol: sympy.Symbol, value: int) -> sympy.Number:
    if symbol.is_integer:
        return sympy.Integer(value)
    return sympy.Float(value * 0.75)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    """The call's operands and results that are tensors."""
    values = pytree.tree_leaves([part.meta["val"] for part in [*node.all_input_nodes, node]])
    return [value for value in values if isinstance(value, torch.Tensor)]


def _numbers(node: fx.Node) -> Iterator[object]:
    """The sizes of the call's operands, and the operands that are numbers."""
    for operand in node.all_input_nodes:
        value = operand.meta["val"]
        if isinstance(value, torch.Tensor):
            yield from value.shape
        else:
            yield value


def _symbols(number: Any) -> set[sympy.Symbol]:
    return set(getattr(exported.expression_of(number), "free_symbols", ()))


def has_recorded_shape(result: Any, fake: object, assignment: Assignment) -> bool:
    """Whether torch took the same course at these sizes as when the call was recorded. The file rejects the others."""
    if isinstance(fake, list | tuple):
        if len(result) != len(fake):
            return False
        pairs = zip(result, fake, strict=True)
        return all(has_recorded_shape(part, fake_part, assignment) for part, fake_part in pairs)
    if not isinstance(fake, torch.Tensor) or result is None:
        return True
    if result.dim() != fake.dim():
        return False
    for size, recorded in zip(result.shape, fake.shape, strict=True):
        if _symbols(recorded) <= assignment.keys() and size != evaluated(recorded, assignment):
            return False
    return True
