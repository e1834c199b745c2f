"""ONNX defines many operators in terms of simpler ones: Gelu, HardSwish, Softmax, Attention and others."""

import onnx
import onnx.inliner
import onnx_ir as ir

from freezecli.formats.onnx.copying import subgraphs
from freezecli.formats.onnx.passes.editing import Change, Edit
from freezecli.formats.onnx.translating.model import IR_VERSION

# Their definitions overflow or cancel where their kernels do not.
UNSTABLE = {"GroupNormalization", "LayerNormalization", "MeanVarianceNormalization", "ReduceLogSumExp", "Softplus"}


def by_definition(node: ir.Node, opset: int) -> Change | None:
    body = _definition_of(node, opset)
    if body is None:
        return None

    def change(edit: Edit) -> ir.Value:
        values = dict(zip(body.inputs, filter(None, node.inputs), strict=True))
        for inner in body:
            if inner.op_type == "Constant":
                tensor = ir.convenience.get_const_tensor(inner.outputs[0])
                assert tensor is not None
                values[inner.outputs[0]] = edit.constant(tensor.numpy())
                continue
            operands = [value and values[value] for value in inner.inputs]
            added = edit.add_node(inner.op_type, operands, inner.attributes, count=len(inner.outputs))
            for defined, value in zip(inner.outputs, added.outputs, strict=True):
                value.type = defined.type
                values[defined] = value
        return values[body.outputs[0]]

    return change


def _definition_of(node: ir.Node, opset: int) -> ir.Graph | None:
    """For this node's types and attributes."""
    if node.op_type in UNSTABLE or len(node.outputs) > 1 or not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    is_defined = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    if not is_defined or any(value.type is None for value in node.inputs if value):
        return None
    operands = []
    for position, value in enumerate(node.inputs):
        operands.append(value and ir.Value(name=f"operand_{position}", type=value.type, shape=value.shape))
    attributes = {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.name}
    settings = {name: ir.serde.deserialize_attribute(default) for name, default in attributes.items()}
    result = ir.Value(name="result", type=node.outputs[0].type)
    alone = ir.Node("", node.op_type, operands, {**settings, **node.attributes}.values(), outputs=[result])
    graph = ir.Graph(list(filter(None, operands)), [result], nodes=[alone], opset_imports={"": opset}, name="alone")
    proto = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION))
    try:
        inlined = onnx.inliner.inline_selected_functions(proto, [("", node.op_type)], inline_schema_functions=True)
        body = ir.serde.deserialize_graph(onnx.shape_inference.infer_shapes(inlined, strict_mode=True).graph)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return None  # it has no definition for these types, or in this opset
    if any(inner.op_type == node.op_type or any(subgraphs(inner)) for inner in body):
        return None
    return body
