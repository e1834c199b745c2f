"""Add to a flat ONNX graph the safeguards that verification has asked for, or take all checks out of it."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.passes import common

from freezecli.core.model import FreeAxes
from freezecli.core.safeguards import ExactSigmoid, NoNanInInput, NotEmpty, Safeguard, Special
from freezecli.core.steps import Condition
from freezecli.formats.exported.conditions.emptiness import not_empty
from freezecli.formats.onnx.passes.editing import Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import operand
from freezecli.formats.onnx.translating.guards import Checks, waiting_nodes


def add_safeguards(model: ir.Model, safeguards: Collection[Safeguard], free_axes: FreeAxes) -> list[Condition]:
    graph = model.graph
    inputs = {str(value.name): value for value in graph.inputs if not value.is_initializer()}
    if ExactSigmoid() in safeguards:
        rewrite(model, {"Sigmoid": [_spelt_out]}.get)
    conditions = []
    for safeguard in safeguards:
        if isinstance(safeguard, NotEmpty):
            test = not_empty(safeguard, free_axes)
            checks = Checks({label: (inputs[place.input], place.axis) for label, place in test.places.items()})
            checks.require(test.formula, test.condition.text)
            conditions.append(test.condition)
        elif isinstance(safeguard, NoNanInInput):
            checks = Checks({})
            checks.require_none_of(inputs[safeguard.name], frozenset({Special.NAN}), safeguard.text)
            conditions.append(Condition(safeguard.text))
        else:
            continue
        checks.put_before(graph, list(inputs.values()))
    return conditions


def _spelt_out(sigmoid: ir.Node) -> Change | None:
    """1 / (1 + exp(-x)), whose error is in proportion to its result."""
    x = operand(sigmoid)
    if x.dtype is None:
        return None

    def change(edit: Edit) -> ir.Value:
        odds = edit.add("Exp", edit.add("Neg", x))
        return edit.add("Reciprocal", edit.add("Add", odds, edit.number_like(x, 1)))

    return change


def remove_checks(model: ir.Model) -> None:
    """Once nothing waits for them, the checks are unused nodes."""
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        for node in waiting_nodes(graph):
            Edit(model, node).replace(node.outputs[0], operand(node))
    common.RemoveUnusedNodesPass()(model)
