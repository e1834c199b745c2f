"""The last touches to a model: each constant once, and a name of its own for every value and node."""

from collections.abc import Hashable, Iterable

import onnx_ir as ir
from onnx_ir.passes import common

from freezecli.formats.onnx.copying import subgraphs


def attribute_key(attribute: ir.Attr) -> Hashable:
    """Equal for attributes that hold the same value, bit for bit."""
    if attribute.is_ref():
        return attribute.ref_attr_name
    if attribute.type is ir.AttributeType.TENSOR:
        tensor: ir.TensorProtocol = attribute.value  # as_tensor() checks the protocol, which is slow
        return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()
    return attribute.type, repr(attribute.value)


def tidy(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        _merge_constants(graph)
        _name_uniquely(graph)


def _merge_constants(graph: ir.Graph) -> None:
    first: dict[Hashable, ir.Value] = {}
    for node in list(graph):
        for body in subgraphs(node):
            _merge_constants(body)
        if node.op_type == "Constant" and not node.domain and not node.outputs[0].is_graph_output():
            [attribute] = node.attributes.values()
            if attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref():
                attribute.value.name = None
            earlier = first.setdefault((attribute.name, attribute_key(attribute)), node.outputs[0])
            if earlier is not node.outputs[0]:
                node.outputs[0].replace_all_uses_with(earlier)
                graph.remove(node, safe=True)


def _name_uniquely(graph: ir.Graph) -> None:
    """The names of inputs, outputs and weights are part of the interface, and stay.

    onnx-ir's NameFixPass does not fit: it names the optional outputs that are left out, lets a value in a body share
    its name with a later one outside, and copies all names for each body.
    """
    interface = dict.fromkeys([*graph.inputs, *graph.outputs, *graph.initializers.values()])
    values, nodes = _Namer(value.name for value in interface), _Namer(())
    for node in graph.all_nodes():
        node.name = nodes.claim(node.name or node.op_type)
        for value in [*node.outputs, *(value for body in subgraphs(node) for value in body.inputs)]:
            if value not in interface and (value.name != "" or value.uses()):
                value.name = values.claim(value.name or node.op_type.lower())


class _Namer:
    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 0) + 1
            name = f"{wanted}.{self._next[wanted]}"
        self._taken.add(name)
        return name
