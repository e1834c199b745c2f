"""A loaded module as a tree of plain Python objects."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from freezecli.base.errors import check_nesting
from freezecli.base.names import join
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Graph, Module, Type, Value
from freezecli.formats.torchscript.archive import Archive
from freezecli.formats.torchscript.graph import add_node, graph_taking, holds, plain_class_name
from freezecli.passes.memory import tensors_in

# Python cannot be handed these without their classes.
NEED_CLASSES = {"ClassType", "EnumType", "InterfaceType"}
Access = Callable[[Graph, Value], Value]


@dataclass(frozen=True)
class Member:
    """A member of an enum."""

    name: str
    value: Any


@dataclass(eq=False)
class Slot:
    """One attribute of a module or helper object."""

    path: str
    type: Type
    kind: str  # "parameter", "buffer" or "attribute"
    value: Any

    @property
    def module(self) -> "Holder | None":
        return self.value if isinstance(self.value, Holder) and self.value.handle is not None else None


@dataclass(eq=False)
class Holder:
    """A module, or an instance of a TorchScript class, which has no handle."""

    path: str
    type: Type
    handle: Module | None
    slots: dict[str, Slot] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return plain_class_name(self.type.qualified_name())

    def modules(self, path: str = "") -> Iterator[tuple[str, "Holder"]]:
        """This module and all below it. One that is shared comes once for each of its paths."""
        yield path, self
        for name, slot in self.slots.items():
            if slot.module:
                yield from slot.module.modules(join(path, name))

    def attributes(self) -> Iterator[tuple[str, Slot]]:
        """The slots of this module and all below it, other than those that hold modules."""
        for path, holder in self.modules():
            yield from ((join(path, name), slot) for name, slot in holder.slots.items() if not slot.module)


def tensors_of(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in a slot's value, inside containers and helper objects too."""
    if isinstance(value, Holder):
        value = [slot.value for slot in value.slots.values()]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            yield from tensors_of(part)
    else:
        yield from tensors_in(value)


def read_tree(module: Module, archive: Archive) -> Holder:
    return _Reader(archive).module(module, "")


def holders_in(graph: Graph, owner: Holder) -> dict[int, Holder]:
    """The module behind each value that is `self` or a chain of attributes from it, by the value's id."""
    holders = {next(graph.inputs()).unique(): owner}
    for node in graph.findAllNodes("prim::GetAttr"):
        if (slot := slot_at(node, holders)) and slot.module:
            holders[node.output().unique()] = slot.module
    return holders


def slot_at(node: _torch.Node, holders: dict[int, Holder]) -> Slot | None:
    """The module attribute that a node reads or assigns."""
    if node.kind() not in ("prim::GetAttr", "prim::SetAttr"):
        return None
    holder = holders.get(node.inputsAt(0).unique())
    return holder.slots[node.s("name")] if holder else None


class _Reader:
    def __init__(self, archive: Archive) -> None:
        self._declarations = archive.declarations
        self._seen: dict[int, Holder] = {}

    def module(self, handle: Module, path: str) -> Holder:
        if hash(handle) in self._seen:
            return self._seen[hash(handle)]
        check_nesting(path)
        holder = self._seen[hash(handle)] = Holder(path, _torch.type_of(handle), handle)
        declaration = self._declarations[holder.type.qualified_name()]
        holder.constants = declaration.constants
        for name, slot_type in zip(declaration.fields, holder.type.containedTypes(), strict=True):
            if holds(slot_type, NEED_CLASSES) and not self._is_module_type(slot_type):
                value = self._value(handle, _attribute(name, slot_type), slot_type, join(path, name))
            else:
                value = handle.getattr(name)
                value = self.module(value, join(path, name)) if _torch.is_module(value) else value
            holder.slots[name] = Slot(join(path, name), slot_type, declaration.kinds.get(name, "attribute"), value)
        return holder

    def _is_module_type(self, script_type: Type) -> bool:
        declaration = self._declarations.get(script_type.annotation_str)
        return declaration is not None and declaration.base in ("Module", "ModuleInterface")

    def _value(self, handle: Module, access: Access, script_type: Type, path: str) -> Any:
        """Take a value apart inside TorchScript, down to parts that Python can hold."""

        def fetch(finish: Access = lambda _, value: value) -> Any:
            graph, [root] = graph_taking([_torch.type_of(handle)])
            graph.registerOutput(finish(graph, access(graph, root)))
            return _torch.as_callable(graph)(handle)

        def part(step: Access, part_type: Type, key: object) -> Any:
            return self._value(handle, lambda g, root: step(g, access(g, root)), part_type, join(path, str(key)))

        def item(kind: str, key: object, item_type: Type) -> Any:
            return part(lambda g, value: add_node(g, kind, [value, g.insertConstant(key)], item_type), item_type, key)

        kind, parts = script_type.kind(), script_type.containedTypes()
        if kind == "ClassType" and (declaration := self._declarations.get(script_type.qualified_name())):
            holder = Holder(path, script_type, None)
            for name, field_type in zip(declaration.fields, parts, strict=True):
                value = part(_attribute(name, field_type), field_type, name)
                holder.slots[name] = Slot(join(path, name), field_type, "attribute", value)
            return holder
        if kind == "EnumType":
            return read_member(fetch, script_type)
        if not holds(script_type, NEED_CLASSES) or kind == "ClassType":
            return fetch()
        if kind == "OptionalType":
            if fetch(lambda g, value: g.insert("aten::__is__", [value, g.insertConstant(None)])):
                return None
            cast = "prim::unchecked_cast"
            return self._value(handle, lambda g, root: add_node(g, cast, [access(g, root)], parts[0]), parts[0], path)
        if kind == "TupleType":
            return tuple(item("prim::TupleIndex", index, each) for index, each in enumerate(parts))
        if kind == "ListType":
            length = fetch(lambda g, value: g.insert("aten::len", [value]))
            return [item("aten::__getitem__", index, parts[0]) for index in range(length)]
        if kind == "DictType":
            keys = fetch(lambda g, value: g.insert("aten::keys", [value]))
            return {key: item("aten::__getitem__", key, parts[1]) for key in keys}
        return Opaque(script_type.annotation_str)


@dataclass(frozen=True)
class Opaque:
    """A value that can be carried over but not looked into."""

    type_name: str


def _attribute(name: str, script_type: Type) -> Access:
    return lambda graph, root: add_node(graph, "prim::GetAttr", [root], script_type, name)


def read_member(fetch: Callable[[Access], Any], enum_type: Type) -> Member:
    name = fetch(lambda graph, value: add_node(graph, "prim::EnumName", [value], _torch.STRING))
    value = fetch(lambda graph, value: add_node(graph, "prim::EnumValue", [value], enum_type.containedTypes()[0]))
    return Member(name, value)
