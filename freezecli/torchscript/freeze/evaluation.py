"""Replace attribute reads by their values, and compute what then depends on constants alone."""

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from freezecli.rewrites.effects import is_uninitialised
from freezecli.rewrites.memory import compact, is_worth_folding, storage_key
from freezecli.torchscript import _torch
from freezecli.torchscript._torch import Node, Value
from freezecli.torchscript.freeze.effects import Effects
from freezecli.torchscript.freeze.literals import insert_literal, why_not_literal
from freezecli.torchscript.freeze.methods import Method
from freezecli.torchscript.graph import Unknown, as_function, constant_of, holds, schema_of, walk
from freezecli.torchscript.tree import Slot, slot_at, tensors_of

# Built-ins that only pick from what they are given. Python does them, since their arguments may hold helper objects.
SELECTIONS: dict[str, Callable[..., list[Any]]] = {
    "prim::TupleIndex": lambda _, items, index: [items[index]],
    "aten::__getitem__": lambda _, items, key: [items[key]],
    "prim::TupleUnpack": lambda _, items: list(items),
    "prim::ListUnpack": lambda _, items: list(items),
    "prim::unchecked_cast": lambda _, value: [value],
    "prim::GetAttr": lambda node, instance: [instance.slots[node.s("name")].value],
    "aten::len": lambda _, items: [len(items)],
    "aten::__is__": lambda _, left, right: [left is right],
    "aten::__isnot__": lambda _, left, right: [left is not right],
}
CONSTRUCTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "prim::ListConstruct": list,
    "prim::TupleConstruct": tuple,
    "prim::DictConstruct": lambda parts: dict(zip(parts[::2], parts[1::2], strict=True)),
}
PURE_PRIMITIVES = {"prim::NumToTensor", "prim::dtype", "prim::device", "prim::min", "prim::max", "prim::data"}


def propagate(methods: Sequence[Method], effects: Effects, slots: Collection[Slot], max_growth: int | None) -> int:
    """Return how many nodes were replaced. Without `max_growth`, no new tensor is computed."""
    folder = _Folder(methods, effects, slots, max_growth)
    for method in methods:
        folder.run(method)
        _torch.resolve_constant_branches(method.graph)
    return folder.replaced


def copy_returned_constants(methods: Sequence[Method]) -> None:
    """The caller may overwrite a result, so none may be a constant, nor something that torch folds to one on loading.

    torch would fold a `clone` as well, but it leaves alone a tensor that is written to.
    """
    effects = Effects(methods)
    for method in methods:
        constant: set[int] = set()
        for node in walk(method.graph):
            is_plain = node.kind() == "prim::Constant" or node.kind() in CONSTRUCTIONS or _is_pure(node)
            if not is_plain or any(value.unique() not in constant for value in node.inputs()):
                continue
            for value in node.outputs():
                if effects.is_written(method, value):
                    continue
                if value.type().kind() == "TensorType" and effects.escapes(method, value):
                    with method.graph.insert_point_guard(node):
                        blank = method.graph.insert("aten::empty_like", [value])
                        copy = method.graph.insert("aten::copy_", [blank, value])
                    node.moveBefore(blank.node())
                    value.replaceAllUsesAfterNodeWith(copy.node(), copy)
                else:
                    constant.add(value.unique())


def storage_uses(methods: Sequence[Method]) -> collections.Counter[int]:
    """How many operators read each constant buffer."""
    uses: collections.Counter[int] = collections.Counter()
    for method in methods:
        for node in method.graph.findAllNodes("prim::Constant"):
            if isinstance(tensor := constant_of(node.output()), torch.Tensor):
                uses[storage_key(tensor)] += len(node.output().uses())
    return uses


