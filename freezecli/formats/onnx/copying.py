"""Copy ONNX nodes, with the graphs inside them."""

from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

# Given a node and the position of an input that comes from outside the copied nodes, the value to use for it.
Supply = Callable[[ir.Node, int], ir.Value]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type is ir.AttributeType.GRAPH and not attribute.is_ref():
            yield attribute.as_graph()


def with_nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """As `Graph.all_nodes`, for nodes that are not a whole graph."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from graph.all_nodes()


def constant_node(value: ir.TensorProtocol | ir.Attr) -> ir.Node:
    attribute = value if isinstance(value, ir.Attr) else ir.AttrTensor("value", value)
    node = ir.Node("", "Constant", [], [attribute], num_outputs=1)
    if not isinstance(value, ir.Attr):
        node.outputs[0].dtype, node.outputs[0].shape = value.dtype, ir.Shape(value.shape.numpy())
    return node


def _missing(node: ir.Node, position: int) -> ir.Value:
    raise KeyError(f"input {position} of {node.op_type} comes from outside the copied nodes")


class Copier:
    """The copies have types but no shapes, since one copy may serve calls of different sizes."""

    def __init__(
        self, supply: Supply = _missing, setting: Callable[[ir.Node, ir.Attr], ir.Attr] = lambda _, kept: kept
    ) -> None:
        self.values: dict[ir.Value, ir.Value] = {}
        self._supply = supply
        self._setting = setting

    def node(self, node: ir.Node) -> ir.Node:
        inputs = [self._input(node, index) for index in range(len(node.inputs))]
        attributes = [self._attribute(node, attribute) for attribute in node.attributes.values()]
        outputs = [self._value(value) for value in node.outputs]
        return ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)

    def _input(self, node: ir.Node, index: int) -> ir.Value | None:
        if (value := node.inputs[index]) is None:
            return None
        return self.values[value] if value in self.values else self._supply(node, index)

    def _attribute(self, node: ir.Node, attribute: ir.Attr) -> ir.Attr:
        if attribute.type is ir.AttributeType.GRAPH:
            return ir.AttrGraph(attribute.name, self._graph(attribute.as_graph()))
        return self._setting(node, attribute)

    def _graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._value(value) for value in graph.inputs]
        nodes = [self.node(node) for node in graph]
        outputs = [self.values[value] for value in graph.outputs]
        # onnxruntime needs the ranks of a body's inputs.
        for old, new in zip(graph.inputs, inputs, strict=True):
            new.shape = None if old.shape is None else ir.Shape([None] * len(old.shape))
        return ir.Graph(inputs, outputs, nodes=nodes, name=graph.name)

    def _value(self, value: ir.Value) -> ir.Value:
        self.values[value] = ir.Value(name=value.name, type=value.type)
        return self.values[value]
