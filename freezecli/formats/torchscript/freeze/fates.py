"""Decide each attribute's fate, folding those that can be until no more can."""

from collections import defaultdict
from collections.abc import Sequence

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import join
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Node
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.evaluation import propagate, remove_dead_nodes
from freezecli.formats.torchscript.freeze.literals import why_not_literal
from freezecli.formats.torchscript.freeze.methods import Method, inline_interfaces, refuse_dynamic_modules
from freezecli.formats.torchscript.freeze.selection import BOOKKEEPING, Selection
from freezecli.formats.torchscript.graph import code_position, is_mutable
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import Slot, tensors_of
from freezecli.passes import preserve
from freezecli.passes.memory import overlap, storage_key
from freezecli.report.data import AttributeRecord


class Fates:
    """Which attributes are folded, kept or removed. Constructing it folds them into the methods' graphs."""

    def __init__(self, source: ScriptSource, selection: Selection, methods: Sequence[Method], interfaces: bool) -> None:
        self._source = source
        self._selection = selection
        self._methods = methods
        self._slots = list(dict.fromkeys(slot for _, slot in source.root.attributes()))
        self.folded: set[Slot] = set()
        # Attributes that the frozen module holds, other than preserved ones, with the reason.
        self.kept: dict[Slot, str] = {}
        self.written: set[Slot] = set()
        self._fold_flags(interfaces)
        self._fold_the_rest()

    def records(self) -> list[AttributeRecord]:
        records = []
        for name, slot in self._source.root.attributes():
            if slot in self._selection.slots:
                records.append(AttributeRecord(name, "preserved", self._selection.slots[slot]))
            elif slot in self.kept:
                records.append(AttributeRecord(name, "kept", self.kept[slot]))
            elif name.rpartition(".")[2] in BOOKKEEPING:
                continue
            elif slot in self.folded:
                records.append(AttributeRecord(name, "folded", preserve.FOLDED))
            else:
                records.append(AttributeRecord(name, "removed", preserve.UNUSED))
        return records

    def _fold_flags(self, interfaces: bool) -> None:
        """Numbers and flags first: they remove branches, such as those for training, with the writes inside them."""
        changed = True
        while changed:
            inlined = [inline_interfaces(method, allowed=interfaces) for method in self._methods]
            effects = Effects(self._methods)
            if late := self.folded & effects.assigners.keys():
                slot = late.pop()
                method, node = effects.assigners[slot]
                message = f"'{slot.path}' picks a module that then assigns it, in {method.place_of(node)}"
                raise UnsupportedError(message, f"Add --preserve {slot.path}, or ship the file unfrozen.")
            flags = {slot for slot in effects.read if slot.value is None or not is_mutable(slot.type)}
            foldable = flags - effects.assigners.keys() - self._selection.slots.keys()
            changed = any(inlined) or self._fold(effects, foldable)
        for method in self._methods:
            refuse_dynamic_modules(method)

    def _fold_the_rest(self) -> None:
        while True:
            effects = Effects(self._methods)
            self.kept = self._must_stay(effects)
            if not self._fold(effects, effects.read - self.kept.keys() - self._selection.slots.keys()):
                break
        used = effects.read | self.written
        self.kept = {slot: reason for slot, reason in self.kept.items() if slot in used}

    def _fold(self, effects: Effects, slots: set[Slot]) -> bool:
        slots = {slot for slot in slots if not why_not_literal(slot.value, slot.type)}
        self.folded |= slots
        replaced = propagate(self._methods, effects, slots)
        for method in self._methods:
            remove_dead_nodes(method)
        return replaced > 0

    def _must_stay(self, effects: Effects) -> dict[Slot, str]:
        kept = {}
        for slot in self._slots:
            if slot in effects.assigners:
                kept[slot] = f"assigned in `{self._place(*effects.assigners[slot])}`"
            elif slot in effects.writers:
                method, node = effects.writers[slot]
                operator = f"{node.s('name')} =" if node.kind() == "prim::SetAttr" else node.kind()
                kept[slot] = preserve.written_in_place(operator, self._place(method, node))
        self.written = set(kept)
        written_in_place = [slot for slot in kept if slot in effects.writers]
        sharing = self._sharing_memory([*self._selection.slots, *written_in_place])
        not_literal = {slot: reason for slot in effects.read if (reason := why_not_literal(slot.value, slot.type))}
        return not_literal | sharing | kept

    def _sharing_memory(self, changeable: Sequence[Slot]) -> dict[Slot, str]:
        by_storage = defaultdict(list)
        for slot in self._slots:
            for tensor in tensors_of(slot.value):
                by_storage[storage_key(tensor)].append((slot, tensor))
        return {
            other: preserve.shares_memory(slot.path)
            for slot in reversed(changeable)
            for tensor in tensors_of(slot.value)
            for other, view in by_storage[storage_key(tensor)]
            if other is not slot and overlap(tensor, view)
        }

    def _place(self, method: Method, node: Node) -> str:
        """The dotted name of the method that holds a node."""
        path = method.module_of(node)
        entry = method.path.rpartition(".")[2] if path == method.owner.path else "forward"
        if node.kind() != "prim::SetAttr":
            return join(path, self._source.archive.method_at(*code_position(node)) or entry)
        owner = dict(self._source.root.modules()).get(path, method.owner)
        assigning = [
            name
            for name, function in _torch.methods(owner.handle).items()
            if any(each.s("name") == node.s("name") for each in function.graph.findAllNodes("prim::SetAttr"))
        ]
        return join(path, entry if entry in assigning or not assigning else assigning[0])
