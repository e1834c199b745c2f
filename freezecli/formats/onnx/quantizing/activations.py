"""Keep the activations between static convolutions in 8 bits.

    Relu(Conv(x))    ->    DQ(Q(Relu(Conv(DQ(Q(x)))))), which a runtime computes in integers from end to end

A sum of two such activations is one too, so that a residual network never returns to floats.
"""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.passes.reading import made_by, only_reader, operand
from freezecli.formats.onnx.quantizing.ranges import Range
from freezecli.formats.onnx.quantizing.writing import Writer

# onnxruntime moves a rounding across these.
KEEP_ROUNDING = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")


def after_activation(node: ir.Node) -> ir.Value:
    """Rounding into a range that starts at zero does the work of a ReLU."""
    activation = only_reader(node.outputs[0], "Relu", "Clip")
    return (activation if activation and activation.graph is node.graph else node).outputs[0]


def rounded_values(graph: ir.Graph, convolutions: Collection[ir.Node]) -> list[ir.Value]:
    values = dict.fromkeys(each for node in convolutions for each in (operand(node), after_activation(node)))
    for node in graph:
        if node.op_type == "Add" and all(each in values for each in node.inputs):
            values[after_activation(node)] = None
    return list(values)


def round_values(model: ir.Model, ranges: Mapping[ir.Value, Range]) -> set[ir.Value]:
    """Each pair of nodes goes into the module that makes the value. Returns what the pairs give."""
    writer = Writer(model)
    return {_round(model, writer, value, limits) for value, limits in ranges.items()}


def _round(model: ir.Model, writer: Writer, value: ir.Value, limits: Range) -> ir.Value:
    producer, name, uses = value.producer(), str(value.name), list(value.uses())
    edit = Edit(model, producer or model.graph[0], is_after=producer is not None)
    result = writer.rounded(edit, value, name, limits)
    [quantizing] = [use.node for use in value.uses() if use not in uses]
    if producer is None:
        for node in (quantizing, *quantizing.successors()):
            node.meta.update(scope=(), calls=())
        for node, position in uses:
            node.replace_input_with(position, result)
    else:
        edit.replace(value, result)
        value.name = f"{name}_unrounded"
        quantizing.replace_input_with(0, value)
    return result


def with_pooling_ranges(values: Collection[ir.Value], ranges: Mapping[str, Range]) -> dict[str, Range]:
    """Max pooling runs on integers only if its result has its input's range."""
    shared = dict(ranges)
    for value in values:
        if (pool := made_by(value, "MaxPool")) and pool.inputs[0] in values and value.name in shared:
            shared[str(value.name)] = shared[str(operand(pool).name)]
    return shared


def shield_float_layers(model: ir.Model, rounded: set[ir.Value]) -> None:
    """onnxruntime quantizes a float layer between rounded values as it loads the file, with one scale for all."""
    for node in list(model.graph):
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm") or made_by(node.inputs[1], "DequantizeLinear"):
            continue
        source = operand(node)
        while step := made_by(source, *KEEP_ROUNDING):
            source = operand(step)
        if source in rounded:
            node.replace_input_with(0, Edit(model, node).add("Sum", node.inputs[0]))
