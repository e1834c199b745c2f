"""Record `x[:k]` and `x[-k:]` for sizes on both sides of `k`.

torch would take the example's side for granted, and the file would reject the other. With the bound held inside the
axis, it has nothing to ask.
"""

from typing import Any

import torch

from freezecli.formats.exported.conditions.gathering import OPEN_END
from freezecli.formats.python.recording import _torch

# What `aten.slice` takes after its tensor, where a call leaves it out: the axis, the start, the end and the step.
DEFAULTS: tuple[Any, ...] = (0, None, None, 1)


def with_bound_inside(call: _torch.Call) -> tuple[Any, ...]:
    """The arguments of a call. Those of a truncation of a free axis get a bound that follows the axis."""
    if call.operator is not torch.ops.aten.slice.Tensor or call.kwargs or call.fake_mode is None:
        return call.args
    tensor, *given = call.args
    axis, start, end, step = [*given, *DEFAULTS[len(given) :]]
    if any(isinstance(each, torch.SymInt) for each in (start, end, step)):
        return call.args
    size = tensor.shape[axis]
    is_open = end is None or end >= OPEN_END
    if not start and not is_open and _may_be_on_either_side(size, end):
        return tensor, axis, 0, torch.sym_min(size, end), step
    if start and is_open and _may_be_on_either_side(size, -start):
        return tensor, axis, size - torch.sym_min(size, -start), end, step
    return call.args


def _may_be_on_either_side(size: Any, count: int) -> bool:
    if count <= 0 or not isinstance(size, torch.SymInt) or size.node.hint is None:
        return False
    is_enough: Any = size >= count
    return _torch.is_undecided(is_enough)
