"""Free axes of size 0. torch records a program as if there were none."""

import functools
import re
from dataclasses import dataclass

import sympy
import torch
from torch import fx

from freezecli.base._torch import outside_any_trace
from freezecli.core.model import FreeAxes
from freezecli.core.safeguards import NotEmpty
from freezecli.core.steps import Condition
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Point, apply
from freezecli.formats.exported.conditions.replay import Replay
from freezecli.formats.exported.conditions.variables import Variables

# The operators that are known to raise on an empty axis. For others, only torch's rule for their shape may do so.
NEED_ELEMENTS = re.compile(r"conv|pool|upsample|pad|lstm|gru|rnn|stft|::(view|reshape|select|unflatten|a?max|a?min)$")


class EmptyAxes:
    """Tells which sizes in a program can be 0 in a call that it answers."""

    def __init__(self, module: fx.GraphModule, variables: Variables) -> None:
        self._module = module
        self._variables = variables

    def can_be_zero(self, size: int | torch.SymInt) -> bool:
        """Because a free axis is empty. A convolution, for one, raises before an empty side gets any further."""
        formula = self._variables.formula_of(size)
        if formula is None:
            return False
        is_empty = apply("le", formula, 0)
        for point in self._variables.with_empty_axes(formulas.variables(formula)):
            if formulas.holds(is_empty, point) and self._is_answered(point):
                return True
        return False

    def _is_answered(self, point: Point) -> bool:
        with outside_any_trace():  # forms ask while they are traced
            outcome = self._replay.at(point)
        return outcome.kind != "raises" or not NEED_ELEMENTS.search(outcome.operator)

    @functools.cached_property
    def _replay(self) -> Replay:
        return Replay(self._module, self._variables)


@dataclass(frozen=True)
class Place:
    input: str
    axis: int


@dataclass(frozen=True)
class SizeTest:
    formula: Formula
    # Where each of the formula's variables is read.
    places: dict[str, Place]
    condition: Condition


def not_empty(safeguard: NotEmpty, free_axes: FreeAxes) -> SizeTest:
    symbols = sorted(safeguard.axes, key=str)
    tests = []
    places = {}
    for symbol in symbols:
        place, size_when_empty = _place_of(symbol, free_axes)
        places[str(symbol)] = place
        tests.append(apply("gt", str(symbol), size_when_empty))
    text = " or ".join(f"{symbol} > 0" for symbol in symbols)
    relation = sympy.Or(*(sympy.Gt(symbol, 0, evaluate=False) for symbol in symbols))
    return SizeTest(functools.reduce(functools.partial(apply, "or"), tests), places, Condition(text, relation))


def _place_of(symbol: sympy.Symbol, free_axes: FreeAxes) -> tuple[Place, int]:
    """An axis that tells the symbol, and its size where the symbol is 0. It may be derived, as `2 * half + 1` is."""
    for name, axes in free_axes.items():
        for axis, size in axes.items():
            if size.free_symbols == {symbol}:
                return Place(name, axis), int(size.subs(symbol, 0))
    raise KeyError(symbol)
