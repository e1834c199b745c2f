"""Loops for forms. A short one of known length is written out; any other becomes an ONNX `Loop`.

A step may read only the tensors that it is handed, and takes its sizes from those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.tools import is_fixed, number, table

MOST_WRITTEN_OUT = 4
Step = Callable[..., Sequence[Tensor]]


def over_rows(step: Step, carried: Sequence[Tensor], sequences: Sequence[Tensor], *operands: Tensor) -> list[Tensor]:
    """`step(*carried, *rows, *operands)` gives the next carried values, and then any results to stack."""
    length = sequences[0].shape[0]
    if _torch.is_tracing() and not (is_fixed(length) and 0 < length <= MOST_WRITTEN_OUT):
        return list(_torch.as_scan(step, carried, sequences, operands))
    turns = []
    for index in range(length):
        results = step(*carried, *(each[index] for each in sequences), *operands)
        carried = results[: len(carried)]
        turns.append(results[len(carried) :])
    return [*carried, *(torch.stack(rows) for rows in zip(*turns, strict=True))]


def repeated(count: int, step: Step, carried: Sequence[Tensor], *operands: Tensor) -> list[Tensor]:
    """`step(*carried, turn, *operands)` gives the next carried values. `turn` is a tensor that counts from 0."""
    return over_rows(step, carried, [torch.arange(count, device=carried[0].device)], *operands)


def powers_of_two(most: Any, beside: Tensor) -> Tensor:
    """1, 2, 4 and so on, as far as they do not exceed a size."""
    if is_fixed(most):
        return table((2**bit for bit in range(int(most).bit_length())), torch.int64, beside)
    candidates = table((2**bit for bit in range(63)), torch.int64, beside)
    return candidates.index_select(0, (candidates <= number(most, torch.int64, beside)).nonzero().flatten())


def running(tensors: Sequence[Tensor], axis: int, combine: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
    """Each element combined with all before it, in steps that double in reach. `combine(*earlier, *later)`."""
    axis %= tensors[0].dim()
    along = [-1] + [1] * (tensors[0].dim() - 1 - axis)

    def step(*values: Tensor) -> list[Tensor]:
        *current, reach = values
        earlier = torch.arange(current[0].shape[axis], device=reach.device) - reach
        combined = combine(*(each.index_select(axis, earlier.clamp(min=0)) for each in current), *current)
        return [torch.where((earlier >= 0).reshape(along), *pair) for pair in zip(combined, current, strict=True)]

    reaches = powers_of_two(torch.sym_max(tensors[0].shape[axis] - 1, 0), tensors[0])
    return over_rows(step, tensors, [reaches])
