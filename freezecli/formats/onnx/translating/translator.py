"""Translate the nodes of an FX graph to ONNX."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import (
    ARGUMENT_OF,
    RESULT_OF,
    bodies_of,
    fetch,
    is_getitem,
)
from freezecli.formats.onnx.copying import Copier
from freezecli.formats.onnx.translating.calls import used_results
from freezecli.formats.onnx.translating.control_flow import ControlFlow
from freezecli.formats.onnx.translating.emitter import Emitter
from freezecli.formats.onnx.translating.finite import RESULT_CHECK
from freezecli.formats.onnx.translating.guards import Checks
from freezecli.formats.onnx.translating.lowering import Lowering, NoTranslation
from freezecli.formats.onnx.translating.refusals import Refusals
from freezecli.formats.onnx.translating.zero_signs import mark_zero_signs, stake_of, with_zero_signs

Values = dict[fx.Node, Any]


class Translator(Emitter):
    def __init__(self, lowering: Lowering, name_size: Callable[[Any], int | str | None]) -> None:
        super().__init__(name_size)
        # Those that the nodes check.
        self.conditions: list[str] = []
        self._lowering = lowering
        self._refusals = Refusals()
        self._keeps_zero_signs = False

    def program(self, module: fx.GraphModule, values: Values, skip: Sequence[fx.Node]) -> list[Any]:
        """As `graph`, and then raise if any operator had no translation."""
        mark_zero_signs(module)
        results = self.graph(module, values, skip)
        self._refusals.raise_if_any()
        return results

    def graph(self, module: fx.GraphModule, values: Values, skip: Sequence[fx.Node] = ()) -> list[Any]:
        """Translate a graph whose inputs and weights are in `values`, and return its results."""
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target not in _torch.ASSERTIONS and node not in skip:
                self.enter(node)
                try:
                    values[node] = self.call(node, values)
                except NoTranslation as error:
                    # Going on with blanks finds the other operators that have no translation.
                    self._refusals.add(node, error)
                    values[node] = pytree.tree_map(self._blank, node.meta.get("val"))
            elif node.op == "get_attr" and node not in values:
                values[node] = self._attribute(module, node)
            if RESULT_CHECK in node.meta:
                values[node] = self._checked(node, values[node])
            if isinstance(value := values.get(node), ir.Value):
                marks = node.meta.get("custom", {})
                for key in (ARGUMENT_OF, RESULT_OF):
                    value.meta[key] = [*value.meta.get(key, ()), *marks.get(key, ())]
        self.leave()
        results = fx.node.map_arg(module.graph.output_node().args[0], values.get)
        return list(results) if isinstance(results, list | tuple) else [results]

    def _checked(self, node: fx.Node, value: ir.Value) -> ir.Value:
        """The value, once it is known not to hold what a later kernel would get wrong."""
        check = node.meta[RESULT_CHECK]
        checks = Checks({})
        checks.require_none_of(value, check.specials, check.text)
        checked = checks.after_checks(value, f"{node.name}_checked")
        self.add_named(checks.nodes, is_in_call=node.op == "call_function")
        self.conditions.append(check.text)
        return checked

    def _blank(self, fake: Any) -> ir.Value:
        return self.describe(ir.Value(), fake)

    def _attribute(self, module: fx.GraphModule, node: fx.Node) -> Any:
        value = fetch(module, node.target)
        return self.constant(value) if isinstance(value, torch.Tensor) else value

    def call(self, node: fx.Node, values: Values, *, may_decompose: bool = True) -> Any:
        """Translate one call whose operands are in `values`."""
        if may_decompose:  # it is a call of the program, and not a part of one
            self._keeps_zero_signs = bool(stake_of(node))
        if is_getitem(node):
            result = values[node.all_input_nodes[0]][node.args[1]]
        elif isinstance(known := _torch.expression_of(node.meta.get("val")), bool | int | float):
            result = self.value_of(known)
        elif bodies_of(node):
            run = self._run if may_decompose else self._inline
            return ControlFlow(self, node, run).translate(fx.node.map_arg(node.args, values.get))
        else:
            lowered = self._lowering.lower(node, may_decompose=may_decompose)
            inputs = [values[operand] for operand in node.all_input_nodes]
            if isinstance(lowered, fx.GraphModule):
                return self._inline(lowered, inputs)
            results = self._paste(lowered, inputs)
            if isinstance(node.meta["val"], list | tuple):
                by_position = dict(zip(used_results(node), results, strict=True))
                return [by_position.get(position) for position in range(len(node.meta["val"]))]
            [result] = results
        is_undescribed = isinstance(result, ir.Value) and result.shape is None
        return self.describe(result, node.meta["val"]) if is_undescribed else result

    def _inline(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: Values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(module, node)
            elif node.op == "call_function" and node.target not in _torch.ASSERTIONS:
                values[node] = self.call(node, values, may_decompose=False)
        result = fx.node.map_arg(module.graph.output_node().args[0], values.get)
        return self.value_of(result) if isinstance(result, bool | int | float) else result

    def _paste(self, graph: ir.Graph, inputs: list[Any]) -> list[ir.Value]:
        copier = Copier()
        for expected, value in zip(graph.inputs, map(self.value_of, inputs), strict=True):
            # Python's floats are doubles here, but the library expects them in float32.
            if value.dtype != expected.dtype and expected.dtype is not None:
                value = self.emit("Cast", value, to=int(expected.dtype)).outputs[0]
                value.dtype = expected.dtype
            copier.values[expected] = value
        for node in graph:
            if node.op_type == "Identity" and not node.domain and node.inputs[0] is not None:
                copier.values[node.outputs[0]] = copier.values[node.inputs[0]]
            else:
                copy = self.add(copier.node(node))
                if self._keeps_zero_signs and node.op_type == "Where":
                    copier.values[node.outputs[0]] = with_zero_signs(copy, self.add)
        return [copier.values[value] for value in graph.outputs]

    def _run(self, body: fx.GraphModule, operands: Sequence[Any]) -> list[Any]:
        return self.graph(body, dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)))
