"""Keep the numbers that code works out from free sizes free."""

import builtins
import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx

from freezecli.formats.exported.graph.nodes import all_calls, insert_call, replace
from freezecli.formats.python.recording import _torch


class _StandIn(type):
    """Of a class that converts otherwise than a built-in one, and has the same instances."""

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.__bases__)


class _Int(int, metaclass=_StandIn):
    def __new__(cls, value: Any = 0, *base: Any) -> Any:
        value = _number_in(value)
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return torch.sym_int(value)
        return int(value, *base)


class _Float(float, metaclass=_StandIn):
    def __new__(cls, value: Any = 0.0) -> Any:
        value = _number_in(value)
        if isinstance(value, torch.SymInt | torch.SymFloat):
            return torch.sym_float(value)
        return float(value)


def _number_in(value: Any) -> Any:
    if isinstance(value, _torch.FakeTensor):
        return value.item()
    return value


def _len(value: Any) -> Any:
    if isinstance(value, _torch.FakeTensor) and value.dim():
        return value.shape[0]
    return len(value)


def _keeping_symbols(function: Callable[[Any], Any], on_symbols: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def compute(number: Any) -> Any:
        if isinstance(number, torch.SymInt | torch.SymFloat):
            return on_symbols(torch.sym_float(number))
        return function(number)

    return compute


@contextlib.contextmanager
def symbolic_builtins(scopes: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Python has `len`, `int` and `float` return plain numbers, so code with these globals gets others."""
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            for name, stand_in in {"len": _len, "int": _Int, "float": _Float}.items():
                if name not in scope:
                    scope[name] = stand_in
                    stack.callback(scope.pop, name)
            if scope.get("math") is math:
                stack.enter_context(mock.patch.object(math, "sqrt", _keeping_symbols(math.sqrt, torch.sym_sqrt)))
        yield


def spell_out_rounding(module: fx.GraphModule) -> None:
    """A .pt2 cannot hold `round`, `math.floor` or `math.ceil`, but it can hold a floor division."""
    for node in all_calls(module):
        rounded = ROUNDINGS.get(node.target)
        if rounded is None or any(digits is not None for digits in node.args[1:]):
            continue
        with node.graph.inserting_before(node):
            result = rounded(node, node.all_input_nodes[0])
        result.meta["val"] = node.meta["val"]
        replace(node, result)


def _call(like: fx.Node, target: Callable[..., Any], *operands: Any) -> fx.Node:
    values: Any = fx.node.map_arg(operands, lambda node: node.meta["val"])
    return insert_call(like, target, operands, target(*values))


def _floor(like: fx.Node, number: fx.Node) -> fx.Node:
    return _call(like, math.trunc, _call(like, operator.floordiv, number, 1.0))


def _ceiling(like: fx.Node, number: fx.Node) -> fx.Node:
    return _call(like, operator.mul, _floor(like, _call(like, operator.mul, number, -1.0)), -1)


def _nearest(like: fx.Node, number: fx.Node) -> fx.Node:
    """floor(x / 2 + 1/4) + ceil(x / 2 - 1/4), which takes a half to the even neighbour as Python does."""
    half = _call(like, operator.mul, number, 0.5)
    down = _floor(like, _call(like, operator.add, half, 0.25))
    up = _ceiling(like, _call(like, operator.sub, half, 0.25))
    return _call(like, operator.add, down, up)


ROUNDINGS: dict[Any, Callable[[fx.Node, fx.Node], fx.Node]] = {
    math.floor: _floor,
    math.ceil: _ceiling,
    builtins.round: _nearest,
}
