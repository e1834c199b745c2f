"""onnxruntime's recurrent kernels end the process on an empty batch. They get a row of zeros, to be cut off again."""

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.copying import constant_node

RECURRENT_OPERATORS = frozenset({"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"})
RECURRENT_NODES = frozenset({"LSTM", "GRU", "RNN"})
# The sequence, and the two first states. Each has three axes, and the batch in the middle.
BATCHED_INPUTS = (0, 5, 6)
# Of the outputs for all steps, and of the two last states.
BATCH_AXES = (2, 1, 1)


def fill_empty_batches(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type in RECURRENT_NODES:
            _fill(graph, node)


def _fill(graph: ir.Graph, recurrent: ir.Node) -> None:
    before: list[ir.Node] = []
    batch = _add(before, "Gather", _add(before, "Shape", recurrent.inputs[0]), _integers(before, 1))
    is_empty = _add(before, "Equal", batch, _integers(before, 0))
    missing = _add(before, "Cast", is_empty, to=int(ir.DataType.INT64))
    widths = _add(before, "Mul", missing, _integers(before, 0, 0, 0, 0, 1, 0))
    for position, value in enumerate(recurrent.inputs):
        if position in BATCHED_INPUTS and value is not None:
            recurrent.replace_input_with(position, _add(before, "Pad", value, widths))
    graph.insert_before(recurrent, before)

    after: list[ir.Node] = []
    for result, axis in zip(recurrent.outputs, BATCH_AXES, strict=False):
        if not (result.uses() or result.is_graph_output()):
            continue
        cut = _add(after, "Slice", None, _integers(after, 0), batch, _integers(after, axis))
        cut.type = result.type
        result.replace_all_uses_with(cut, replace_graph_outputs=True)
        result.shape = None
        after[-1].replace_input_with(0, result)
    graph.insert_after(recurrent, after)


def _add(nodes: list[ir.Node], op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
    nodes.append(ir.node(op_type, inputs, attributes))
    return nodes[-1].outputs[0]


def _integers(nodes: list[ir.Node], *numbers: int) -> ir.Value:
    nodes.append(constant_node(ir.Tensor(numpy.array(numbers, numpy.int64))))
    return nodes[-1].outputs[0]
