"""Compute a convolution and what follows it in one call of the device's library."""

from typing import Any, NamedTuple

import torch

from freezecli.core.safeguards import NOT_FINITE
from freezecli.passes import finite
from freezecli.passes.convolutions import CONTIGUOUS, Convolution
from freezecli.passes.editor import Call, Editor, Value, Varies
from freezecli.passes.regions import ACTIVATIONS

ONEDNN_NAMES = {"relu": "relu", "hardtanh": "hardtanh", "relu6": "hardtanh", "hardswish": "hardswish", "silu": "swish"}
KEEP_NAN = frozenset({"hardswish", "silu"})


class _Chain(NamedTuple):
    convolution: Call
    addition: Call | None
    activation: Call


def fuse_conv_activation(editor: Editor) -> int:
    """relu(conv(x) + z)    ->    one call of oneDNN on a CPU, or of cuDNN on a GPU. The sum is optional.

    1. The input is known to be a batch, and nothing but the next step reads each result.
    2. `z` provably has the shape of the convolution's result: the kernels do not broadcast.
    3. Nothing writes to `x` or `z`, since the fused call reads them later.
    4. The fused ReLU and hardtanh turn NaN into a number. So the file checks that none reaches them, and a model that
       looks for NaN keeps them apart.
    """
    shapes = _Shapes(editor)
    found = [chain for call in editor.calls() if (chain := _chain(editor, call, shapes))]
    # Where two convolutions meet in a sum, the later takes it.
    chains = list({editor.result(chain.activation): chain for chain in found}.values())
    if finite.looks_for_nan(editor):
        chains = [chain for chain in chains if editor.name(chain.activation) in KEEP_NAN]
    _check_operands(editor, [chain.activation for chain in chains if editor.name(chain.activation) not in KEEP_NAN])
    for call, addition, activation in chains:
        convolution = Convolution.of(editor, call)
        assert convolution is not None
        residual = _other_operand(editor, addition, call) if addition else None
        editor.rely_on_rank(editor.result(call))
        fuse = _with_cudnn if _backend(convolution.tensor) == "cudnn" else _with_onednn
        result = fuse(editor, convolution, residual, activation)
        if not convolution.is_channels_last:
            result = editor.insert(activation, CONTIGUOUS, result)
        for replaced in filter(None, (activation, addition, call)):
            editor.replace(replaced, result)
    return len(chains)


def _check_operands(editor: Editor, activations: list[Call]) -> None:
    needs = dict.fromkeys(activations, NOT_FINITE)
    for point in finite.checkpoints(editor, needs, tells_specials_apart=False):
        text = "no NaN or infinity reaches the fused convolutions"
        if name := editor.input_name(point.value):
            text += f" from {name}"
        editor.require_finite(point.reader, point.value, text)


def _backend(weight: torch.Tensor) -> str | None:
    if weight.is_cuda:
        return "cudnn" if weight.dtype in (torch.float32, torch.float16) else None
    return "onednn" if weight.dtype is torch.float32 and torch.backends.mkldnn.is_available() else None


class _Shapes:
    """Shapes in terms of an earlier tensor's, since TorchScript records none.

    A convolution takes a side n to (n + shift) // stride, and so does any run of convolutions.
    """

    def __init__(self, editor: Editor) -> None:
        self._sides: dict[Value, tuple[Value, tuple[tuple[int, int], ...]]] = {}
        self._channels: dict[Value, int] = {}
        for call in editor.calls():
            result = editor.result(call)
            operands = [each for values in editor.operands(call).values() for each in values]
            if convolution := Convolution.of(editor, call):
                self._convolve(convolution, result)
            elif editor.name(call) in ACTIVATIONS | {"add", "contiguous"} and operands:
                first = operands[0]
                if first in self._channels and all(self.are_equal(first, each) for each in operands):
                    self._sides[result], self._channels[result] = self._sides_of(first), self._channels[first]

    def are_equal(self, first: Value, second: Value) -> bool:
        same_channels = self._channels.get(first) == self._channels.get(second)
        return same_channels and self._sides_of(first) == self._sides_of(second)

    def _sides_of(self, value: Value) -> tuple[Value, tuple[tuple[int, int], ...]]:
        return self._sides.get(value, (value, ((0, 1), (0, 1))))

    def _convolve(self, layer: Convolution, result: Value) -> None:
        if not layer.has_fixed_geometry:
            return
        origin, sides = self._sides_of(layer.input)
        geometry: Any = map(layer.pair, ("stride", "padding", "dilation"))
        after = []
        for (shift, stride), size, step, padding, dilation in zip(
            sides, layer.tensor.shape[2:], *geometry, strict=True
        ):
            own_shift = 2 * padding - dilation * (size - 1) - 1 + step
            after.append((shift + own_shift * stride, stride * step))
        self._sides[result] = origin, tuple(after)
        self._channels[layer.input] = layer.tensor.shape[1] * layer.settings["groups"]
        self._channels[result] = len(layer.tensor)


def _chain(editor: Editor, call: Call, shapes: _Shapes) -> _Chain | None:
    convolution = Convolution.of(editor, call)
    backend = convolution and _backend(convolution.tensor)
    if convolution is None or not backend or editor.rank(editor.result(call)) != 4:
        return None
    if not convolution.has_fixed_geometry:
        return None
    addition, last, read = None, editor.only_reader(call), [convolution.input]
    if last is not None and editor.name(last) == "add":
        residual = _other_operand(editor, last, call)
        if not shapes.are_equal(residual, editor.result(call)) or editor.settings(last).get("alpha") != 1:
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
    return _Chain(call, addition, last) if has_fixed_limits else None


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
