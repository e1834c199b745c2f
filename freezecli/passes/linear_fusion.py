"""Compute a linear layer, and the activation after it, in one call of oneDNN.

    gelu(linear(x, w, b))    ->    mkldnn::_linear_pointwise(x, w, b, "gelu")

1. The weight is a float32 constant on a CPU. It keeps its layout, so no second copy is stored.
2. An activation joins only if nothing else reads the layer's result. ReLU does not: oneDNN's turns NaN into zero.
"""

import torch

from freezecli.passes.editor import Call, Editor, Varies

ONEDNN_NAMES = {"gelu": "gelu", "silu": "swish", "tanh": "tanh", "sigmoid": "sigmoid"}
# No activation here reads it, but a .pt2 cannot hold an empty list.
UNUSED_NUMBERS = [0.0]


def fuse_linear_activation(editor: Editor) -> int:
    if not torch.backends.mkldnn.is_available():
        return 0
    layers = [call for call in editor.calls() if editor.name(call) == "linear" and _suits_onednn(editor, call)]
    for call in layers:
        operands = {name: value for name, [value] in editor.operands(call).items()}
        activation = _activation_after(editor, call)
        function = "none" if activation is None else ONEDNN_NAMES[editor.name(activation)]
        variant = editor.settings(activation).get("approximate", "none") if function == "gelu" else ""
        arguments = (operands["input"], operands["weight"], operands.get("bias"), function, UNUSED_NUMBERS, variant)
        result = editor.insert(call, "mkldnn::_linear_pointwise", *arguments)
        for replaced in filter(None, (activation, call)):
            editor.replace(replaced, result)
    return len(layers)


def _suits_onednn(editor: Editor, call: Call) -> bool:
    operands = {name: value for name, [value] in editor.operands(call).items()}
    weight = editor.constant(operands["weight"])
    if weight is None or weight.dim() != 2 or weight.dtype is not torch.float32 or weight.is_cuda or not weight.numel():
        return False
    bias = editor.constant(operands["bias"]) if "bias" in operands else weight[:, 0]
    return bias is not None and bias.shape == weight.shape[:1]


def _activation_after(editor: Editor, call: Call) -> Call | None:
    reader = editor.only_reader(call)
    if reader is None or editor.name(reader) not in ONEDNN_NAMES or "out" in editor.settings(reader):
        return None
    return None if editor.settings(reader).get("approximate") is Varies else reader
