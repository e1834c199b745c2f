"""Even out the channels of the activations between convolutions, so that one range suits them all.

    Conv(Relu(Conv(x, V)), W)    ->    Conv(Relu(Conv(x, V / s)), W * s), with s a positive number for each channel

1. The activations come only from convolutions and go only to convolutions, through operators that a positive factor
   passes unchanged. A residual stream is scaled as a whole.
2. Those convolutions are all to be quantized, and no other layer reads their weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from torch import Tensor

from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.passes.reading import optional_input
from freezecli.formats.onnx.quantizing.layers import Layer, as_tensor

PASS_A_FACTOR = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
# How far the activations are evened out, at the cost of the weights that read them.
STRENGTH = 0.7
# A channel that was nearly silent in calibration is not made louder than this, relative to the loudest.
QUIETEST_CHANNEL = 0.01


@dataclass
class Stream:
    """Activations whose channels must be scaled alike."""

    values: list[ir.Value] = field(default_factory=list)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)


def find_streams(convolutions: Sequence[Layer]) -> list[Stream]:
    layers = {layer.node: layer for layer in convolutions if not layer.is_shared}
    streams, seen = [], set[ir.Value]()
    for start in (node.outputs[0] for node in layers):
        if start not in seen:
            stream, is_closed = _explore(start, layers)
            seen.update(stream.values)
            if is_closed and stream.readers and len({len(layer.tensor()) for layer in stream.writers}) == 1:
                streams.append(stream)
    return streams


def _explore(start: ir.Value, layers: Mapping[ir.Node, Layer]) -> tuple[Stream, bool]:
    stream, is_closed = Stream([start]), True
    for value in stream.values:  # which grows
        producer = value.producer()
        neighbours = [node for node in value.consumers() if node not in layers and node.op_type != "Shape"]
        stream.readers += [layers[node] for node in value.consumers() if node in layers]
        if producer is not None and producer in layers:
            stream.writers.append(layers[producer])
        elif producer is not None:
            neighbours.append(producer)
        is_closed &= producer is not None and not value.is_graph_output()
        for node in neighbours:
            if node.op_type in PASS_A_FACTOR and not node.domain and node.graph is start.graph:
                joined = dict.fromkeys([*filter(None, node.inputs), node.outputs[0]])
                stream.values += [each for each in joined if each not in stream.values]
            else:
                is_closed = False
    return stream, is_closed


def balance(model: ir.Model, stream: Stream, peaks: list[Tensor]) -> None:
    """`peaks` has each channel's largest magnitude in calibration, for each of the stream's rounded values."""
    factors = _relative(torch.stack(peaks).amax(0))
    # A depthwise convolution has a scale for each of its inputs, and loses nothing.
    if mixing := [layer for layer in stream.readers if layer.tensor().shape[1] > 1]:
        weights = torch.stack([_weight_by_input(layer) for layer in mixing]).amax(0)
        factors = factors**STRENGTH / _relative(weights) ** (1 - STRENGTH)
    for layer in stream.writers:
        _store(layer, layer.tensor() / factors.reshape(-1, *[1] * (layer.tensor().dim() - 1)))
        if bias := optional_input(layer.node, 2):
            scaled = ir.Tensor((as_tensor(bias) / factors).numpy())
            layer.node.replace_input_with(2, Edit(model, layer.node).weight(f"{bias.name}_balanced", scaled))
    for layer in stream.readers:
        by_group = _by_group(layer)
        _store(layer, (by_group * factors.reshape(len(by_group), 1, -1, 1)).reshape(layer.tensor().shape))


def _relative(peaks: Tensor) -> Tensor:
    return (peaks / peaks.max().clamp_min(1e-30)).clamp_min(QUIETEST_CHANNEL)


def _by_group(layer: Layer) -> Tensor:
    """The weight as [groups, outputs, inputs, places]."""
    weight, groups = layer.tensor(), layer.node.attributes.get_int("group") or 1
    return weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)


def _weight_by_input(layer: Layer) -> Tensor:
    """For each input channel, how near its weights come to the largest of their output channel."""
    sizes = _by_group(layer).abs().amax(3)
    return (sizes / sizes.amax(2, keepdim=True).clamp_min(1e-30)).amax(1).flatten()


def _store(layer: Layer, weight: Tensor) -> None:
    layer.weight.const_value = ir.Tensor(weight.contiguous().numpy(), name=layer.weight.name)
