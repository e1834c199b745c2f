"""Operators for layers with int8 weights that scale their input anew in each call."""

from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported.graph.quantized import own_operator

# A layer is its integers with the input's axis first, their scale and zero point, and the bias.
TENSORS_IN_A_LAYER = 4


def _packed(steps: Tensor, scale: Tensor, zero_point: Tensor, bias: Tensor) -> Any:
    weight = ((steps.float() - zero_point) * scale).T.contiguous()
    if scale.dim():
        weight = torch.quantize_per_channel(weight, scale.double(), zero_point.long(), 0, torch.qint8)
    else:
        weight = torch.quantize_per_tensor(weight, float(scale), int(zero_point), torch.qint8)
    return torch.ops.quantized.linear_prepack(weight, bias)


def _linear(x: Tensor, layer: list[Tensor], highest: int) -> Any:
    return torch.ops.quantized.linear_dynamic(x, _packed(*layer), highest < 255)


def _recurrence(x: Tensor, hidden: list[Tensor], layers: list[Tensor], cell: str, two_way: bool, highest: int) -> Any:
    parameters = [
        torch.ops.quantized.make_quantized_cell_params_dynamic(
            _packed(*incoming), _packed(*recurring), incoming[-1], recurring[-1], highest < 255
        )
        for incoming, recurring in in_pairs(layers)
    ]
    settings = (parameters, True, len(parameters) // (1 + two_way), 0.0, False, two_way, False)
    if cell == "gru":
        return list(torch.ops.aten.quantized_gru(x, hidden[0], *settings))
    return list(torch.ops.aten.quantized_lstm(x, hidden, *settings, dtype=torch.qint8, use_dynamic=True))


def in_pairs(tensors: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The input's layer and the state's, for each direction of each depth."""
    layers = [tensors[start : start + TENSORS_IN_A_LAYER] for start in range(0, len(tensors), TENSORS_IN_A_LAYER)]
    return list(zip(layers[::2], layers[1::2], strict=True))


def _linear_shape(x: Tensor, layer: list[Tensor], _: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], layer[0].shape[1])


def _recurrence_shapes(x: Tensor, hidden: list[Tensor], _: Any, __: str, bidirectional: bool, ___: int) -> list[Tensor]:
    output = x.new_empty(*x.shape[:2], hidden[0].shape[2] * (1 + bidirectional))
    return [output, *map(torch.empty_like, hidden)]


# `highest` is the largest integer that the input is rounded to.
DYNAMIC_LINEAR = own_operator(
    "dynamic_linear(Tensor input, Tensor[] layer, int highest) -> Tensor", _linear, _linear_shape
)
DYNAMIC_RECURRENCE = own_operator(
    "dynamic_recurrence(Tensor input, Tensor[] hidden, Tensor[] layers, str cell, bool bidirectional, int highest)"
    " -> Tensor[]",
    _recurrence,
    _recurrence_shapes,
)
