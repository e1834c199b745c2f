"""Draw values like those of a given tensor."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# An additive mask hides a position with this or less.
HIDDEN = -1e4
MOST_VALUES_CONSULTED = 1 << 12
# More values repeat these. Since it is a prime, the rows of a tensor still differ.
MOST_VALUES_DRAWN = 524_287
COMPARABLE_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def mask_levels(tensor: Tensor) -> tuple[float, float] | None:
    """The two values that a tensor would have as a mask, if it has no others."""
    if tensor.dtype is torch.bool:
        return 0, 1
    if not (is_ordinary(tensor) and tensor.numel()):
        return None
    first = tensor[(0,) * tensor.dim()].item()
    if first not in (0, 1) and not first <= HIDDEN:
        return None
    others = tensor[tensor != 0]
    if bool((others == 1).all()):
        return 0, 1
    if tensor.is_floating_point() and bool((others <= HIDDEN).all()) and bool((others == others[0]).all()):
        return 0, float(others[0])
    return None


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it holds real numbers of a type that torch can sort and compare."""
    is_float = tensor.is_floating_point() and tensor.element_size() > 1
    return tensor.layout is torch.strided and (is_float or tensor.dtype in COMPARABLE_INTEGERS)


def stretched(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Each position takes the nearest of the given ones, so that padding stays on its side."""
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, (2 * torch.arange(new) + 1) * old // max(2 * new, 1))
    return tensor


def drawn_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """New values within the range of the tensor's own, which is the only range known to be valid."""
    if tensor.is_complex():
        parts = [drawn_like(part, shape, generator) for part in (tensor.real, tensor.imag)]
        return torch.complex(*parts)
    if not is_ordinary(tensor):
        return stretched(tensor, shape).clone()
    if tensor.is_floating_point():
        return _floats_like(tensor, shape, generator)
    return _integers_like(tensor, shape, generator)


def _integers_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    low = int(tensor.min())
    high = int(tensor.max())
    count = math.prod(shape)
    if 1 < count <= tensor.numel() == len(tensor.unique()) and high - low < 4 * tensor.numel():
        # Distinct indices may have to stay so: where two write to one place, either may win.
        distinct = torch.randperm(high - low + 1, generator=generator)[:count] + low
        return distinct.reshape(*shape).to(tensor.dtype)
    if low == high:
        return torch.full(tuple(shape), low, dtype=tensor.dtype)
    stop = min(high + 1, torch.iinfo(torch.int64).max)
    return torch.randint(low, stop, tuple(shape), generator=generator).to(tensor.dtype)


def _floats_like(tensor: Tensor, shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Points between neighbours among the sorted values, which gives their distribution without their ties."""
    count = math.prod(shape)
    if count > MOST_VALUES_DRAWN:
        drawn = _floats_like(tensor, [MOST_VALUES_DRAWN], generator)
        return drawn.repeat(count // MOST_VALUES_DRAWN + 1)[:count].reshape(tuple(shape))
    odd_step = max(1, tensor.numel() // MOST_VALUES_CONSULTED) | 1
    seen = tensor.detach().flatten()[::odd_step].double()
    seen = seen[seen.isfinite()].unique()
    fractions = torch.rand(tuple(shape), generator=generator, dtype=torch.float64)
    if len(seen) < 2:
        if not seen.any():
            return fractions.to(tensor.dtype)
        # Between the only value and its half.
        return (float(seen[0]) * (1 + fractions) / 2).to(tensor.dtype)
    places = fractions * (len(seen) - 1)
    below = places.long()
    return torch.lerp(seen[below], seen[below + 1], places - below).to(tensor.dtype)


def in_order_of(given: Tensor, new: Tensor) -> Tensor:
    """Sort new values if the given ones are sorted: offsets and boundaries mean nothing otherwise."""
    if not (is_ordinary(given) and given.dim() and given.shape[-1] > 1 and new.numel()):
        return new
    if not bool((given[..., 1:] >= given[..., :-1]).all()):
        return new
    new = new.sort().values
    if not new.is_floating_point():
        new[..., 0] = given.min()
    return new
