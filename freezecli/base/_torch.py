"""torch's private names that every format needs. Each format's package has a `_torch.py` for its own."""

import functools
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

__all__ = ["Operator", "Schema", "TreeSpec", "has_kernel", "pytree", "schema_of"]

Operator: TypeAlias = torch._ops.OpOverload
Schema: TypeAlias = Any
TreeSpec: TypeAlias = pytree.TreeSpec


def schema_of(target: object) -> Schema | None:
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


@functools.cache
def _has_kernel(name: str) -> bool:
    return torch._C._dispatch_has_kernel(name)


def has_kernel(schema: Schema) -> bool:
    """Whether this is a tensor operator, and not one of TorchScript's built-ins for lists, strings or numbers."""
    return _has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
