"""Keep symbolic sizes short. Each layer's is built from the one before, and torch's work on them grows without bound.

    h // 4 + (4 - h // 4 % 4) % 4    ->    4 * ((h + 12) // 16)

Most are a staircase in one free axis, which is found from their values. Any other long one becomes a new symbol.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy
import sympy
import torch

from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Operation
from freezecli.formats.exported.conditions.variables import Variables

# A staircase must hold at all these sizes. Formulas with larger constants could leave it further out.
NEAR = numpy.arange(1, 1 << 14)
FAR = numpy.arange(1 << 14) + (1 << 24)
LARGEST_CONSTANT = 1 << 12
ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")},
    **{"min": numpy.minimum, "max": numpy.maximum, "math.floor": numpy.floor, "math.ceil": numpy.ceil},
    **{"int": numpy.trunc, "float": lambda values: values},
}


class PlainSizes:
    def __init__(self, mode: _torch.FakeMode, *, makes_symbols: bool = True) -> None:
        self._mode = mode
        self._makes_symbols = makes_symbols
        self._known: dict[sympy.Expr, Any] = {}

    def of_result(self, value: Any, variables: Variables, *, is_view: bool) -> Any:
        """An operator's result on fake values, with plain sizes."""
        if isinstance(value, torch.SymInt):
            return self._plain(value, variables, is_size=False)
        if isinstance(value, list | tuple):
            return type(value)([self.of_result(each, variables, is_view=is_view) for each in value])
        if not isinstance(value, torch.Tensor):
            return value
        shape = list(value.shape)
        sizes = [self._plain(size, variables, is_size=True) for size in shape]
        if all(map(operator.is_, sizes, shape)):
            return value
        return _torch.with_sizes(value, sizes, shares_memory=is_view)

    def _plain(self, number: Any, variables: Variables, *, is_size: bool) -> Any:
        expression = _torch.expression_of(number)
        if isinstance(expression, int) or expression.is_Symbol:
            return number
        if expression not in self._known:
            self._known[expression] = _as_staircase(expression, variables)
        if self._known[expression] is None and is_size and self._makes_symbols and formulas.is_long(expression):
            self._known[expression] = _torch.new_data_dependent_size(self._mode)
            if _torch.is_known(number > 0):
                _torch.assume(self._known[expression] > 0)
        plain = self._known[expression]
        return number if plain is None or _torch.expression_of(plain) == expression else plain


def _as_staircase(expression: sympy.Expr, variables: Variables) -> Any:
    """`rise * ((axis + lead) // tread) + base`, or None if that is not what the expression comes to."""
    is_candidate = len(expression.free_symbols) == 1 and expression.has(sympy.Function, sympy.core.operations.LatticeOp)
    formula = variables.formula(expression) if is_candidate else None
    if formula is None or not formulas.operations(formula) <= ON_ARRAYS.keys():
        return None
    [label] = formulas.variables(formula)
    constants = [abs(part) for part in formulas.parts(formula) if isinstance(part, int | float)]
    if not variables.by_name[label].is_positive or max(constants, default=0) > LARGEST_CONSTANT:
        return None
    with numpy.errstate(all="ignore"):
        near, far = _values(formula, NEAR), _values(formula, FAR)
    if not (numpy.isfinite(near).all() and numpy.isfinite(far).all()):
        return None
    steps = numpy.flatnonzero(numpy.diff(far)) + 1
    rise, tread, lead = 0, 1, 0
    if len(steps) > 1:
        rise, tread = int(far[steps[0]] - far[0]), int(steps[1] - steps[0])
        lead = int(-FAR[steps[0]] % tread)
    base = int(far[0]) - rise * ((int(FAR[0]) + lead) // tread)

    def staircase(axis: Any) -> Any:
        return rise * ((axis + lead) // tread) + base

    if not ((staircase(NEAR) == near).all() and (staircase(FAR) == far).all()):
        return None
    return staircase(variables.by_name[label].size) if rise else base


def _values(formula: Formula, sizes: Any) -> Any:
    if isinstance(formula, Operation):
        return ON_ARRAYS[formula.name](*(_values(each, sizes) for each in formula.operands))
    return sizes if isinstance(formula, str) else formula
