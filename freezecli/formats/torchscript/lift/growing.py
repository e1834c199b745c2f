"""Lists whose length depends on the input. Their elements are held as one tensor, stacked along a new first axis."""

import operator
from typing import Any

from torch import fx

from freezecli.formats.torchscript.lift.builder import NUMBER_DTYPES, Builder, aten
from freezecli.formats.torchscript.lift.values import Appended, CannotLift, fake_of, is_tensor, number_type


class ReadWhileFilled(Exception):
    """A loop's body needs a list that the loop was to fill only on its way out."""


def can_grow(*lists: Any) -> bool:
    if not all(isinstance(each, list) for each in lists):
        return False
    return all(isinstance(item, Appended) or is_tensor(item) or number_type(item) for each in lists for item in each)


def holds_numbers(items: list[Any]) -> bool:
    return any(each.holds_numbers if isinstance(each, Appended) else number_type(each) for each in items)


def stack_of(builder: Builder, items: list[Any]) -> fx.Node:
    parts: list[Any] = [
        each.stacked if isinstance(each, Appended) else builder.call(aten.unsqueeze.default, builder.as_tensor(each), 0)
        for each in items
    ]
    if None in parts:
        raise ReadWhileFilled
    stacked: fx.Node = parts[0] if len(parts) == 1 else builder.call(aten.cat.default, parts)
    return stacked


def gathered(builder: Builder, items: list[Any], like: list[Any]) -> list[Appended]:
    """The list with all its elements in one tensor. If it is empty, the first of `like` shows what they would be."""
    if items:
        return [Appended(stack_of(builder, items), holds_numbers(items))]
    first = like[0]
    if isinstance(first, Appended) and first.stacked is None:
        raise ReadWhileFilled
    if kind := number_type(first):
        return [Appended(builder.call(aten.zeros.default, [0], dtype=NUMBER_DTYPES[kind]), holds_numbers=True)]
    fake = fake_of(first.stacked if isinstance(first, Appended) else first)
    sizes = [builder.find_size(size) for size in fake.shape[isinstance(first, Appended) :]]
    if None in sizes:
        raise CannotLift("a list grows by tensors whose size is not known before the first is added")
    nothing = builder.call(aten.zeros.default, [0, *sizes], dtype=fake.dtype, device=fake.device)
    return [Appended(nothing, holds_numbers(like))]


def operate(builder: Builder, name: str, items: list[Any], arguments: list[Any]) -> Any:
    last = items[-1]
    if name == "__getitem__" and arguments == [-1] and not isinstance(last, Appended):
        return last
    stacked = stack_of(builder, items)
    if name == "len":
        return builder.size(stacked, 0)
    if name == "Bool":
        return builder.call(operator.gt, builder.size(stacked, 0), 0)
    if name in ("__getitem__", "pop"):
        index = builder.tensor_of(arguments[0] if arguments else -1)
        item = builder.call(aten.index.Tensor, stacked, [builder.call(aten.unsqueeze.default, index, 0)])
        item = builder.call(aten.select.int, item, 0, 0)
        if name == "pop":
            _keep_all_but_last(builder, items, stacked, arguments)
        return builder.number_in(item) if holds_numbers(items) else item
    if name == "slice":
        return [Appended(builder.call(aten.slice.Tensor, stacked, 0, *arguments), holds_numbers(items))]
    raise CannotLift(f"`{name}` is not supported on a list whose length depends on the input")


def _keep_all_but_last(builder: Builder, items: list[Any], stacked: fx.Node, arguments: list[Any]) -> None:
    if arguments not in ([], [-1]):
        raise CannotLift("a list whose length depends on the input can `pop` only its last element")
    items[:] = [Appended(builder.call(aten.slice.Tensor, stacked, 0, 0, -1), holds_numbers(items))]
