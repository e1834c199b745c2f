"""Let code that reads sizes from a tensor be recorded, by knowing that tensor's values in the example.

A size that is read stays free. A question about it gets the example's answer, and becomes an assertion in the program.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from freezecli.base._torch import pytree, schema_of
from freezecli.formats.python.recording import _torch

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


@contextlib.contextmanager
def values_known(pairs: Iterable[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """`pairs` have a tensor that is being recorded, and its values. What follows from those alone is known too."""
    known = WeakTensorKeyDictionary()
    with _torch.outside_the_recording():
        known.update((recorded, values.clone()) for recorded, values in pairs)

    def real(operand: Any) -> Any:
        if isinstance(operand, _torch.FakeTensor):
            return known.get(operand, operand.constant)
        if isinstance(operand, SYMBOLIC):
            return _torch.value_in_example(operand)
        return operand

    def handle(call: _torch.Call) -> Any:
        operands, structure = pytree.tree_flatten((call.args, call.kwargs))
        values = list(map(real, operands))
        result = call.record(call.operator, call.args)
        if call.operator is torch.ops.aten.slice.Tensor and values[0] is None:
            values[0] = _of_example_shape(operands[0])  # for the length of the result, which torch takes to be new
        if any(value is None and operand is not None for operand, value in zip(operands, values, strict=True)):
            schema = schema_of(call.operator)
            if schema is not None and schema.is_mutable and isinstance(result, Tensor):
                known.pop(result, None)
            return result
        args, kwargs = pytree.tree_unflatten(values, structure)
        with _torch.outside_the_recording():
            answer = call.operator(*args, **kwargs)
        for recorded, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(answer), strict=True):
            if isinstance(recorded, Tensor):
                if not value.is_meta:
                    known[recorded] = value
                sizes = (*recorded.shape, recorded.storage_offset())
                for size, example in zip(sizes, (*value.shape, value.storage_offset()), strict=True):
                    _torch.give_example(size, example)
            else:
                _torch.give_example(recorded, value)
        return result

    with _torch.handling_calls(handle):
        yield


def _of_example_shape(recorded: Tensor) -> Tensor | None:
    shape: list[Any] = [
        _torch.value_in_example(size) if isinstance(size, SYMBOLIC) else size for size in recorded.shape
    ]
    if None in shape:
        return None
    with _torch.outside_the_recording():
        return torch.empty(shape, device="meta")
