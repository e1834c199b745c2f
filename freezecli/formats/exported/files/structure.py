"""The containers around a program's flat inputs and outputs, also when their classes are not installed."""

import collections
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from freezecli.base._torch import TreeSpec, pytree
from freezecli.core.results import named_leaves
from freezecli.formats.exported.files import _torch
from freezecli.formats.exported.files.document import Json, containers_in, signatures_in


@dataclass
class StandIn:
    """Takes the place of a class that the model's author registered, so that its name is written back unchanged."""

    children: list[Any]
    context: Any


def register_missing_types(program: Json) -> None:
    fields = program["graph_module"].get("treespec_namedtuple_fields", {})
    for node in (node for signature in signatures_in(program) for node in containers_in(signature)):
        is_namedtuple = node["type"] == "collections.namedtuple"
        name = node["context"] if is_namedtuple else node["type"]
        if name is None or _torch.is_type_registered(name):
            continue
        if is_namedtuple:
            names = fields.get(name, {}).get("field_names") or ["_"] * len(node["children_spec"])
            _torch.register_namedtuple(collections.namedtuple("Fields", names, rename=True), name)
        else:
            _register_stand_in(name)


def _register_stand_in(name: str) -> None:
    cls = type(name.rpartition(".")[2], (StandIn,), {})
    pytree.register_pytree_node(
        cls,
        lambda value: (value.children, value.context),
        lambda children, context: cls(list(children), context),
        serialized_type_name=name,
        to_dumpable_context=lambda context: context,
        from_dumpable_context=lambda context: context,
        flatten_with_keys_fn=_keyed_children,
    )


def _keyed_children(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    names = _field_names(value.context, len(value.children))
    keys: list[Any] = [pytree.GetAttrKey(name) for name in names or ()]
    keys = keys or [pytree.SequenceKey(index) for index in range(len(value.children))]
    return list(zip(keys, value.children, strict=True)), value.context


def _field_names(context: Any, count: int) -> Sequence[Any] | None:
    """Dictionaries keep their keys as context, dataclasses a list that starts with their fields."""
    if isinstance(context, str) and context.startswith("["):
        context = json.loads(context)
    context = getattr(context, "_fields", context)
    if isinstance(context, list) and context and isinstance(context[0], list):
        context = context[0]
    return context if isinstance(context, list | tuple) and len(context) == count else None


def leaf_names(spec: TreeSpec) -> list[str]:
    return [name for name, _ in named_leaves(in_containers(spec, itertools.repeat(None)))]


def in_containers(spec: TreeSpec, leaves: Iterator[Any]) -> Any:
    """Put flat values in lists, tuples and dictionaries that stand for the program's own containers."""
    if spec.is_leaf():
        return next(leaves)
    children = [in_containers(child, leaves) for child in spec.children()]
    names = _field_names(spec.context, len(children))
    if names is not None:
        return dict(zip(names, children, strict=True))
    return tuple(children) if spec.type is tuple else children
