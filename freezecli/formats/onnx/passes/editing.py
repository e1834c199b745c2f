"""Apply rules to an ONNX graph without moving a function's border or making its calls differ."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy
import onnx_ir as ir

from freezecli.base.names import unused
from freezecli.formats.exported.graph.nodes import ARGUMENT_OF, RESULT_OF
from freezecli.formats.onnx.copying import constant_node, subgraphs
from freezecli.formats.onnx.passes.reading import Array, Size, operator_of, region
from freezecli.formats.onnx.translating.emitter import OPERATOR

RUNTIME_DOMAIN = "com.microsoft"
# Keys in a model's metadata: the runtime whose own operators the file may hold, whether the model is known to be a
# causal decoder, and the conditions that passes have put on its inputs.
RUNTIME, IS_DECODER, CONDITIONS = "runtime", "is_decoder", "conditions"


@dataclasses.dataclass
class Edit:
    """Adds nodes in front of one node or behind it, and in its module."""

    model: ir.Model
    node: ir.Node
    is_after: bool = False

    def add(
        self,
        operator: str,
        *inputs: ir.Value | Sequence[int] | Array | None,
        dtype: ir.DataType | None = None,
        sizes: Sequence[Size] | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The result has the first input's type unless `dtype` says otherwise."""
        result = self.add_node(operator, inputs, attributes).outputs[0]
        if dtype is not None:
            result.dtype = dtype
        if sizes is not None:
            result.shape = as_shape(sizes)
        return result

    def add_node(self, operator: str, inputs: Sequence[Any], attributes: Mapping[str, Any], count: int = 1) -> ir.Node:
        """`operator` may have a domain in front, as in `com.microsoft.Gelu`."""
        domain, _, name = operator.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [each if isinstance(each, ir.Value | None) else self.constant(each) for each in inputs]
        node = ir.node(name, values, attributes, domain=domain, num_outputs=count)
        if values[0] is not None and values[0].dtype is not None:
            for result in node.outputs:
                result.type = ir.TensorType(values[0].dtype)
        return self._place(node)

    def repeat(self, operands: Sequence[ir.Value | None], **changed: object) -> ir.Value:
        """The node once more, on other operands or with other attributes."""
        node = self.node
        [result] = self.add_node(node.op_type, operands, {**node.attributes, **changed}).outputs
        dtype = node.outputs[0].dtype
        result.type = None if dtype is None else ir.TensorType(dtype)
        return result

    def constant(self, numbers: Sequence[int] | Array | numpy.generic) -> ir.Value:
        array = numpy.asarray(numbers, numpy.int64 if isinstance(numbers, Sequence) else None)
        return self._place(constant_node(ir.Tensor(array))).outputs[0]

    def number_like(self, value: ir.Value, number: float) -> ir.Value:
        assert value.dtype is not None
        return self.constant(numpy.array(number, value.dtype.numpy()))

    def weight(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        graph = self.model.graph
        if name in graph.initializers or any(each.name == name for each in (*graph.inputs, *graph.outputs)):
            name = unused(name, [each.name for each in (*graph.inputs, *graph.outputs, *graph.initializers.values())])
        tensor.name, shape = name, ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        for key in (ARGUMENT_OF, RESULT_OF):
            if roles := old.meta.get(key):
                new.meta[key] = [*new.meta.get(key, ()), *roles]
        if old.is_graph_output():
            if not can_be_output(new, old):
                new = self.add("Identity", new)
            new.name, new.shape = old.name, old.shape
        if new.producer() is not None:
            new.type, new.shape = new.type or old.type, old.shape if new.shape is None else new.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _place(self, node: ir.Node) -> ir.Node:
        graph = self.node.graph
        assert graph is not None
        node.meta.update({key: self.node.meta[key] for key in ("scope", "calls", OPERATOR) if key in self.node.meta})
        node.name = self.node.name
        for result in node.outputs:
            result.name = self.node.name or node.op_type.lower()
        if self.is_after:
            graph.insert_after(self.node, node)
            self.node = node
        else:
            graph.insert_before(self.node, node)
        return node


# Builds what takes the place of a node's result.
Change: TypeAlias = Callable[[Edit], ir.Value]
# Looks at a node without changing anything.
Rule: TypeAlias = Callable[[ir.Node], Change | None]


def as_shape(sizes: Sequence[Size]) -> ir.Shape:
    return ir.Shape([None if isinstance(size, tuple) else size for size in sizes])


def keeping(value: ir.Value) -> Change:
    """The change that drops a node in favour of a value that exists."""
    return lambda _: value


def can_be_output(new: ir.Value, old: ir.Value) -> bool:
    """A graph's output is the result of one of its own nodes, and no other output."""
    producer = new.producer()
    if producer is None or producer.graph is not old.graph:
        return False
    return producer.op_type != "Constant" and not new.is_graph_output()


def rewrite(model: ir.Model, rules_for: Callable[[str], Sequence[Rule] | None]) -> int:
    """Give each node to the first rule for its operator that takes it and all its twins."""
    changed = 0
    for group in twins(model.graph):
        rules = rules_for(operator_of(group[0])) or ()
        nodes = [node for node in group if node.graph is not None]
        for rule in rules:
            if changes := _changes_for_all(rule, nodes):
                for node, change in changes.items():
                    _apply(model, node, change)
                changed += len(changes)
                break
    return changed


def _changes_for_all(rule: Rule, nodes: Sequence[ir.Node]) -> dict[ir.Node, Change]:
    """The rule sees every node, since it may be keeping notes."""
    changes = {node: change for node in nodes if (change := rule(node)) is not None}
    return changes if len(changes) == len(nodes) else {}


def _apply(model: ir.Model, node: ir.Node, change: Change) -> None:
    edit = Edit(model, node)
    new = change(edit)
    edit.replace(node.outputs[0], new)
    remove_if_unread([node])


def twins(graph: ir.Graph) -> list[list[ir.Node]]:
    """The nodes in order, grouped with those at the same place in the other calls of their function."""
    nodes = [node for node in graph.all_nodes() if node.op_type != "Constant"]
    operators: dict[Hashable, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    places = {}
    for node in nodes:
        if node.meta.get("calls"):
            counts = operators[region(node)]
            counts[operator_of(node)] += 1
            places[node] = counts, counts[operator_of(node)]
    variants = {id(counts): frozenset(counts.items()) for counts in operators.values()}
    groups: dict[Hashable, list[ir.Node]] = collections.defaultdict(list)
    for node in nodes:
        if node in places:
            counts, ordinal = places[node]
            groups[node.meta["calls"][-1].cls, variants[id(counts)], operator_of(node), ordinal].append(node)
        else:
            groups[node].append(node)
    return list(groups.values())


def remove_if_unread(nodes: Iterable[ir.Node]) -> None:
    """Remove them, and then whatever only they read, so that later rules count a value's readers rightly."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node.graph is None or any(value.uses() or value.is_graph_output() for value in node.outputs):
            continue
        if any(subgraphs(node)):
            continue  # left to the library's pass, which also detaches the bodies
        inputs = [value for value in node.inputs if value is not None]
        node.graph.remove(node, safe=True)
        for value in inputs:
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not (value.uses() or value.is_graph_input() or value.is_graph_output()):
                assert value.graph is not None
                del value.graph.initializers[str(value.name)]
