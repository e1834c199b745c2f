"""What the watchers ask about an operator call."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Operator, schema_of

# A call's arguments by name.
Arguments = dict[str, Any]


@functools.cache
def name_of(operator: Operator) -> str:
    """`add` for `aten.add.Tensor` and for `aten.add_.Tensor`."""
    return str(operator.overloadpacket.__name__).removesuffix("_")


@functools.cache
def _argument_names(operator: Operator) -> list[str]:
    schema: Any = schema_of(operator)
    return [argument.name for argument in schema.arguments]


def by_name(operator: Operator, args: tuple[object, ...], kwargs: Arguments) -> Arguments:
    """The arguments that were passed, in the order of the schema."""
    return dict(zip(_argument_names(operator), args, strict=False)) | kwargs


@functools.cache
def written_names(operator: Operator) -> list[str]:
    """The names of the arguments that the operator writes to."""
    schema: Any = schema_of(operator)
    return [argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]


@functools.cache
def is_view(operator: Operator) -> bool:
    return operator.is_view or torch.Tag.inplace_view in operator.tags or name_of(operator) == "_unsafe_view"


@functools.cache
def is_seeded(operator: Operator) -> bool:
    """Whether it draws numbers. Attention and recurrent kernels have the tag for a dropout that is off in eval mode."""
    name = name_of(operator)
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name and "rnn" not in name


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
