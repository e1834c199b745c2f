"""The large weights that a quantized graph keeps in floats, and why."""

from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from freezecli.base.names import lies_in, listing
from freezecli.formats.onnx.passes.reading import fixed_tensor, operand
from freezecli.formats.onnx.quantizing.layers import Layer, find_routers, module_of
from freezecli.formats.onnx.quantizing.schemes import Form
from freezecli.formats.onnx.translating.model import LARGEST_LITERAL
from freezecli.report.data import FloatWeight

# A weight is large with so many numbers, or with this share of all.
LARGE_SIZE = 1 << 16
LARGE_SHARE = 0.01


def left_in_float(model: ir.Model, choice: Mapping[Layer, Form], keep: Sequence[str]) -> list[FloatWeight]:
    """`model` is the float graph. Routers are named whatever their size."""
    tensors = {value: value.const_value for value in model.graph.initializers.values() if value.const_value is not None}
    large = max(min(LARGE_SIZE, LARGE_SHARE * sum(tensor.size for tensor in tensors.values())), LARGEST_LITERAL + 1)
    quantized = {layer.weight for layer, form in choice.items() if form is not Form.FLOAT}
    widened = {layer.weight for layer in choice} - quantized
    routers = find_routers(model)
    records = []
    for weight, tensor in tensors.items():
        is_large = tensor.size >= large and (len(tensor.shape) > 1 or tensor.size >= LARGE_SIZE)
        if tensor.dtype.is_floating_point() and weight not in quantized and (is_large or weight in routers):
            readers = _readers(weight)
            reason = _reason(weight, readers, keep, widened, routers)
            module = module_of(readers[0]) if readers else ""
            records.append(FloatWeight(str(weight.name), module, tensor.nbytes, reason))
    return sorted(records, key=lambda record: -record.bytes)


def _readers(value: ir.Value) -> list[ir.Node]:
    readers = []
    for node in value.consumers():
        readers += _readers(node.outputs[0]) if node.op_type == "Transpose" and operand(node) is value else [node]
    return readers


def _reason(
    weight: ir.Value,
    readers: Sequence[ir.Node],
    keep: Sequence[str],
    widened: Collection[ir.Value],
    routers: Collection[ir.Value],
) -> str:
    if weight in widened:
        return "the gates need it"
    if weight in routers:
        return "its scores choose what later layers do"
    if any(lies_in(module_of(node), keep) for node in readers):
        return "--keep-float32 names it"
    tensor = fixed_tensor(weight)
    if tensor is None:
        return "it is preserved"
    if tensor.dtype is not ir.DataType.FLOAT:
        return f"it is {tensor.dtype.numpy().name}"
    operators = list(dict.fromkeys(node.op_type for node in readers))
    return f"no integer form suits its use in {listing(operators) or 'the results'}"
