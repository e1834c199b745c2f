"""Hold tensors in another form, such as half precision, from one operator to the next.

After each changed operator goes one that restores its result, and all readers get that, so the graph is right at every
step. A later operator that can work in the other form reads the raw result instead, and unused restorers are removed.
"""

from collections.abc import Hashable
from typing import Any

from freezecli.passes.editor import Call, Editor, Value

ACTIVATIONS = frozenset({"relu", "relu6", "hardtanh", "leaky_relu", "elu", "gelu", "silu", "hardswish", "hardsigmoid"})


class Regions:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._raw: dict[tuple[Value, Hashable], Value] = {}
        # Found before any edit, since a restorer hides that a call owns its operand.
        self._consuming = {editor.result(call) for call in editor.calls() if editor.consumes(call)}

    def raw(self, value: Value, reader: Call) -> Value | None:
        return self._raw.get((value, self._editor.region(reader)))

    def can_change(self, call: Call) -> bool:
        """A write that others can see must go to the memory that they read."""
        return not self._editor.writes(call) or self._editor.result(call) in self._consuming

    def restore(self, call: Call, operator: str, *settings: Any, may_continue: bool = True) -> Value:
        editor = self._editor
        raw = editor.result(call)
        is_written = editor.is_written(raw)
        restored = editor.insert(call, operator, raw, *settings, after=True)
        editor.redirect(raw, restored)
        if may_continue and not is_written:
            self._raw[restored, editor.region(call)] = raw
        return restored
