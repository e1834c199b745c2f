"""Operators that make new values: ranges and random draws."""

import math
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.tools import is_integer_dtype, number


def _arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """With a fractional step, `Range` may count one more or fewer than torch, and its errors add up."""
    if not any(isinstance(each, float) and not each.is_integer() for each in (start, end, step)):
        return NotImplemented
    index = torch.arange(math.ceil((end - start) / step), device=placement.get("device"))
    return (index.double() * step + start).to(dtype or torch.float32)


def _linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    """As torch does, it counts from the nearer end. The library needs a fixed number of steps above 1."""
    dtype = dtype or torch.float32
    if dtype.is_complex:
        return NotImplemented
    index = torch.arange(steps, device=placement.get("device"))
    working = torch.float64 if is_integer_dtype(dtype) else torch.promote_types(dtype, torch.float32)
    ends = (each if isinstance(each, Tensor) else number(each, working, index) for each in (start, end))
    first, last = (each.to(dtype).to(working) for each in ends)
    intervals = number(steps - 1, torch.int64, index)
    step = (last - first) / intervals.clamp(min=1)
    is_early = (2 * index < intervals) | (index == 0)
    return torch.where(is_early, first + step * index, last - step * (intervals - index)).to(dtype)


def _bernoulli(chances: Tensor, *, generator: None = None) -> Tensor:
    return (torch.rand_like(chances) < chances).to(chances.dtype)


def _bernoulli_of_number(like: Tensor, chance: float, *, generator: None = None) -> Tensor:
    return (torch.rand_like(like, dtype=torch.float32) < chance).to(like.dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: None = None) -> Any:
    """`Multinomial` puts each draw back. Without that, the draws are the winners of a race of exponential times."""
    if replacement or count == 1:
        return NotImplemented
    return (weights / -torch.rand_like(weights).log()).topk(count).indices


def _dropout(x: Tensor, chance: float, train: bool) -> Any:
    """onnxruntime removes a `Dropout` node even in training mode."""
    if not train or chance == 0:
        return NotImplemented
    return x * (torch.rand_like(x) >= chance) * (1 / (1 - chance) if chance < 1 else 0.0)


FORMS = {
    **dict.fromkeys(("arange.start", "arange.start_step"), _arange),
    "linspace": _linspace,
    "bernoulli.default": _bernoulli,
    "bernoulli.p": _bernoulli_of_number,
    "multinomial": _multinomial,
    "dropout": _dropout,
}
