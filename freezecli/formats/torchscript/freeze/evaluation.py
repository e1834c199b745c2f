"""Replace attribute reads by their values, and compute what then depends on constants alone."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Node, Value
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.literals import insert_literal, why_not_literal
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import inputs_of, outputs_of, walk
from freezecli.formats.torchscript.tree import Slot, slot_at
from freezecli.passes.effects import is_uninitialised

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


def propagate(methods: Sequence[Method], effects: Effects, slots: Collection[Slot]) -> int:
    """Fold these attributes, and all that then follows without computing a tensor. Returns how many nodes went."""
    replaced = 0
    for method in methods:
        holders = method.holders
        known: dict[int, Any] = {}
        for node in walk(method.graph):
            slot = slot_at(node, holders)
            results = None
            if slot and slot in slots and node.kind() == "prim::GetAttr":
                results = [slot.value]
            elif not slot and not makes_tensors(node):
                results = evaluate(method, node, effects, known)
            if results is not None and not is_structure(node):
                replaced += replace(method, node, results, known)
        _torch.resolve_constant_branches(method.graph)
    return replaced


def is_structure(node: Node) -> bool:
    """A constant, or a container being built: known if its parts are, and never worth replacing."""
    return node.kind() == "prim::Constant" or node.kind() in CONSTRUCTIONS


def makes_tensors(node: Node) -> bool:
    is_computation = node.kind() not in SELECTIONS and not is_structure(node)
    return is_computation and any(graphs.holds(value.type(), {"TensorType"}) for value in outputs_of(node))


def evaluate(method: Method, node: Node, effects: Effects, known: dict[int, Any]) -> list[Any] | None:
    """A node's results if they are the same in every call, which are then added to `known`."""
    arguments = [known.get(value.unique(), graphs.Unknown) for value in inputs_of(node)]
    if any(each is graphs.Unknown for each in arguments):
        return None
    if not (is_structure(node) or node.kind() in SELECTIONS or _is_pure(node)):
        return None
    if any(effects.is_written(method, value) for value in outputs_of(node)):
        return None
    try:
        results = _run(node, arguments)
        pairs = list(zip(results, outputs_of(node), strict=True))
    except Exception:  # whatever the operator raises; the node then stays in the graph, unfolded
        return None  # the source fails here too, and should go on doing so if a call gets this far
    if any(why_not_literal(result, value.type()) for result, value in pairs):
        return None
    known.update({value.unique(): result for result, value in pairs})
    return results


def _run(node: Node, arguments: list[Any]) -> list[Any]:
    kind = node.kind()
    if kind == "prim::Constant":
        return [graphs.constant_of(node.output())]
    if kind in CONSTRUCTIONS:
        return [CONSTRUCTIONS[kind](arguments)]
    if kind in SELECTIONS:
        return SELECTIONS[kind](node, *arguments)
    return graphs.as_function(node)(*arguments)


def replace(method: Method, node: Node, results: list[Any], known: dict[int, Any]) -> bool:
    """Put literals in the place of a node's results. Returns whether the node could then be removed."""
    with method.graph.insert_point_guard(node):
        for output, result in zip(outputs_of(node), results, strict=True):
            if _fits(result, output):
                literal = insert_literal(method.graph, result, output.type())
                output.replaceAllUsesWith(literal)
                known[literal.unique()] = result
    if node.hasUses():
        return False
    node.destroy()
    return True


def copy_returned_constants(methods: Sequence[Method]) -> None:
    """Copy each result that is a constant, or that torch folds to one on loading: the caller may overwrite it.

    torch would fold a `clone` as well, but it leaves alone a tensor that is written to.
    """
    effects = Effects(methods)
    for method in methods:
        constant: set[int] = set()
        for node in walk(method.graph):
            is_plain = is_structure(node) or _is_pure(node)
            if not is_plain or any(value.unique() not in constant for value in inputs_of(node)):
                continue
            for value in outputs_of(node):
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


def _fits(result: object, output: Value) -> bool:
    """Whether a result has the output's type. A branch that is never taken may narrow None to another type."""
    return result is not None or output.type().kind() in ("NoneType", "OptionalType", "UnionType", "AnyType")


def _is_pure(node: Node) -> bool:
    """Whether the arguments alone decide what a node does. Not so for `is_grad_enabled` or `manual_seed`."""
    kind, schema = node.kind(), graphs.schema_of(node)
    if schema is None or schema.is_mutable or not (kind.startswith("aten::") or kind in PURE_PRIMITIVES):
        return False
    asks_surroundings = not node.inputsSize() or "autocast" in kind or not schema.returns
    return not (asks_surroundings or node.isNondeterministic() or is_uninitialised(kind))


def remove_dead_nodes(method: Method) -> None:
    """Remove what nothing reads, even helper objects that are built and filled, which torch takes for effects."""
    _torch.remove_dead_nodes(method.graph)
    for node in reversed([node for node in walk(method.graph) if node.kind() == "prim::CreateObject"]):
        uses = node.output().uses()
        if all(use.user.kind() == "prim::SetAttr" and use.offset == 0 for use in uses):
            for use in uses:
                use.user.destroy()
            node.destroy()
    _torch.remove_dead_nodes(method.graph)
