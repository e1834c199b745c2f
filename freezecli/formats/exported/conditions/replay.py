"""Run a graph's operators on shapes alone at given sizes, to see whether the shapes that were recorded still hold."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from freezecli.base.errors import is_out_of_memory
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Point
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.nodes import SCALARS, bodies_of, is_getitem, operator_name


@dataclass(frozen=True)
class Outcome:
    kind: Literal["agrees", "differs", "raises"]
    operator: str = ""
    # The tests on sizes that lead to the operator.
    path: tuple[Formula, ...] = ()


# What kernels raise for sizes that they do not take.
SIZE_ERRORS = (RuntimeError, ValueError, IndexError, TypeError, AssertionError, ArithmeticError)
AGREES = Outcome("agrees")


class _DependsOnData(Exception):
    pass


class Replay:
    def __init__(self, module: fx.GraphModule, variables: Variables) -> None:
        self._module = module
        self._variables = variables
        self._mode = _torch.new_fake_mode()
        self._distinct: dict[fx.GraphModule, list[fx.Node]] = {}
        self._outcomes: dict[Hashable, Outcome] = {}

    def at(self, point: Point) -> Outcome:
        """What the first operator does that does not go as recorded."""
        key = tuple(point.items())
        if key not in self._outcomes:
            with _torch.unlogged_failures():
                self._outcomes[key] = self._graph(self._module, point, ())
        return self._outcomes[key]

    def _graph(self, module: fx.GraphModule, point: Point, path: tuple[Formula, ...]) -> Outcome:
        if module not in self._distinct:
            self._distinct[module] = _distinct_calls(module)
        for node in self._distinct[module]:
            outcome = self._bodies(node, point, path) if bodies_of(node) else self._call(node, point, path)
            if outcome is not AGREES:
                return outcome
        return AGREES

    def _bodies(self, node: fx.Node, point: Point, path: tuple[Formula, ...]) -> Outcome:
        test = size_test(node, self._variables)
        if test is not None:
            if_true, if_false = bodies_of(node)
            if formulas.holds(test, point):
                return self._graph(if_true, point, (*path, test))
            return self._graph(if_false, point, (*path, formulas.apply("not", test)))
        # Data decides whether these run, so an error in one does not end the call.
        outcomes = (self._graph(body, point, path) for body in bodies_of(node))
        return next((outcome for outcome in outcomes if outcome.kind == "differs"), AGREES)

    def _call(self, node: fx.Node, point: Point, path: tuple[Formula, ...]) -> Outcome:
        try:
            operands = fx.node.map_arg((node.args, node.kwargs), lambda each: self._at(each.meta["val"], point))
            result = _torch.fake_call(self._mode, node.target, *operands)[0]  # type: ignore[arg-type]
        except _DependsOnData:
            return AGREES
        except SIZE_ERRORS as error:
            if is_out_of_memory(error):
                raise
            return Outcome("raises", operator_name(node), path)
        if self._is_as_recorded(result, node.meta["val"], point):
            return AGREES
        return Outcome("differs", operator_name(node), path)

    def _at(self, value: Any, point: Point) -> Any:
        if isinstance(value, torch.Tensor):
            sizes = [self._at(size, point) for size in value.shape]
            return _torch.new_fake(self._mode, sizes, value.dtype, value.device)
        if isinstance(value, list | tuple):
            return [self._at(each, point) for each in value]
        if not isinstance(value, SCALARS):
            return value
        if (formula := self._variables.formula_of(value)) is None:
            raise _DependsOnData
        return formulas.value_at(formula, point)

    def _is_as_recorded(self, result: Any, recorded: Any, point: Point) -> bool:
        if isinstance(recorded, torch.Tensor):
            return self._is_as_recorded(result.shape, recorded.shape, point)
        if isinstance(recorded, list | tuple):
            pairs = zip(result, recorded, strict=False)
            return len(result) == len(recorded) and all(self._is_as_recorded(*pair, point) for pair in pairs)
        if not (isinstance(recorded, SCALARS) and isinstance(result, int)):
            return True
        formula = self._variables.formula_of(recorded)
        return formula is None or formulas.holds(formulas.apply("eq", formula, result), point)


def size_test(node: fx.Node, variables: Variables) -> Formula | None:
    """The test of a branch that sizes decide."""
    test = node.args[0] if node.target is _torch.COND else None
    if isinstance(test, fx.Node) and isinstance(test.meta["val"], torch.SymBool):
        return variables.formula_of(test.meta["val"])
    return None


def _distinct_calls(module: fx.GraphModule) -> list[fx.Node]:
    """The first of each kind, so that repeated layers cost nothing."""
    first: dict[Hashable, fx.Node] = {}
    for node in module.graph.nodes:
        is_computation = node.op == "call_function" and node.target not in _torch.ASSERTIONS and not is_getitem(node)
        if is_computation and node.meta.get("val") is not None:
            operands = fx.node.map_arg((node.args, node.kwargs), lambda each: _shape_key(each.meta.get("val")))
            first.setdefault(node if bodies_of(node) else (node.target, repr(operands)), node)
    return list(first.values())


def _shape_key(value: Any) -> Any:
    """Hashes, since printing an expression is slow."""
    sizes = value.shape if isinstance(value, torch.Tensor) else [value] if isinstance(value, SCALARS) else [id(value)]
    return [size if isinstance(size, int | float) else [hash(_torch.expression_of(size))] for size in sizes]
