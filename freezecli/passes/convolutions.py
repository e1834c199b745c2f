"""Rewrites of two-dimensional convolutions that may be faster, depending on device and batch."""

from dataclasses import dataclass
from typing import Any, cast

import torch

from freezecli.passes.editor import Call, Editor, Value, Varies
from freezecli.passes.regions import ACTIVATIONS, Regions

CONVOLUTIONS = {"conv2d", "convolution", "_convolution"}
POINTWISE = ACTIVATIONS | {"sigmoid", "tanh", "clamp", "add", "sub", "mul", "div", "batch_norm"}
# These give the same values for any strides, and keep channels_last.
ANY_LAYOUT = POINTWISE | {
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
    *("pad", "constant_pad_nd", "cat", "mean", "to"),
}
CONTIGUOUS = "aten::contiguous"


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
    def has_fixed_geometry(self) -> bool:
        return all(map(self.pair, ("stride", "padding", "dilation"))) and self.settings["groups"] is not Varies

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
