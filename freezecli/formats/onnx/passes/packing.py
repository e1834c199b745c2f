"""Compute self-attention together with its three layers, in onnxruntime's `Attention`.

    MultiHeadAttention(x @ Wq + bq, x @ Wk + bk, x @ Wv + bv)    ->    Attention(x, [Wq Wk Wv], [bq bk bv])

1. The weights and biases are constants of one shape that nothing else reads, so none is stored twice.
"""

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.passes.attention import fuse_attention
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import fixed_tensor, made_beside, operand, optional_input, rank_of

BIAS_POSITION = 5


def pack_attention(model: ir.Model) -> int:
    fuse_attention(model)
    return rewrite(model, {f"{RUNTIME_DOMAIN}.MultiHeadAttention": [_pack]}.get)


def _pack(node: ir.Node) -> Change | None:
    layers = [layer for value in node.inputs[:3] if (layer := _layer(node, value))]
    is_plain = (
        len(node.outputs) == 1 and not any(node.inputs[3:BIAS_POSITION]) and len(node.inputs) <= BIAS_POSITION + 1
    )
    if len(layers) < 3 or not is_plain or len({(x, str(weight.shape)) for x, weight, _ in layers}) > 1:
        return None
    inputs, weights, biases = zip(*layers, strict=True)

    def change(edit: Edit) -> ir.Value:
        for reader in [each for value in node.inputs[:3] if value for each in value.consumers() if each is not node]:
            reader.replace_input_with(0, inputs[0])
        packed = [edit.weight(f"{each[0].name}_packed", _side_by_side(each)) for each in (weights, biases)]
        operands = [inputs[0], *packed, None, None, optional_input(node, BIAS_POSITION)]
        return edit.add_node(f"{RUNTIME_DOMAIN}.Attention", operands, node.attributes).outputs[0]

    return change


def _layer(reader: ir.Node, result: ir.Value | None) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """The input, weight and bias of the linear layer that gives this result."""
    addition = made_beside(reader, result, "Add")
    for side in (0, 1):
        if addition and (product := made_beside(reader, addition.inputs[side], "MatMul")):
            x, weight, bias = operand(product), operand(product, 1), operand(addition, 1 - side)
            is_private = all(len(each.uses()) == 1 for each in (weight, bias, *product.outputs))
            others = [each for each in addition.outputs[0].consumers() if each is not reader]
            is_private &= all(map(_reads_batch_or_length, others))
            are_fixed = None not in map(fixed_tensor, (weight, bias)) and (rank_of(x), rank_of(weight)) == (3, 2)
            if is_private and are_fixed and list(bias.shape or ()) == list(weight.shape or ())[1:]:
                return x, weight, bias
    return None


def _reads_batch_or_length(node: ir.Node) -> bool:
    """Which the layer's input has too."""
    start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end")
    return node.op_type == "Shape" and start in (0, 1) and end in (1, 2)


def _side_by_side(constants: tuple[ir.Value, ...]) -> ir.TensorProtocol:
    tensors = [tensor for tensor in map(fixed_tensor, constants) if tensor is not None]
    *leading, last = tensors[0].shape.numpy()
    shape = ir.Shape([*leading, last * len(tensors)])
    return ir.LazyTensor(
        lambda: ir.Tensor(numpy.concatenate([each.numpy() for each in tensors], -1)), tensors[0].dtype, shape
    )
