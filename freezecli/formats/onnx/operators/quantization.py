"""Quantized operators, as the standard nodes that runtimes fuse into their integer kernels."""

import functools
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported.graph.dynamic_quantization import in_pairs
from freezecli.formats.onnx.operators.recurrent import CELLS, Direction, run_layers
from freezecli.formats.onnx.operators.tools import NoForm, onnx_node

# torch gives a range this scale if it is empty, and no scale smaller than the second.
SCALE_OF_ZEROS, SMALLEST_SCALE = 0.1, 6.1e-5


def _like(x: Tensor, dtype: torch.dtype, *shape: Any) -> Tensor:
    return x.new_empty(shape or x.shape, dtype=dtype)


def _quantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, lowest: int, highest: int) -> Tensor:
    limits = torch.iinfo(zero_point.dtype)
    if limits.bits > 8:
        raise NoForm("ONNX quantizes to 8 bits")
    steps = onnx_node("QuantizeLinear", x, scale, zero_point, like=_like(x, zero_point.dtype), axis=axis)
    return steps if (lowest, highest) == (limits.min, limits.max) else steps.clamp(lowest, highest)


def _dequantize(steps: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return onnx_node("DequantizeLinear", steps, scale, zero_point, like=_like(steps, torch.float32), axis=axis)


def _dynamic_linear(highest: int, x: Tensor, weight: Tensor, scale: Tensor, zero_point: Tensor, bias: Tensor) -> Tensor:
    """With the scale that torch chooses. `DynamicQuantizeLinear` always takes 8 bits, where torch mostly takes 7."""
    least, most = x.amin().clamp(max=0).double(), x.amax().clamp(min=0).double()
    exact = (most - least) / highest
    step = torch.where(exact == 0, SCALE_OF_ZEROS, exact.clamp(min=SMALLEST_SCALE)).float()
    zero = torch.where(exact == 0, 0, -least / exact).round().to(torch.uint8)
    steps = _quantize(x, step, zero, 0, 0, highest)
    sums = _like(x, torch.int32, *x.shape[:-1], weight.shape[1])
    return onnx_node("MatMulInteger", steps, weight, zero, zero_point, like=sums).float() * (step * scale) + bias


def _dynamic_recurrence(
    x: Tensor, hidden: list[Tensor], layers: list[Tensor], cell: str, bidirectional: bool, highest: int
) -> list[Tensor]:
    linear = functools.partial(_dynamic_linear, highest)
    directions = [Direction(*pair, linear=linear) for pair in in_pairs(layers)]
    return run_layers(CELLS[cell], directions, x, hidden, None, bidirectional)


FORMS = {
    "freezecli::quantize": _quantize,
    "freezecli::dequantize": _dequantize,
    "freezecli::dynamic_linear": lambda x, layer, highest: _dynamic_linear(highest, x, *layer),
    "freezecli::dynamic_recurrence": _dynamic_recurrence,
}
