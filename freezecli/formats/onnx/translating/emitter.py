"""Collect ONNX nodes, noting on each which module call it belongs to."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from torch import fx

from freezecli.formats.exported.graph.nodes import (
    SCALARS,
    ModuleCall,
    operator_name,
    scope_of,
)
from freezecli.formats.onnx.copying import constant_node, with_nested
from freezecli.formats.onnx.tensors import as_onnx_tensor
from freezecli.formats.onnx.translating.numbers import dtype_of_number
from freezecli.formats.onnx.translating.sizes import is_size_arithmetic

# Key in a node's metadata: the torch operator that it was translated from.
OPERATOR = "operator"


class Emitter:
    def __init__(self, name_size: Callable[[Any], int | str | None]) -> None:
        self.nodes: list[ir.Node] = []
        self._name_size = name_size
        # None for a node that belongs wherever its users do.
        self._scope: tuple[ModuleCall, ...] | None = ()
        self._outer_scope: tuple[ModuleCall, ...] = ()
        self._name = "call"
        self._operator: str | None = None

    def emit(self, op_type: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any) -> ir.Node:
        return self.add(ir.node(op_type, inputs, attributes, num_outputs=outputs))

    def value_of(self, operand: Any) -> ir.Value:
        """A Python number becomes a constant."""
        if isinstance(operand, ir.Value):
            return operand
        return self.constant(torch.tensor(operand, dtype=dtype_of_number(operand)))

    def constant(self, tensor: torch.Tensor) -> ir.Value:
        return self.add(constant_node(as_onnx_tensor(tensor))).outputs[0]

    def own_copy(self, operand: Any) -> ir.Value:
        """A graph's output must be the result of one of its nodes, and no other output."""
        value = self.value_of(operand)
        copy = self.emit("Identity", value).outputs[0]
        copy.type, copy.shape = value.type, value.shape
        return copy

    def describe(self, value: ir.Value, fake: Any) -> ir.Value:
        """Give a value the type and shape of a fake one."""
        if isinstance(fake, SCALARS):
            value.dtype, value.shape = from_torch_dtype(dtype_of_number(fake)), ir.Shape([])
        elif isinstance(fake, torch.Tensor):
            value.dtype = from_torch_dtype(fake.dtype.to_real())
            value.shape = ir.Shape([*map(self._name_size, fake.shape), *[2] * fake.is_complex()])
        return value

    def enter(self, node: fx.Node) -> None:
        """The nodes that follow stand for this call."""
        self._name = node.name
        self._operator = operator_name(node)
        scope = scope_of(node)
        # The bodies of a `torch.cond` know nothing of the module around them.
        if scope[: len(self._outer_scope)] != self._outer_scope:
            scope = self._outer_scope
        self._scope = scope
        if is_size_arithmetic(node) and not node.meta.get("is_placed"):
            self._scope = None

    def leave(self) -> None:
        """The nodes that follow stand for no call, and belong to the module around the graph."""
        self._scope = self._outer_scope
        self._operator = None

    def add_named(self, nodes: Sequence[ir.Node], *, is_in_call: bool) -> None:
        """Add nodes that keep their own names."""
        scope = self._scope if is_in_call else self._outer_scope
        for node in nodes:
            node.meta["scope"] = scope
        self.nodes += nodes

    def add(self, node: ir.Node) -> ir.Node:
        for inner in with_nested([node]):
            if "scope" not in inner.meta:
                inner.meta["scope"] = self._scope
                inner.meta[OPERATOR] = self._operator
                inner.name = self._name
                for value in inner.outputs:
                    if value.name != "":  # no name marks an optional output that is left out
                        value.name = self._name
        self.nodes.append(node)
        return node

    def within(self, translate: Callable[[], list[Any]]) -> list[Any]:
        """Translate something that belongs to the current call's module, and come back to that call."""
        around = self._outer_scope, self._scope, self._name, self._operator
        self._outer_scope = self._scope or ()
        results = translate()
        self._outer_scope, self._scope, self._name, self._operator = around
        return results

    def body(self, name: str, inputs: list[ir.Value], translate: Callable[[], list[Any]]) -> ir.Graph:
        outer_nodes = self.nodes
        self.nodes = []
        outputs = self.within(lambda: [self.own_copy(result) for result in translate()])
        graph = ir.Graph(inputs, outputs, nodes=self.nodes, name=f"{self._name}_{name}")
        self.nodes = outer_nodes
        return graph
