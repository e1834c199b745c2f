"""Rewrites of two-dimensional convolutions that may be faster, depending on device and batch."""

from dataclasses import dataclass
from typing import Any, cast

import torch

from freezecli.rewrites.editor import Call, Editor, Value, Varies
from freezecli.rewrites.regions import ACTIVATIONS, Regions

CONVOLUTIONS = {"conv2d", "convolution", "_convolution"}
POINTWISE = ACTIVATIONS | {"sigmoid", "tanh", "clamp", "add", "sub", "mul", "div", "batch_norm"}
# These give the same values for any strides, and keep channels_last.
ANY_LAYOUT = POINTWISE | {
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("pad", "constant_pad_nd", "cat", "mean", "to"),
}
CONTIGUOUS = "aten::contiguous"
ONEDNN_NAMES = {"relu": "relu", "hardtanh": "hardtanh", "relu6": "hardtanh", "hardswish": "hardswish", "silu": "swish"}


@dataclass(frozen=True)
class Convolution:
    input: Value
    weight: Value
    bias: Value | None
    tensor: torch.Tensor
    settings: dict[str, Any]

    @classmethod
    def of(cls, editor: Editor, call: Call | None) -> "Convolution | None":
        """The call, if it is a two-dimensional convolution with a constant weight."""
        if call is None or editor.name(call) not in CONVOLUTIONS:
            return None
        operands, settings = editor.operands(call), editor.settings(call)
        tensor = editor.constant(operands["weight"][0])
        if tensor is None or tensor.dim() != 4 or settings.get("transposed", False) is not False:
            return None
        bias = operands.get("bias", [None])[0]
        return cls(operands["input"][0], operands["weight"][0], bias, tensor, settings)

    def pair(self, name: str) -> list[int] | None:
        setting = self.settings[name]
        return [*setting, *setting][:2] if isinstance(setting, list | tuple) and setting else None

    @property
    def is_channels_last(self) -> bool:
        return self.tensor.stride(1) == 1 and self.tensor.stride(3) == self.tensor.shape[1]


def fold_padding(editor: Editor) -> int:
    """conv(pad(x, [1, 1, 1, 1]), w)    ->    conv(x, w, padding=1)

    The padding is with zeros, equal on both sides, and nothing writes to `x` or the padded tensor.
    """
    folded = 0
    for call in editor.calls():
        convolution = Convolution.of(editor, call)
        pad = editor.producer(convolution.input) if convolution else None
        if convolution is None or pad is None or editor.name(pad) not in ("pad", "constant_pad_nd"):
            continue
        settings, padding, unpadded = editor.settings(pad), convolution.pair("padding"), editor.operands(pad)["self"]
        if settings.get("mode", "constant") != "constant" or settings["value"] not in (None, 0):
            continue
        if settings["pad"] is Varies or not padding or any(map(editor.is_written, [convolution.input, *unpadded])):
            continue
        amounts: list[int] = [*cast(list[int], settings["pad"]), 0, 0]
        left, right, top, bottom, *others = amounts
        if left == right >= 0 and top == bottom >= 0 and not any(others):
            editor.update(call, {"input": unpadded, "padding": [padding[0] + top, padding[1] + left]})
            folded += 1
    return folded


def channels_last(editor: Editor) -> int:
    """Store convolution weights as channels_last, which makes their results so too.

    A result is made contiguous again before anything that strides could matter to, such as `view` or the caller.
    """
    regions, changed = Regions(editor), 0
    for call in editor.calls():
        convolution = Convolution.of(editor, call)
        if not (convolution or editor.name(call) in ANY_LAYOUT) or not regions.can_change(call):
            continue
        operands = editor.operands(call)
        raw = {key: [regions.raw(value, call) or value for value in values] for key, values in operands.items()}
        if convolution:
            tensor = torch.empty_like(convolution.tensor, memory_format=torch.channels_last).copy_(convolution.tensor)
            raw["weight"] = [editor.insert_constant(call, tensor, convolution.weight)]
            changed += 1
        if raw != operands:
            editor.update(call, raw)
            regions.restore(call, CONTIGUOUS)
    return changed


