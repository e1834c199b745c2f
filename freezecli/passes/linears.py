"""Merge linear layers that read one input, such as an attention layer's query, key and value.

    linear(x, v), linear(x, w)    ->    y = linear(x, cat(v, w)); y[..., :n], y[..., n:]

1. Their weights and biases are constants, and no other layer reads the weights, so that no second copy is stored.
2. They lie in one block, and nothing writes to `x` or to their results.
3. A part is copied, unless it goes straight into an activation or arithmetic: `view` needs it contiguous.
"""

import collections
from collections.abc import Hashable

import torch
from torch import Tensor

from freezecli.passes.editor import Call, Editor
from freezecli.passes.memory import storage_key
from freezecli.passes.regions import ACTIVATIONS


def merge_linears(editor: Editor) -> int:
    calls = editor.calls()
    constants = (editor.constant(value) for call in calls for value in editor.operands(call).get("weight", ()))
    uses = collections.Counter(storage_key(tensor) for tensor in constants if tensor is not None)
    groups: dict[Hashable, list[tuple[Call, Tensor, Tensor]]] = collections.defaultdict(list)
    for call in (call for call in calls if editor.name(call) == "linear"):
        operands = {name: value for name, [value] in editor.operands(call).items()}
        weight = editor.constant(operands["weight"])
        if weight is None or weight.dim() != 2 or uses[storage_key(weight)] > 1:
            continue
        bias = editor.constant(operands["bias"]) if "bias" in operands else weight.new_zeros(len(weight))
        is_written = editor.is_written(operands["input"]) or editor.is_written(editor.result(call))
        if bias is not None and bias.shape == weight.shape[:1] and not is_written:
            groups[operands["input"], editor.region(call)].append((call, weight, bias))
    return sum(_merge(editor, *zip(*group, strict=True)) for group in groups.values() if len(group) > 1)


def _merge(editor: Editor, calls: tuple[Call, ...], weights: tuple[Tensor, ...], biases: tuple[Tensor, ...]) -> int:
    first = calls[0]
    operands = editor.operands(first)
    weight, bias = (editor.insert_constant(first, torch.cat(each), operands["weight"][0]) for each in (weights, biases))
    has_bias = any("bias" in editor.operands(call) for call in calls)
    merged = editor.insert(first, "aten::linear", operands["input"][0], weight, bias if has_bias else None)
    start = 0
    for call, own in zip(calls, weights, strict=True):
        part = editor.insert(call, "aten::slice.Tensor", merged, -1, start, start + len(own))
        readers = editor.readers(editor.result(call))
        if not all(editor.name(each) in ACTIVATIONS | {"add", "mul"} and not editor.writes(each) for each in readers):
            part = editor.insert(call, "aten::contiguous", part)
        editor.replace(call, part)
        start += len(own)
    return len(calls)
