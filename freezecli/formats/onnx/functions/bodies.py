"""Describe what a call computes, so that calls can be compared."""

import collections
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from freezecli.formats.exported.graph.nodes import ARGUMENT_OF, RESULT_OF
from freezecli.formats.onnx.copying import subgraphs, with_nested
from freezecli.formats.onnx.flat import is_literal
from freezecli.formats.onnx.functions.scopes import Call

# Where a value enters a node: at an input's position, or as an attribute of that name.
Place = tuple[ir.Node, int | str]


class Step(NamedTuple):
    """One node, less the values that may differ between calls of one definition."""

    operator: str
    attributes: Hashable
    types: Hashable
    wiring: Hashable


class Argument(NamedTuple):
    position: int
    name: str | None


class Body:
    def __init__(self, call: Call, nodes: Sequence[ir.Node]) -> None:
        self.call = call
        self.nodes = list(nodes)
        # Each use of a value from outside.
        self.reads: dict[Place, ir.Value] = {}
        # Each attribute, and each use of a constant.
        self.settings: dict[Place, ir.Attr] = {}
        self.produced: list[ir.Value] = []
        self._numbers: dict[ir.Value, int] = {}
        self._members = set(with_nested(nodes))
        self.signature = tuple(step for node in _in_order_of_need(nodes) for step in self._steps(node))

    def leaves_by(self, value: ir.Value) -> bool:
        is_returned = value.is_graph_output() and value.graph is self.call.graph
        return is_returned or any(user not in self._members for user in value.consumers())

    def stays_in(self, value: ir.Value) -> bool:
        return any(user in self._members for user in value.consumers())

    def argument(self, value: ir.Value) -> Argument | None:
        """The value's position and name in the module's `forward`, if the file records them."""
        roles = [role for role in value.meta.get(ARGUMENT_OF, ()) if role[0] == self.call.module.key]
        return Argument(roles[0][1], roles[0][2]) if len({role[1] for role in roles}) == 1 else None

    def result_position(self, value: ir.Value) -> int | None:
        return next((role[1] for role in value.meta.get(RESULT_OF, ()) if role[0] == self.call.module.key), None)

    def _steps(self, node: ir.Node) -> list[Step]:
        wiring: list[Hashable] = [self._source((node, index), value) for index, value in enumerate(node.inputs)]
        types: list[Hashable] = [value and str(value.type) for value in [*node.inputs, *node.outputs]]
        nested = []
        for graph in subgraphs(node):
            self._number(graph.inputs)
            types += [(str(value.type), value.shape is not None and len(value.shape)) for value in graph.inputs]
            nested += [step for inner in graph for step in self._steps(inner)]
            wiring.append((len(graph), tuple(self._numbers[value] for value in graph.outputs)))
        attributes = sorted(node.attributes.values(), key=lambda each: each.name)
        self.settings |= {(node, each.name): each for each in attributes if each.type is not ir.AttributeType.GRAPH}
        self._number(node.outputs)
        operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        declared = tuple((each.name, each.type) for each in attributes)
        return [Step(operator, declared, tuple(types), tuple(wiring)), *nested]

    def _number(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            self._numbers[value] = len(self.produced)
            self.produced.append(value)

    def _source(self, place: Place, value: ir.Value | None) -> Hashable:
        if value is None or value in self._numbers:
            return value and self._numbers[value]
        if is_literal(value) and (tensor := ir.convenience.get_const_tensor(value)) is not None:
            self.settings[place] = ir.AttrTensor("value", tensor)
            return "constant"
        self.reads[place] = value
        return "input"


def _in_order_of_need(nodes: Sequence[ir.Node]) -> list[ir.Node]:
    """Sort depth first from the results, so that the order of independent nodes does not matter."""
    members = set(nodes)
    producers = {node: [each for each in producers_of(node) if each in members] for node in nodes}
    feeding = {each for found in producers.values() for each in found}
    ordered: dict[ir.Node, None] = {}
    pending = [(node, False) for node in reversed(nodes) if node not in feeding]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            pending += [(node, True), *((each, False) for each in reversed(producers[node]))]
    return list(ordered)


def producers_of(node: ir.Node) -> list[ir.Node]:
    values = (value for each in with_nested([node]) for value in each.inputs if value is not None)
    return [producer for value in values if (producer := value.producer())]


def difference(first: Body, other: Body) -> str:
    """In one line, why `other` cannot share the definition of `first`."""
    ours, theirs = (collections.Counter(step.operator for step in body.signature) for body in (first, other))
    if ours != theirs:
        changes = {"adds": theirs - ours, "lacks": ours - theirs}
        return "; ".join(f"{label} {_commonest(counts)}" for label, counts in changes.items() if counts)
    for one, two in zip(first.signature, other.signature, strict=True):
        if one.operator != two.operator:
            return f"is wired differently: {two.operator} in the place of {one.operator}"
        if one.wiring != two.wiring:
            return f"its {two.operator} is wired differently"
        if one.types != two.types:
            return f"its {two.operator} has other types"
        if one.attributes != two.attributes:
            return f"its {two.operator} has other attributes"
    return "its inputs are wired differently"


def _commonest(operators: collections.Counter[str]) -> str:
    """As in `Add x2, Relu`."""
    counts = [(name.rpartition(".")[2], count) for name, count in operators.most_common(3)]
    return ", ".join(f"{name} x{count}" if count > 1 else name for name, count in counts)