def fuse_conv_activation(editor: Editor) -> int:
    """relu(conv(x) + z)    ->    one call of oneDNN on a CPU, or of cuDNN on a GPU. The sum is optional.

    1. The input is known to be a batch, and nothing but the next step reads each result.
    2. `z` comes from a convolution with as many channels, so that it is not broadcast.
    3. Nothing writes to `x` or `z`, since the fused call reads them later.
    """
    fused = 0
    channels = _channels(editor)
    chains = [chain for call in editor.calls() if (chain := _chain(editor, call, channels))]
    # Where two convolutions meet in a sum, the later takes it.
    for call, addition, activation in {editor.result(chain[2]): chain for chain in chains}.values():
        convolution = Convolution.of(editor, call)
        assert convolution is not None
        residual = _other_operand(editor, addition, call) if addition else None
        fuse = _with_cudnn if _backend(convolution.tensor) == "cudnn" else _with_onednn
        result = fuse(editor, convolution, residual, activation)
        if not convolution.is_channels_last:
            result = editor.insert(activation, CONTIGUOUS, result)
        for replaced in filter(None, (activation, addition, call)):
            editor.replace(replaced, result)
        fused += 1
    return fused


def _backend(weight: torch.Tensor) -> str | None:
    if weight.is_cuda:
        return "cudnn" if weight.dtype in (torch.float32, torch.float16) else None
    return "onednn" if weight.dtype is torch.float32 and torch.backends.mkldnn.is_available() else None


def _channels(editor: Editor) -> dict[Value, int]:
    """For the values that have the shape of a convolution's result, or of a pooled one."""
    channels: dict[Value, int] = {}
    for call in editor.calls():
        if convolution := Convolution.of(editor, call):
            channels[editor.result(call)] = len(convolution.tensor)
        elif editor.name(call) in ACTIVATIONS | {"add", "max_pool2d", "contiguous"}:
            found = {channels.get(value) for values in editor.operands(call).values() for value in values}
            channels |= {editor.result(call): count for count in found if count and len(found) == 1}
    return channels


def _chain(editor: Editor, call: Call, channels: dict[Value, int]) -> tuple[Call, Call | None, Call] | None:
    convolution = Convolution.of(editor, call)
    backend = convolution and _backend(convolution.tensor)
    if convolution is None or not backend or editor.rank(editor.result(call)) != 4:
        return None
    if not all(map(convolution.pair, ("stride", "padding", "dilation"))) or convolution.settings["groups"] is Varies:
        return None
    addition, last, read = None, editor.only_reader(call), [convolution.input]
    if last is not None and editor.name(last) == "add":
        residual = _other_operand(editor, last, call)
        if channels.get(residual) != len(convolution.tensor) or editor.settings(last).get("alpha") != 1:
            return None
        addition, last, read = last, editor.only_reader(last), [*read, residual]
    names = ONEDNN_NAMES if backend == "onednn" and addition is None else {"relu"}
    if last is None or editor.name(last) not in names or any(map(editor.is_written, read)):
        return None
    steps = list(filter(None, (addition, last)))
    if any(editor.writes(step) and not editor.consumes(step) for step in steps):
        return None
    if any(editor.is_measured(editor.result(step)) for step in [call, *steps[:-1]]):
        return None
    has_fixed_limits = all(editor.settings(last).get(name) is not Varies for name in ("min_val", "max_val"))
    return (call, addition, last) if has_fixed_limits else None


def _other_operand(editor: Editor, addition: Call, call: Call) -> Value | None:
    operands = [value for values in editor.operands(addition).values() for value in values]
    return next((value for value in operands if value != editor.result(call)), None)


def _with_cudnn(editor: Editor, layer: Convolution, residual: Value | None, activation: Call) -> Value:
    geometry = [*map(layer.pair, ("stride", "padding", "dilation")), layer.settings["groups"]]
    operator, summed = ("relu", ()) if residual is None else ("add_relu", (residual, 1.0))
    arguments = (layer.input, layer.weight, *summed, layer.bias, *geometry)
    return editor.insert(activation, f"aten::cudnn_convolution_{operator}", *arguments)


def _with_onednn(editor: Editor, layer: Convolution, residual: Value | None, activation: Call) -> Value:
    geometry = [*map(layer.pair, ("padding", "stride", "dilation")), layer.settings["groups"]]
    settings = editor.settings(activation)
    # Only hardtanh reads the limits, but a .pt2 cannot hold an empty list here.
    limits = [float(settings.get("min_val", 0)), float(settings.get("max_val", 6))]
    function = (ONEDNN_NAMES[editor.name(activation)], limits, "")
    if residual is None:
        arguments = (layer.input, layer.weight, layer.bias, *geometry, *function)
        return editor.insert(activation, "mkldnn::_convolution_pointwise", *arguments)
    arguments = (layer.input, residual, layer.weight, layer.bias, *geometry, "add", 1.0, *function)
    return editor.insert(activation, "mkldnn::_convolution_pointwise.binary", *arguments)
