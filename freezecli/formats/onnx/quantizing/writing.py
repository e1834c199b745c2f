"""The nodes for one layer in one form."""

import numpy
import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Edit, remove_if_unread
from freezecli.formats.onnx.passes.reading import operand, opset_of, optional_input
from freezecli.formats.onnx.quantizing import rounding
from freezecli.formats.onnx.quantizing.layers import Kind, Layer, as_tensor
from freezecli.formats.onnx.quantizing.ranges import Range
from freezecli.formats.onnx.quantizing.schemes import Form, Scheme

FLOAT, UINT8, INT32 = ir.DataType.FLOAT, ir.DataType.UINT8, ir.DataType.INT32
AXES_AS_INPUT_OPSET = 18
# MatMulNBits may round its input to int8 in blocks, as onnxruntime does with the standard form.
INT8_ARITHMETIC = 4
TINY = numpy.float32(1e-30)


class Writer:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._stored: dict[str, ir.Value] = {}

    def write(self, layer: Layer, node: ir.Node, scheme: Scheme) -> None:
        """`node` is the layer's node in this model. A static convolution's activations are not rounded here."""
        edit = Edit(self._model, node)
        if layer.kind is Kind.EMBEDDING:
            result = self._embedding(edit, layer, scheme)
        elif layer.kind is Kind.LINEAR:
            product = self._product if scheme.loud is None else self._product_in_two_parts
            result = product(edit, layer, scheme, operand(node))
            if bias := optional_input(node, 2):
                result = edit.add("Add", result, bias)
        else:
            is_static = scheme.form is Form.STATIC
            node.replace_input_with(
                layer.position, (self._dequantized if is_static else self._widened)(edit, layer, scheme)
            )
            if is_static and optional_input(node, 2):
                node.replace_input_with(2, self._integer_bias(edit, layer, scheme))
            return
        edit.replace(node.outputs[0], result)
        remove_if_unread([node])

    def rounded(self, edit: Edit, value: ir.Value, name: str, limits: Range) -> ir.Value:
        """The pair of nodes by which a runtime knows that it may keep this value in 8 bits."""
        scale, zero = _stored_range(edit, name, limits)
        codes = edit.add("QuantizeLinear", value, scale, zero, dtype=UINT8)
        return edit.add("DequantizeLinear", codes, scale, zero, dtype=FLOAT)

    def _store(self, edit: Edit, layer: Layer, part: str, tensor: Tensor, dtype: ir.DataType | None = None) -> ir.Value:
        name = f"{layer.weight.name}_{part}"
        if name not in self._stored or self._stored[name].graph is None:
            array = tensor.contiguous().numpy()
            self._stored[name] = edit.weight(name, ir.Tensor(array if dtype is None else array.view(dtype.numpy())))
        return self._stored[name]

    def _codes(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        """A linear layer's have a column for each channel. All others keep the weight's layout."""
        if layer.kind is not Kind.LINEAR:
            return self._store(edit, layer, "int8", layer.as_stored(scheme.codes))
        if layer.is_shared and layer.channel_axis == 0:
            return edit.add("Transpose", self._store(edit, layer, "int8", scheme.codes.t()), perm=[1, 0])
        return self._store(edit, layer, "int8", scheme.codes)

    def _scales(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        return self._store(edit, layer, "scale", scheme.grid.scales[0])

    def _widened(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        """A runtime computes this once, as it loads the file. It would run a DequantizeLinear in every call."""
        scales = self._scales(edit, layer, scheme)
        if layer.kind is not Kind.LINEAR:
            scales = edit.add("Reshape", scales, [-1, *[1] * (layer.tensor().dim() - layer.channel_axis - 1)])
        return edit.add("Mul", edit.add("Cast", self._codes(edit, layer, scheme), to=FLOAT, dtype=FLOAT), scales)

    def _dequantized(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        zeros = self._store(edit, layer, "zero", torch.zeros(scheme.codes.shape[1], dtype=torch.int8))
        operands = (self._codes(edit, layer, scheme), self._scales(edit, layer, scheme), zeros)
        return edit.add("DequantizeLinear", *operands, axis=0, dtype=FLOAT)

    def _integer_bias(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        assert scheme.input_range is not None
        bias = operand(layer.node, 2)
        scales = (scheme.grid.scales[0] * scheme.input_range.scale).clamp_min(torch.finfo(torch.float32).tiny)
        codes = (as_tensor(bias).double() / scales).round().clamp(-(2**31), 2**31 - 1).int()
        parts = {"int32": codes, "scale": scales, "zero": torch.zeros_like(codes)}
        operands = [edit.weight(f"{bias.name}_{part}", ir.Tensor(each.numpy())) for part, each in parts.items()]
        return edit.add("DequantizeLinear", *operands, axis=0, dtype=FLOAT)

    def _embedding(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        indices = edit.node.inputs[1]
        rows = edit.add("Cast", edit.add("Gather", self._codes(edit, layer, scheme), indices), to=FLOAT, dtype=FLOAT)
        scales = edit.add("Gather", self._scales(edit, layer, scheme), indices)
        return edit.add("Mul", rows, edit.add("Unsqueeze", scales, [-1]))

    def _product_in_two_parts(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        assert scheme.loud is not None
        is_quiet = torch.ones(len(scheme.codes)).index_fill(0, scheme.loud, 0)
        quiet = edit.add("Mul", x, self._store(edit, layer, "is_quiet", is_quiet), dtype=FLOAT)
        loud = edit.add("Gather", x, self._store(edit, layer, "loud_channels", scheme.loud), axis=-1, dtype=FLOAT)
        exact = edit.add("MatMul", loud, self._store(edit, layer, "loud", layer.matrix()[scheme.loud]), dtype=FLOAT)
        return edit.add("Add", self._product(edit, layer, scheme, quiet), exact)

    def _product(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        if scheme.form is Form.WEIGHTS:
            return edit.add("MatMul", x, self._widened(edit, layer, scheme), dtype=FLOAT)
        if scheme.form is Form.INT4:
            return self._in_blocks(edit, layer, scheme)
        # In a function every call has the step, so that one definition serves them all.
        if scheme.smoothing is not None or (edit.node.meta.get("calls") and not layer.is_shared):
            factors = torch.ones(len(scheme.codes)) if scheme.smoothing is None else 1 / scheme.smoothing
            x = edit.add("Mul", x, self._store(edit, layer, "smoothing", factors), dtype=FLOAT)
        if scheme.input_range is not None:
            # Not as a product of dequantized values: with a bias after it, onnxruntime would run that in floats.
            scale, zero = _stored_range(edit, f"{layer.weight.name}_input", scheme.input_range)
            codes = edit.add("QuantizeLinear", x, scale, zero, dtype=UINT8)
            return self._in_integers(edit, layer, scheme, codes, scale, zero)
        if scheme.form is Form.INT8:
            return self._in_integers(edit, layer, scheme, *_quantized_now(edit, x))
        sizes = edit.add("Abs", x, dtype=FLOAT)
        if opset_of(self._model) >= AXES_AS_INPUT_OPSET:
            peaks = edit.add("ReduceMax", sizes, [-1])
        else:
            peaks = edit.add("ReduceMax", sizes, axes=[-1])
        peaks = edit.add("Max", peaks, edit.constant(TINY))
        operands = _quantized_now(edit, edit.add("Div", x, peaks, dtype=FLOAT))
        return edit.add("Mul", self._in_integers(edit, layer, scheme, *operands), peaks)

    def _in_integers(
        self, edit: Edit, layer: Layer, scheme: Scheme, codes: ir.Value, scale: ir.Value, zero: ir.Value
    ) -> ir.Value:
        sums = edit.add("MatMulInteger", codes, self._codes(edit, layer, scheme), zero, dtype=INT32)
        widened = edit.add("Cast", sums, to=FLOAT, dtype=FLOAT)
        return edit.add("Mul", widened, edit.add("Mul", scale, self._scales(edit, layer, scheme)))

    def _in_blocks(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        x, scales, (inputs, channels) = edit.node.inputs[0], scheme.grid.scales, scheme.codes.shape
        if not patterns.may_use_runtime(self._model):
            codes = self._store(edit, layer, "int4", scheme.codes & 0xF, ir.DataType.INT4)
            blocks = {"axis": 0, "block_size": rounding.BLOCK}
            weight = edit.add_node("DequantizeLinear", [codes, self._store(edit, layer, "scale", scales)], blocks)
            weight.outputs[0].dtype = FLOAT
            return edit.add("MatMul", x, weight.outputs[0], dtype=FLOAT)
        operands = [
            self._store(edit, layer, "int4", _packed(scheme.codes)),
            self._store(edit, layer, "scale", scales.t()),
        ]
        settings = {"K": inputs, "N": channels, "bits": 4, "block_size": rounding.BLOCK}
        return edit.add_node(
            f"{RUNTIME_DOMAIN}.MatMulNBits", [x, *operands], settings | {"accuracy_level": INT8_ARITHMETIC}
        ).outputs[0]


def _stored_range(edit: Edit, name: str, limits: Range) -> tuple[ir.Value, ir.Value]:
    scale = edit.weight(f"{name}_scale", ir.Tensor(numpy.array(limits.scale, numpy.float32)))
    return scale, edit.weight(f"{name}_zero", ir.Tensor(numpy.array(limits.zero, numpy.uint8)))


def _quantized_now(edit: Edit, x: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    codes, scale, zero = edit.add_node("DynamicQuantizeLinear", [x], {}, count=3).outputs
    codes.dtype, scale.dtype, zero.dtype = UINT8, FLOAT, UINT8
    return codes, scale, zero


def _packed(codes: Tensor) -> Tensor:
    """As [channels, blocks, bytes]: counted up from the lowest code, two in a byte, with the first in its low half."""
    padded = torch.nn.functional.pad(codes.t(), (0, -len(codes) % rounding.BLOCK))
    pairs = (padded - rounding.LOWEST_INT4).to(torch.uint8).reshape(len(padded), -1, rounding.BLOCK // 2, 2)
    return pairs[..., 0] | (pairs[..., 1] << 4)
