"""Let each function read sizes from its own tensors.

torch.export computes each size once, wherever it is first needed. Left so, the first layer would differ from the rest,
and every function would take sizes as inputs that its module's `forward` does not have.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.exported import _torch
from freezecli.exported.graph import ModuleCall, insert_call, is_getitem, is_scalar


def localize_sizes(graph: fx.Graph, function_of: Callable[[fx.Node], tuple[ModuleCall, ...]]) -> None:
    """`function_of` gives the calls of selected modules that a node lies in."""
    scopes: dict[tuple[ModuleCall, ...], _Scope] = {}
    inputs = scopes[()] = _Scope()
    for node in graph.find_nodes(op="placeholder"):
        inputs.see(node)
    for node in list(graph.nodes):
        if node.op != "call_function" or is_size_arithmetic(node) or node.target in _torch.ASSERTIONS:
            continue
        scope = scopes.setdefault(function_of(node), _Scope())
        for argument in node.all_input_nodes:
            scope.see(argument)
        for argument in filter(is_size_arithmetic, node.all_input_nodes):
            with graph.inserting_before(node):
                local = scope.derive(argument, node) or inputs.derive(argument, None)
            node.replace_input_with(argument, local or argument)
        scope.see(node)


def is_size_arithmetic(node: fx.Node) -> bool:
    """A number computed from sizes and other numbers, not from a tensor's values."""
    if node.op != "call_function" or not is_scalar(node) or is_getitem(node):
        return False
    return node.target is torch.ops.aten.sym_size.int or all(map(is_scalar, node.all_input_nodes))


class _Scope:
    def __init__(self) -> None:
        self._axes: dict[Any, tuple[fx.Node, int]] = {}
        self._derived: dict[Any, fx.Node] = {}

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
        node.meta.update(is_placed=True, **({} if user else {"nn_module_stack": {}}))
        return node
