"""Run convolutions and matrix products in another dtype.

    softmax(linear(relu(linear(x, v)), w))    ->    softmax(linear(relu(linear(x.half(), v16)), w16).float())

1. A layer changes if the dtype of its operands is known. Its constant weights are stored in the new dtype, and
   preserved ones are cast in each call.
2. An operator that only moves, selects, adds or multiplies follows if all its operands are in the new dtype already.
3. Everything else keeps the source's dtype: norms, softmax, reductions, powers, state, inputs and results.
"""

import math
from collections.abc import Hashable, Sequence

import torch

from freezecli.base.errors import VerificationError
from freezecli.base.mapping import release_pages
from freezecli.base.names import lies_in, module_label
from freezecli.passes import affine
from freezecli.passes.editor import Call, Editor, Value, Varies
from freezecli.passes.memory import view_key
from freezecli.passes.regions import ACTIVATIONS, Regions
from freezecli.passes.spilling import spilled

ATTENTION = "scaled_dot_product_attention"
LAYERS = {name.removeprefix("aten::") for name in affine.LAYERS} | {"matmul", "mm", "bmm", "addmm", "embedding"}
ARITHMETIC = {"add", "sub", "mul"}
FOLLOWERS = ACTIVATIONS | {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "transpose", "permute", "slice"),
    *("select", "contiguous", "clone", "cat", "stack", "pad", "constant_pad_nd", "upsample_nearest2d"),
    *("max_pool1d", "max_pool2d", "max_pool3d"),
}
# Arguments that are not numbers to compute with.
INDICES, MASK = "indices", "attn_mask"
NUMBERS = ("value", "min_val", "max_val", "alpha")
CAST = "aten::to.dtype"


def set_precision(editor: Editor, dtype: str, keep: Sequence[str] = (), attention: bool = True) -> int:
    """`keep` has globs for the modules to leave alone."""
    caster = _Caster(editor, getattr(torch, dtype), LAYERS | {ATTENTION} if attention else LAYERS)
    return sum(caster.change(call) for call in editor.calls() if not lies_in(editor.module_of(call), keep))


class _Caster:
    def __init__(self, editor: Editor, dtype: torch.dtype, layers: set[str]) -> None:
        self._editor = editor
        self._dtype = dtype
        self._layers = layers
        self._regions = Regions(editor)
        self._restored: dict[Value, torch.dtype] = {}
        self._casts: dict[tuple[Value, Hashable], Value] = {}
        self._weights: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def change(self, call: Call) -> bool:
        editor, name = self._editor, self._editor.name(call)
        if name not in self._layers | FOLLOWERS | ARITHMETIC or {"dtype", "out"} & editor.settings(call).keys():
            return False
        operands = editor.operands(call)
        numbers = [value for key, values in operands.items() if key not in (INDICES, MASK) for value in values]
        known = {self._restored.get(value) or editor.dtype(value) for value in numbers} - {None}
        original = known.pop() if len(known) == 1 else None
        if original is None or original == self._dtype or not original.is_floating_point:
            return False
        if not self._regions.can_change(call) or not (name in self._layers or self._follows(call, numbers)):
            return False
        editor.rely_on_dtype(call, numbers)
        changed = {key: [self._cast(call, key, value) for value in values] for key, values in operands.items()}
        editor.update(call, changed)
        # What follows an embedding is a transformer's residual stream, whose sums can grow large.
        self._restored[self._regions.restore(call, CAST, original, may_continue=name != "embedding")] = original
        return True

    def _follows(self, call: Call, operands: list[Value]) -> bool:
        # Adding an epsilon or a mask value, and squaring, belong to norms and softmax.
        if self._editor.name(call) in ARITHMETIC and len(set(operands)) < 2:
            return False
        numbers = [value for key, value in self._editor.settings(call).items() if key in NUMBERS and value is not None]
        if any(each is Varies or torch.finfo(self._dtype).max < abs(each) < math.inf for each in numbers):
            return False
        return all(self._regions.raw(value, call) is not None for value in operands)

    def _cast(self, call: Call, argument: str, value: Value) -> Value:
        editor = self._editor
        if argument == INDICES:
            return value
        if (raw := self._regions.raw(value, call)) is not None:
            return raw
        key = value, editor.region(call)
        if key not in self._casts or editor.is_written(value):
            if argument == MASK:
                self._casts[key] = editor.narrow_mask(call, value, self._dtype)
            elif (tensor := editor.constant(value)) is not None:
                self._casts[key] = editor.insert_constant(call, self._weight(call, tensor), value)
            else:
                self._casts[key] = editor.insert(call, CAST, value, self._dtype)
        return self._casts[key]

    def _weight(self, call: Call, tensor: torch.Tensor) -> torch.Tensor:
        if view_key(tensor) not in self._weights:
            cast = tensor.detach().to(self._dtype)
            if (cast.isinf() & tensor.isfinite()).any():
                path, dtype = self._editor.module_of(call), str(self._dtype).removeprefix("torch.")
                raise VerificationError(f"a weight of {module_label(path)} overflows {dtype}", advice_on_overflow(path))
            # The original is held too, so that no other tensor takes its address.
            self._weights[view_key(tensor)] = tensor, spilled(cast)
            release_pages()
        return self._weights[view_key(tensor)][1]


def advice_on_overflow(path: str | None) -> str:
    return f"Add --keep-float32 {path}, or choose a wider --dtype." if path else "Choose a wider --dtype."
