"""Compute a bfloat16 graph in float32, since onnxruntime has few kernels for bfloat16.

Inputs, outputs and stored weights keep their type. A cast to bfloat16 still rounds.
"""

from collections.abc import Collection

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.copying import subgraphs
from freezecli.formats.onnx.passes.editing import Edit

BFLOAT16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def compute_in_float32(model: ir.Model, widened: Collection[str] = ()) -> None:
    """`widened` names the inputs, outputs and weights that become float32 themselves."""
    graph, nodes = model.graph, list(model.graph.all_nodes())
    outputs = [value for value in graph.outputs if value.dtype is BFLOAT16 and value.name not in widened]
    for node in nodes:
        _widen(model, node)
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.dtype is BFLOAT16 and value.name in widened:
            value.type, value.const_value = ir.TensorType(FLOAT), value.const_value and _as_float32(value.const_value)
        elif value.dtype is BFLOAT16:
            _cast_for_readers(model, value)
    for position, value in enumerate(graph.outputs):
        if any(value.name == each.name for each in outputs):
            name, value.name = value.name, f"{value.name}_float32"
            narrow = ir.node("Cast", [value], {"to": BFLOAT16}, outputs=[ir.val(name, BFLOAT16, value.shape)])
            narrow.meta["scope"] = ()
            graph.append(narrow)
            graph.outputs[position] = narrow.outputs[0]


def _widen(model: ir.Model, node: ir.Node) -> None:
    for value in [*node.outputs, *(each for body in subgraphs(node) for each in body.inputs)]:
        if value.dtype is BFLOAT16:
            value.type = (
                ir.TensorType(FLOAT) if isinstance(value.type, ir.TensorType) else ir.SequenceType(ir.TensorType(FLOAT))
            )
            value.const_value = None
    for name, attribute in list(node.attributes.items()):
        if attribute.type is ir.AttributeType.TENSOR and attribute.value.dtype is BFLOAT16:
            node.attributes[name] = ir.AttrTensor(name, _as_float32(attribute.value))
        elif name in ("to", "dtype") and attribute.value == BFLOAT16:
            node.attributes[name] = ir.AttrInt64(name, FLOAT)
            if node.op_type == "Cast":
                node.replace_input_with(0, Edit(model, node).add("Cast", node.inputs[0], to=BFLOAT16, dtype=BFLOAT16))


def _cast_for_readers(model: ir.Model, value: ir.Value) -> None:
    """In each reader's module. A weight's transpose comes first, so that the weight can be stored that way."""
    for node, position in list(value.uses()):
        if node.op_type == "Transpose" and value.is_initializer() and not node.outputs[0].is_graph_output():
            node.outputs[0].type = ir.TensorType(BFLOAT16)
            _cast_for_readers(model, node.outputs[0])
        else:
            wide = Edit(model, node).add("Cast", value, to=FLOAT, dtype=FLOAT)
            wide.shape = value.shape
            node.replace_input_with(position, wide)


def _as_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(numpy.float32), name=tensor.name)
