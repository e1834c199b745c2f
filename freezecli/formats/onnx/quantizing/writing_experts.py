"""The nodes for a mixture's experts: onnxruntime's `QMoE`, or else each expert's matrix widened when it is needed."""

import functools
from collections.abc import Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.formats.onnx.passes import experts, patterns
from freezecli.formats.onnx.passes.editing import Edit, remove_if_unread
from freezecli.formats.onnx.quantizing.layers import Layer
from freezecli.formats.onnx.quantizing.rounding import BLOCK, LOWEST_INT4
from freezecli.formats.onnx.quantizing.schemes import Form, Scheme
from freezecli.formats.onnx.quantizing.storing import Arrange, Store, is_half, unless_folded, unsigned
from freezecli.formats.onnx.quantizing.writing import BITS, INT8_ARITHMETIC

FLOAT = ir.DataType.FLOAT
NIBBLE = 16
# The operator rounds its inputs to 8 bits.
TRIAL_TOLERANCE = 0.05


def write_experts(model: ir.Model, nodes: Mapping[Layer, ir.Node], schemes: Mapping[Layer, Scheme]) -> None:
    """`nodes` has each layer's node in this model."""
    store = Store()
    pending = {nodes[layer]: layer for layer in schemes}
    for loop in list(model.graph) if patterns.may_use_runtime(model) else []:
        mixture = experts.mixture_ending_in(loop)
        if mixture is None or not {mixture.gate_up.lookup, mixture.down.lookup} <= pending.keys():
            continue
        pair = {pending[lookup]: schemes[pending[lookup]] for lookup in (mixture.gate_up.lookup, mixture.down.lookup)}
        form, *other_forms = {scheme.form for scheme in pair.values()}
        fits = not other_forms and not any(layer.width % BLOCK or layer.is_shared for layer in pair)
        if fits and _runs_rightly(BITS[form]):
            _as_one_operator(Edit(model, loop), store, mixture, pair)
            del pending[mixture.gate_up.lookup], pending[mixture.down.lookup]
    for node, layer in pending.items():
        _widen_on_demand(Edit(model, node), store, layer, schemes[layer])
    if len(pending) < len(schemes):
        experts.remove_unread_loops(model)


def _as_one_operator(edit: Edit, store: Store, mixture: experts.Mixture, pair: Mapping[Layer, Scheme]) -> None:
    (first, first_scheme), (second, second_scheme) = pair.items()
    gate_up = _operands(edit, store, first, first_scheme, _paired)
    down = _operands(edit, store, second, second_scheme, Tensor.detach)
    settings = _settings(BITS[first_scheme.form])
    result = experts.replace_mixture(edit, mixture, "QMoE", [*gate_up, None, *down], settings)
    edit.replace(edit.node.outputs[0], result)


def _operands(edit: Edit, store: Store, layer: Layer, scheme: Scheme, order: Arrange) -> list[ir.Value]:
    """The codes and the scales, as [experts, channels, inputs] with the channels in this order."""
    bits = BITS[scheme.form]
    codes = store.put(edit, layer, f"int{bits}", scheme.codes, lambda given: unsigned(order(given.mT), bits))
    scales = store.block_scales(edit, layer, scheme.grid.scales, lambda given: order(given.mT))
    return [unless_folded(edit, codes), scales]


def _paired(stack: Tensor) -> Tensor:
    return torch.unflatten(stack, 1, (2, -1)).transpose(1, 2).flatten(1, 2)


def _settings(bits: int) -> dict[str, int]:
    return {"expert_weight_bits": bits, "block_size": BLOCK, "accuracy_level": INT8_ARITHMETIC}


@functools.cache
def _runs_rightly(bits: int) -> bool:
    chance = torch.Generator().manual_seed(0)
    weights = []
    exact = []
    for order, outputs in ((_paired, 2), (Tensor.detach, 1)):
        shape = (experts.TRIAL_EXPERTS, outputs * experts.TRIAL_WIDTH, experts.TRIAL_WIDTH)
        codes = torch.randint(-(1 << (bits - 1)), 1 << (bits - 1), shape, generator=chance, dtype=torch.int8)
        scales = torch.randn(codes[..., ::BLOCK].shape, generator=chance) / (1 << bits)
        weights += [unsigned(order(codes), bits).numpy(), order(scales).contiguous().numpy(), None]
        exact.append((codes * scales.repeat_interleave(BLOCK, 2)).numpy())
    settings = _settings(bits)
    return experts.runs_rightly("QMoE", weights[:-1], settings, exact[0], exact[1], TRIAL_TOLERANCE)


def _widen_on_demand(edit: Edit, store: Store, layer: Layer, scheme: Scheme) -> None:
    """The codes are [experts, blocks, inputs of a block, channels]. Only the experts that a call picks are widened."""
    node = edit.node
    is_lookup = node.op_type != "MatMul"

    def picked(stack: ir.Value) -> ir.Value:
        return edit.add(node.op_type, stack, node.inputs[1]) if is_lookup else stack

    if scheme.form is Form.INT4:
        codes = _unpacked(edit, picked(store.put(edit, layer, "int4", scheme.codes, _packed)))
    else:
        codes = _as_float(edit, picked(store.put(edit, layer, "int8", scheme.codes, _in_blocks)))
    precision = torch.float16 if is_half(scheme.grid.scales) else torch.float32
    scales = store.put(edit, layer, "scale", scheme.grid.scales, lambda given: given.to(precision)[:, :, None])
    blocks = edit.add("Mul", codes, _as_float(edit, picked(scales)))
    leading = edit.add("Slice", edit.add("Shape", blocks, dtype=ir.DataType.INT64), [0], [-3])
    padded_width = layer.width + -layer.width % BLOCK
    matrices = edit.add("Reshape", blocks, edit.add("Concat", leading, [padded_width, layer.shape[2]], axis=0))
    if padded_width != layer.width:
        matrices = edit.add("Slice", matrices, [0], [layer.width], [-2])
    if is_lookup:
        edit.replace(node.outputs[0], matrices)
        remove_if_unread([node])
    else:
        node.replace_input_with(layer.position, matrices)


def _as_float(edit: Edit, value: ir.Value) -> ir.Value:
    return edit.add("Cast", value, to=FLOAT, dtype=FLOAT)


def _in_blocks(codes: Tensor) -> Tensor:
    return torch.unflatten(torch.nn.functional.pad(codes, (0, 0, 0, -codes.shape[1] % BLOCK)), 1, (-1, BLOCK))


def _packed(codes: Tensor) -> Tensor:
    """No operator picks from a tensor of int4. So a byte holds one code from each half of a block."""
    high, low = (_in_blocks(codes) - LOWEST_INT4).to(torch.uint8).chunk(2, 2)
    return high * NIBBLE + low


def _unpacked(edit: Edit, packed: ir.Value) -> ir.Value:
    both = _as_float(edit, packed)
    nibble = edit.number_like(both, NIBBLE)
    high = edit.add("Floor", edit.add("Div", both, nibble))
    low = edit.add("Sub", both, edit.add("Mul", high, nibble))
    return edit.add("Add", edit.add("Concat", high, low, axis=-2), edit.number_like(both, LOWEST_INT4))
