"""Fold batch norm into the layer before it. This matters for ONNX sources: a torch source has had it done.

    BatchNormalization(Conv(x, W, b))    ->    Conv(x, W * scale, (b - mean) * scale + shift)

1. All weights are constants, and nothing else reads the layer's weights or its result.
2. The norm is not in training mode, and lies in the layer's function.
"""

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import Array, fixed_tensor, made_beside, only_reader, operand

DEFAULT_EPSILON = 1e-5


def fold_onnx_batch_norm(model: ir.Model) -> int:
    return rewrite(model, {"BatchNormalization": [_fold]}.get)


def _fold(norm: ir.Node) -> Change | None:
    layer = made_beside(norm, norm.inputs[0], "Conv", "ConvTranspose", "Gemm")
    if layer is None or only_reader(layer.outputs[0], "BatchNormalization") is None:
        return None
    if len(norm.outputs) > 1 or norm.attributes.get_int("training_mode") or norm.attributes.get_int("spatial") == 0:
        return None
    weight, values = operand(layer, 1), [each for each in (*layer.inputs[1:], *norm.inputs[1:]) if each is not None]
    if len(weight.uses()) > 1 or weight.dtype is not ir.DataType.FLOAT or None in map(fixed_tensor, values):
        return None

    def change(edit: Edit) -> ir.Value:
        arrays = [tensor.numpy().astype(numpy.float64) for tensor in map(fixed_tensor, values) if tensor is not None]
        kernel, *bias, gain, shift, mean, variance = arrays
        scale = gain / numpy.sqrt(variance + (norm.attributes.get_float("epsilon", DEFAULT_EPSILON) or 0))
        old_bias = bias[0] * (layer.attributes.get_float("beta", 1.0) or 0) if bias else 0
        new_kernel, new_bias = _scaled(layer, kernel, scale), (old_bias - mean) * scale + shift
        owner = str(weight.name).removesuffix(".weight")
        weights = [
            edit.weight(f"{owner}.{name}", ir.Tensor(array.astype(numpy.float32)))
            for name, array in (("folded_weight", new_kernel), ("folded_bias", new_bias))
        ]
        settings = {name: each for name, each in layer.attributes.items() if name != "beta"}
        return Edit(edit.model, layer).add_node(layer.op_type, [layer.inputs[0], *weights], settings).outputs[0]

    return change


def _scaled(layer: ir.Node, kernel: Array, scale: Array) -> Array:
    if layer.op_type == "Gemm" and not layer.attributes.get_int("transB"):
        return kernel * scale
    if layer.op_type != "ConvTranspose":
        return kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
    groups = layer.attributes.get_int("group") or 1
    by_group = kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)
    return (by_group * scale.reshape(groups, 1, -1, 1)).reshape(kernel.shape)