class _Folder:
    def __init__(
        self, methods: Sequence[Method], effects: Effects, slots: Collection[Slot], max_growth: int | None
    ) -> None:
        self.replaced = 0
        self._effects = effects
        self._slots = slots
        self._max_growth = max_growth
        self._uses = storage_uses(methods)

    def run(self, method: Method) -> None:
        holders = method.holders
        known: dict[int, Any] = {}
        for node in walk(method.graph):
            kind = node.kind()
            if slot := slot_at(node, holders):
                if kind == "prim::GetAttr" and slot in self._slots:
                    self._replace(method, node, [slot.value], known)
                continue
            arguments = [known.get(value.unique(), Unknown) for value in node.inputs()]
            if any(each is Unknown for each in arguments) or not node.outputsSize() or list(node.blocks()):
                continue
            if any(self._effects.is_written(method, value) for value in node.outputs()):
                continue
            if kind == "prim::Constant":
                known[node.output().unique()] = constant_of(node.output())
            elif kind in CONSTRUCTIONS:
                known[node.output().unique()] = CONSTRUCTIONS[kind](arguments)
            elif (results := self._evaluate(method, node, arguments)) is not None:
                self._replace(method, node, results, known)

    def _evaluate(self, method: Method, node: Node, arguments: list[Any]) -> list[Any] | None:
        selection = SELECTIONS.get(node.kind())
        makes_tensors = not selection and any(holds(value.type(), {"TensorType"}) for value in node.outputs())
        if not (selection or _is_pure(node)) or (makes_tensors and not self._may_compute(method, node)):
            return None
        try:
            results = selection(node, *arguments) if selection else as_function(node)(*arguments)
        except Exception:
            return None  # the source fails here too, and should go on doing so if a call gets this far
        types = [value.type() for value in node.outputs()]
        if len(results) != len(types) or any(why_not_literal(*pair) for pair in zip(results, types, strict=True)):
            return None
        if not makes_tensors:
            return results
        read = collections.Counter(map(storage_key, tensors_of(arguments)))
        released = [each for each in tensors_of(arguments) if self._uses[storage_key(each)] <= read[storage_key(each)]]
        if not is_worth_folding(results, released, self._max_growth or 0):
            return None
        results = [compact(each) if isinstance(each, torch.Tensor) else each for each in results]
        self._uses.subtract(read)
        for result, value in zip(results, node.outputs(), strict=True):
            self._uses.update(dict.fromkeys(map(storage_key, tensors_of(result)), len(value.uses())))
        return results

    def _may_compute(self, method: Method, node: Node) -> bool:
        return self._max_growth is not None and not any(self._effects.escapes(method, each) for each in node.outputs())

    def _replace(self, method: Method, node: Node, results: list[Any], known: dict[int, Any]) -> None:
        with method.graph.insert_point_guard(node):
            for output, result in zip(node.outputs(), results, strict=True):
                if _fits(result, output):
                    literal = insert_literal(method.graph, result, output.type())
                    output.replaceAllUsesWith(literal)
                    known[literal.unique()] = result
        if not node.hasUses():
            node.destroy()
            self.replaced += 1


def _fits(result: Any, output: Value) -> bool:
    """A branch that is never taken may narrow None to another type."""
    return result is not None or output.type().kind() in ("NoneType", "OptionalType", "UnionType", "AnyType")


def _is_pure(node: Node) -> bool:
    """An operator without arguments or results is there for its surroundings: `is_grad_enabled`, `manual_seed`."""
    kind, schema = node.kind(), schema_of(node)
    if schema is None or schema.is_mutable or not (kind.startswith("aten::") or kind in PURE_PRIMITIVES):
        return False
    asks_surroundings = not node.inputsSize() or "autocast" in kind or not schema.returns
    return not (asks_surroundings or node.isNondeterministic() or is_uninitialised(kind))


def remove_dead_nodes(method: Method) -> None:
    """Also drop helper objects that are built and filled but never read, which torch takes for effects."""
    _torch.remove_dead_nodes(method.graph)
    for node in reversed([node for node in walk(method.graph) if node.kind() == "prim::CreateObject"]):
        uses = node.output().uses()
        if all(use.user.kind() == "prim::SetAttr" and use.offset == 0 for use in uses):
            for use in uses:
                use.user.destroy()
            node.destroy()
    _torch.remove_dead_nodes(method.graph)
