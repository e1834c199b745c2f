"""Let each function read sizes from its own tensors.

torch.export computes each size once, wherever it is first needed. Left so, the first layer would differ from the rest,
and every function would take sizes as inputs that its module's `forward` does not have.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import ModuleCall, insert_call, is_getitem, is_scalar

Calls = tuple[ModuleCall, ...]


def localize_sizes(graph: fx.Graph, function_of: Callable[[fx.Node], Calls]) -> None:
    """`function_of` gives the calls of selected modules that a node lies in."""
    inputs = _Scope(graph.find_nodes(op="placeholder"))
    work = [node for node in graph.nodes if node.op == "call_function" and not is_size_arithmetic(node)]
    work = [node for node in work if node.target not in _torch.ASSERTIONS]
    scopes = {(): inputs} | {calls: _Scope(tensors) for calls, tensors in _arguments(graph, work, function_of).items()}
    for node in work:
        scope = scopes[function_of(node)]
        for argument in node.all_input_nodes:
            scope.see(argument)
        for argument in filter(is_size_arithmetic, node.all_input_nodes):
            with graph.inserting_before(node):
                local = scope.derive(argument, node) or inputs.derive(argument, None)
            node.replace_input_with(argument, local or argument)
        scope.see(node)


def _arguments(
    graph: fx.Graph, work: list[fx.Node], function_of: Callable[[fx.Node], Calls]
) -> dict[Calls, list[fx.Node]]:
    """For each call, what it reads of the values that exist when it starts."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    starts: dict[Calls, int] = {}
    arguments: dict[Calls, list[fx.Node]] = {}
    for node in work:
        calls = function_of(node)
        for call in (calls[:depth] for depth in range(1, len(calls) + 1)):
            start = starts.setdefault(call, position[node])
            arguments.setdefault(call, []).extend(each for each in node.all_input_nodes if position[each] < start)
    return arguments


def is_size_arithmetic(node: fx.Node) -> bool:
    """A number computed from sizes and other numbers, not from a tensor's values."""
    if node.op != "call_function" or not is_scalar(node) or is_getitem(node):
        return False
    return node.target is torch.ops.aten.sym_size.int or all(map(is_scalar, node.all_input_nodes))


class _Scope:
    def __init__(self, given: list[fx.Node]) -> None:
        self._axes: dict[Any, tuple[fx.Node, int]] = {}
        self._derived: dict[Any, fx.Node] = {}
        for node in given:
            self.see(node)

    def see(self, node: fx.Node) -> None:
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            self._axes.setdefault(_torch.expression_of(size), (node, axis))

    def derive(self, size: fx.Node, user: fx.Node | None) -> fx.Node | None:
        """The size as computed from this scope's tensors, or None if it cannot be."""
        value = size.meta["val"]
        expression = _torch.expression_of(value)
        if expression in self._derived or not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            return self._derived.get(expression)
        if isinstance(value, torch.SymInt) and expression in self._axes:
            target, args = torch.ops.aten.sym_size.int, self._axes[expression]
        elif is_size_arithmetic(size) and size.target is not torch.ops.aten.sym_size.int:
            operands = {each: self.derive(each, user) for each in size.all_input_nodes}
            if None in operands.values():
                return None
            target, args = size.target, fx.node.map_arg(size.args, operands.get)  # type: ignore[assignment]
        else:
            return None
        node = self._derived[expression] = insert_call(user or size, target, args, value)
        node.meta["is_placed"] = True
        if user is None:
            node.meta["nn_module_stack"] = {}
        return node
