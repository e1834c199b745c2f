"""Move the factors that smooth a layer's input into what computes that input. A node costs time in every token.

Norm(x, gain) * factors                   ->    Norm(x, gain * factors)
(y * MatMulNBits(x, scales)) * factors    ->    y * MatMulNBits(x, scales * factors)
"""

import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import (
    Array,
    fixed_tensor,
    made_by,
    only_reader,
    operand,
    optional_input,
    region,
)

# For each norm, the inputs that its first result is proportional to: the gain, and any shift.
NORMS = {
    ("", "LayerNormalization"): (1, 2),
    ("", "RMSNormalization"): (1,),
    (RUNTIME_DOMAIN, "SkipLayerNormalization"): (2, 3),
    (RUNTIME_DOMAIN, "SkipSimplifiedLayerNormalization"): (2,),
}
SCALES = 2
# The inputs of MatMulNBits as it is written here, without a bias.
MOST_PRODUCT_INPUTS = 4


def absorb_factors(model: ir.Model) -> None:
    rewrite(model, {"Mul": [_into_gain, _into_scales]}.get)


def _into_gain(node: ir.Node) -> Change | None:
    factors = _vector(node.inputs[1])
    maker = _made_for(node, operand(node))
    if factors is None or maker is None:
        return None
    if made_by(operand(node), "Mul"):
        positions = [0 if _vector(maker.inputs[1]) is None else 1]
    else:
        positions = [place for place in NORMS.get((maker.domain, maker.op_type), ()) if optional_input(maker, place)]
    products = {}
    for position in positions:
        gain = _vector(maker.inputs[position])
        if gain is None or gain.shape != factors.shape:
            return None
        products[position] = gain * factors

    def change(edit: Edit) -> ir.Value:
        for position, product in products.items():
            name = f"{operand(maker, position).name}_smoothed"
            maker.replace_input_with(position, edit.weight(name, ir.Tensor(product)))
        return operand(node)

    return change if products else None


def _into_scales(node: ir.Node) -> Change | None:
    """A runtime multiplies the two once, as it loads the file. So the scales stay stored in float16."""
    factors = _vector(node.inputs[1])
    gating = _made_for(node, operand(node))
    if factors is None or gating is None or not made_by(operand(node), "Mul"):
        return None
    makers = [_made_for(gating, operand(gating, position)) for position in (0, 1)]
    product = next((maker for maker in makers if maker and _has_scales_by_channel(maker, len(factors))), None)
    if product is None:
        return None

    def change(edit: Edit) -> ir.Value:
        column = edit.weight(f"{operand(node, 1).name}_by_channel", ir.Tensor(factors[:, None]))
        product.replace_input_with(SCALES, Edit(edit.model, product).add("Mul", operand(product, SCALES), column))
        return operand(node)

    return change


def _has_scales_by_channel(node: ir.Node, channels: int) -> bool:
    if (node.domain, node.op_type) != (RUNTIME_DOMAIN, "MatMulNBits") or len(node.inputs) > MOST_PRODUCT_INPUTS:
        return False
    widening = made_by(node.inputs[SCALES], "Cast")
    scales = fixed_tensor(widening.inputs[0] if widening else node.inputs[SCALES])
    return scales is not None and len(scales.shape) == 2 and scales.shape[0] == channels


def _made_for(reader: ir.Node, value: ir.Value) -> ir.Node | None:
    """The node whose first result this is, if only that `Mul` reads it and no function's border parts the two."""
    maker = value.producer()
    if maker is None or maker.outputs[0] is not value or region(maker) != region(reader):
        return None
    return maker if only_reader(value, "Mul") else None


def _vector(value: ir.Value | None) -> Array | None:
    tensor = fixed_tensor(value)
    if tensor is None or tensor.dtype is not ir.DataType.FLOAT or len(tensor.shape) != 1:
        return None
    return tensor.numpy()
