"""The nodes for one layer in one form."""

from collections.abc import Callable, Hashable
from typing import TypeVar

import numpy
import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.formats.onnx.copying import with_nested
from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Edit, remove_if_unread
from freezecli.formats.onnx.passes.reading import made_by, operand, opset_of, optional_input, region
from freezecli.formats.onnx.passes.target import target_of
from freezecli.formats.onnx.quantizing import ranges
from freezecli.formats.onnx.quantizing.layers import Kind, Layer, as_tensor
from freezecli.formats.onnx.quantizing.ranges import Range
from freezecli.formats.onnx.quantizing.schemes import Form, Scheme
from freezecli.formats.onnx.quantizing.storing import Store, unless_folded, unsigned

FLOAT, INT32 = ir.DataType.FLOAT, ir.DataType.INT32
AXES_AS_INPUT_OPSET = 18
# MatMulNBits may round its input to int8 in blocks, as onnxruntime does with the standard form.
INT8_ARITHMETIC = 4
BITS = {Form.INT4: 4, Form.INT8_BLOCKS: 8}

Made = TypeVar("Made")


class Writer:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._target = target_of(model)
        self._store = Store()
        self._shared: dict[Hashable, object] = {}

    def write(self, layer: Layer, node: ir.Node, scheme: Scheme) -> None:
        """`node` is the layer's node in this model. A static convolution's activations are not rounded here."""
        edit = Edit(self._model, node)
        if layer.kind is Kind.EMBEDDING:
            result = self._embedding(edit, layer, scheme)
        elif layer.kind is Kind.LINEAR:
            result = self._linear(edit, layer, scheme)
        elif scheme.form is Form.STATIC:
            node.replace_input_with(layer.position, self._dequantized(edit, layer, scheme))
            # No GPU kernel dequantizes int32.
            if optional_input(node, 2) and not self._target.is_signed:
                node.replace_input_with(2, self._integer_bias(edit, layer, scheme))
            return
        else:
            node.replace_input_with(layer.position, self._widened(edit, layer, scheme))
            return
        edit.replace(node.outputs[0], result)
        remove_if_unread([node])

    def rounded(self, edit: Edit, value: ir.Value, name: str, limits: Range) -> ir.Value:
        """The pair of nodes by which a runtime knows that it may keep this value in 8 bits."""
        scale, zero = _stored_range(edit, name, limits)
        codes = edit.add("QuantizeLinear", value, scale, zero, dtype=zero.dtype)
        return edit.add("DequantizeLinear", codes, scale, zero, dtype=FLOAT)

    def _codes(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        """A linear layer's have a column for each channel. All others keep the weight's layout."""
        if layer.kind is not Kind.LINEAR:
            return self._store.put(edit, layer, "int8", scheme.codes, layer.as_stored)
        if layer.is_shared and layer.channel_axis == 0:
            return edit.add("Transpose", self._store.put(edit, layer, "int8", scheme.codes, Tensor.t), perm=[1, 0])
        return self._store.put(edit, layer, "int8", scheme.codes)

    def _scales(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        return self._store.put(edit, layer, "scale", scheme.grid.scales[0])

    def _widened(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        """A runtime computes this once, as it loads the file. It would run a DequantizeLinear in every call."""
        if self._target.only_dequantizes:
            return self._dequantized(edit, layer, scheme)
        scales = self._scales(edit, layer, scheme)
        if layer.kind is not Kind.LINEAR:
            scales = edit.add("Reshape", scales, [-1, *[1] * (len(layer.shape) - layer.channel_axis - 1)])
        return edit.add("Mul", edit.add("Cast", self._codes(edit, layer, scheme), to=FLOAT, dtype=FLOAT), scales)

    def _dequantized(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        zeros = self._store.put(edit, layer, "zero", torch.zeros(scheme.codes.shape[1], dtype=torch.int8))
        scales = self._scales(edit, layer, scheme)
        codes = self._codes(edit, layer, scheme)
        if turning := made_by(codes, "Transpose"):
            turned = edit.add("DequantizeLinear", operand(turning), scales, zeros, axis=0, dtype=FLOAT)
            return edit.add("Transpose", turned, perm=[1, 0])
        axis = 1 if layer.kind is Kind.LINEAR else layer.channel_axis
        return edit.add("DequantizeLinear", codes, scales, zeros, axis=axis, dtype=FLOAT)

    def _integer_bias(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        assert scheme.intake.range is not None
        bias = operand(layer.node, 2)
        scales = (scheme.grid.scales[0] * scheme.intake.range.scale).clamp_min(torch.finfo(torch.float32).tiny)
        codes = (as_tensor(bias).double() / scales).round().clamp(-(2**31), 2**31 - 1).int()
        parts = {"int32": codes, "scale": scales, "zero": torch.zeros_like(codes)}
        operands = [edit.weight(f"{bias.name}_{part}", ir.Tensor(tensor.numpy())) for part, tensor in parts.items()]
        return edit.add("DequantizeLinear", *operands, axis=0, dtype=FLOAT)

    def _embedding(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        indices = edit.node.inputs[1]
        if self._target.only_dequantizes:
            rows = edit.add("Gather", self._dequantized(edit, layer, scheme), indices)
        else:
            codes = edit.add("Gather", self._codes(edit, layer, scheme), indices)
            scales = edit.add("Unsqueeze", edit.add("Gather", self._scales(edit, layer, scheme), indices), [-1])
            rows = edit.add("Mul", edit.add("Cast", codes, to=FLOAT, dtype=FLOAT), scales)
        smoothing = scheme.intake.conditioning.smoothing  # that of the head which it is tied to
        if smoothing is None:
            return rows
        return edit.add("Mul", rows, self._store.put(edit, layer, "unsmoothing", 1 / smoothing))

    def _linear(self, edit: Edit, layer: Layer, scheme: Scheme) -> ir.Value:
        conditioning = scheme.intake.conditioning
        x = operand(edit.node)
        centred = self._once(edit, x, scheme, lambda: self._centred(edit, layer, scheme, x), "centred")
        smoothed = self._once(edit, x, scheme, lambda: self._smoothed(edit, layer, scheme, centred), "smoothed")
        result = self._product(edit, layer, scheme, smoothed)
        if conditioning.loud is not None:
            channels = self._store.put(edit, layer, "loud_channels", conditioning.loud)
            loud = edit.add("Gather", centred, channels, axis=-1, dtype=FLOAT)
            weight = self._store.put(edit, layer, "loud", layer.matrix()[conditioning.loud])
            result = edit.add("Add", result, edit.add("MatMul", loud, weight))
        if conditioning.centre is not None:
            offset = self._store.put(edit, layer, "offset", conditioning.centre @ layer.matrix())
            result = edit.add("Add", result, offset)
        if bias := optional_input(edit.node, 2):
            result = edit.add("Add", result, bias)
        return result

    def _once(self, edit: Edit, x: ir.Value, scheme: Scheme, make: Callable[[], Made], what: str) -> Made:
        """Layers that read one input share the work on it, unless a function's border parts them."""
        key = (x, scheme.intake, region(edit.node), what)
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]  # type: ignore[return-value]

    def _centred(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        centre = scheme.intake.conditioning.centre
        if centre is None:
            return x
        return edit.add("Sub", x, self._store.put(edit, layer, "centre", centre), dtype=FLOAT)

    def _smoothed(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        conditioning = scheme.intake.conditioning
        # In a function every call has the step, so that one definition serves them all.
        is_in_function = bool(edit.node.meta.get("calls")) and not layer.is_shared
        if conditioning.smoothing is None and conditioning.loud is None and not is_in_function:
            return x
        return edit.add(
            "Mul", x, self._store.put(edit, layer, "smoothing", conditioning.factors(layer.width)), dtype=FLOAT
        )

    def _product(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        if scheme.form is Form.WEIGHTS:
            return edit.add("MatMul", x, self._widened(edit, layer, scheme), dtype=FLOAT)
        if scheme.form.has_blocks and patterns.may_use_runtime(self._model):
            return self._in_runtime_blocks(edit, layer, scheme, x)
        if scheme.form.has_blocks:
            return self._in_standard_blocks(edit, layer, scheme, x)
        rounding = self._with_fixed_scale if scheme.form is Form.STATIC else self._row_by_row
        codes, scale, zero = self._once(edit, x, scheme, lambda: rounding(edit, layer, scheme, x), scheme.form)
        if self._target.only_dequantizes:
            return self._of_dequantized(edit, layer, scheme, codes, scale)
        # Not as a product of dequantized values: with a bias after it, onnxruntime would run that in floats.
        sums = edit.add("MatMulInteger", codes, self._codes(edit, layer, scheme), zero, dtype=INT32)
        widened = edit.add("Cast", sums, to=FLOAT, dtype=FLOAT)
        scales = self._scales(edit, layer, scheme)
        if scheme.form is Form.STATIC:
            return edit.add("Mul", widened, edit.add("Mul", scale, scales))
        return edit.add("Mul", edit.add("Mul", widened, scales), scale)

    def _of_dequantized(self, edit: Edit, layer: Layer, scheme: Scheme, codes: ir.Value, scale: ir.Value) -> ir.Value:
        """Only a constant can be the scale of a DequantizeLinear there, so a row's own comes after the product."""
        rounding = codes.producer()
        assert rounding is not None
        steps = edit.add("DequantizeLinear", codes, *rounding.inputs[1:], dtype=FLOAT)
        product = edit.add("MatMul", steps, self._dequantized(edit, layer, scheme))
        return product if scheme.form is Form.STATIC else edit.add("Mul", product, scale)

    def _with_fixed_scale(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> list[ir.Value]:
        assert scheme.intake.range is not None
        scale, zero = _stored_range(edit, f"{layer.weight.name}_input", scheme.intake.range)
        return [edit.add("QuantizeLinear", x, scale, zero, dtype=zero.dtype), scale, zero]

    def _row_by_row(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> list[ir.Value]:
        """With one scale for a call, padding and the other examples in a batch would change each answer."""
        candidates = [edit.constant(numpy.float32(ranges.SMALLEST_ROW_SCALE))]
        factors = ranges.row_factors(scheme.intake.zero)
        for operator, part, factor in zip(("ReduceMax", "ReduceMin"), ("above", "below"), factors, strict=True):
            if opset_of(self._model) >= AXES_AS_INPUT_OPSET:
                extremes = edit.add(operator, x, [-1], dtype=FLOAT)
            else:
                extremes = edit.add(operator, x, axes=[-1], dtype=FLOAT)
            stored = edit.weight(f"{layer.weight.name}_{part}", ir.Tensor(numpy.array(factor, numpy.float32)))
            candidates.append(edit.add("Mul", extremes, stored))
        scales = edit.add("Max", *candidates)
        one, zero = _stored_range(edit, f"{layer.weight.name}_input", Range(1.0, scheme.intake.zero))
        steps = edit.add("Div", x, scales, dtype=FLOAT)
        return [edit.add("QuantizeLinear", steps, one, zero, dtype=zero.dtype), scales, zero]

    def _in_standard_blocks(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        def stored(part: str, codes: Tensor) -> ir.Value:
            if scheme.form is Form.INT4:
                return self._store.put(edit, layer, part, codes, lambda given: given & 0xF, ir.DataType.INT4)
            return self._store.put(edit, layer, part, codes)

        # onnxruntime fails to load a branch or a loop that dequantizes a weight of the main graph for a product.
        outside = edit if edit.node.graph is self._model.graph else Edit(self._model, self._outermost(edit.node))
        grid = scheme.grid
        operands = [stored(f"int{BITS[scheme.form]}", scheme.codes)]
        operands.append(self._store.block_scales(outside, layer, grid.scales, Tensor.detach))
        if grid.zeros is not None:
            operands.append(stored("zero", grid.zeros))
        weight = outside.add("DequantizeLinear", *operands, axis=0, block_size=grid.block, dtype=FLOAT)
        return edit.add("MatMul", x, weight, dtype=FLOAT)

    def _outermost(self, inner: ir.Node) -> ir.Node:
        return next(node for node in self._model.graph if inner in with_nested([node]))

    def _in_runtime_blocks(self, edit: Edit, layer: Layer, scheme: Scheme, x: ir.Value) -> ir.Value:
        grid = scheme.grid
        bits = BITS[scheme.form]
        inputs, channels = scheme.codes.shape

        def in_blocks(codes: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(codes.t(), (0, -inputs % grid.block))
            return unsigned(padded.reshape(channels, -1, grid.block), bits)

        codes = self._store.put(edit, layer, f"int{bits}", scheme.codes, in_blocks)
        operands = [x, unless_folded(edit, codes), self._store.block_scales(edit, layer, grid.scales, Tensor.t)]
        if grid.zeros is not None:
            operands.append(self._store.put(edit, layer, "zero", grid.zeros, lambda zeros: unsigned(zeros.t(), bits)))
        settings = {"K": inputs, "N": channels, "bits": bits, "block_size": grid.block}
        node = edit.add_node(f"{RUNTIME_DOMAIN}.MatMulNBits", operands, settings | {"accuracy_level": INT8_ARITHMETIC})
        return node.outputs[0]


def _stored_range(edit: Edit, name: str, limits: Range) -> tuple[ir.Value, ir.Value]:
    scale = edit.weight(f"{name}_scale", ir.Tensor(numpy.array(limits.scale, numpy.float32)))
    if target_of(edit.model).is_signed:
        zero = numpy.array(limits.zero - ranges.MIDDLE_CODE, numpy.int8)
    else:
        zero = numpy.array(limits.zero, numpy.uint8)
    return scale, edit.weight(f"{name}_zero", ir.Tensor(zero))
