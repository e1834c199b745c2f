"""Write a Python value into a graph."""

import math
from typing import Any

import torch

from freezecli.formats.torchscript._torch import Graph, Type, Value
from freezecli.formats.torchscript.graph import add_assignment, add_node
from freezecli.formats.torchscript.tree import Holder


def why_not_literal(value: object, script_type: Type) -> str | None:
    """Why a value would not come back the same from saved TorchScript code; None if it would."""
    script_type = _narrowed(script_type)
    if isinstance(value, float) and (math.isnan(value) or (value == 0 and math.copysign(1, value) < 0)):
        return f"TorchScript code cannot tell {value} apart from other constants"
    if isinstance(value, torch.Tensor):
        return None if value.layout is torch.strided else "a sparse tensor cannot be a TorchScript constant"
    if value is None or isinstance(value, bool | int | float | str | torch.device):
        return None
    if script_type.kind() not in ("ListType", "TupleType", "DictType") and not isinstance(value, Holder):
        return f"a value of type {script_type.annotation_str} cannot be a TorchScript constant"
    return next(filter(None, (why_not_literal(*part) for part in _parts(value, script_type))), None)


def insert_literal(graph: Graph, value: Any, script_type: Type) -> Value:
    """Insert a value. Containers are built anew in each call, so that nothing can change them for the next."""
    if value is None:
        return graph.insertConstant(None).setType(script_type)
    if isinstance(value, torch.Tensor):
        return graph.insertConstant(value.detach()).setType(torch.TensorType.get())
    if not isinstance(value, list | tuple | dict | Holder):
        return graph.insertConstant(value)
    script_type = _narrowed(script_type)
    parts = [insert_literal(graph, *part) for part in _parts(value, script_type)]
    if not isinstance(value, Holder):
        return add_node(graph, f"prim::{script_type.kind().removesuffix('Type')}Construct", parts, script_type)
    instance = add_node(graph, "prim::CreateObject", [], script_type)
    for name, part in zip(value.slots, parts, strict=True):
        add_assignment(graph, instance, name, part)
    return instance


def _narrowed(script_type: Type) -> Type:
    return script_type.containedTypes()[0] if script_type.kind() == "OptionalType" else script_type


def _parts(value: Any, script_type: Type) -> list[tuple[Any, Type]]:
    types = script_type.containedTypes()
    if isinstance(value, Holder):
        return [(slot.value, slot.type) for slot in value.slots.values()]
    if isinstance(value, dict):
        return [part for pair in value.items() for part in zip(pair, types, strict=True)]
    if script_type.kind() == "TupleType":
        return list(zip(value, types, strict=True))
    return list(zip(value, types * len(value), strict=True))
