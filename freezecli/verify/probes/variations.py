"""Samples of the given shapes with other values."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from freezecli.core.model import Sample
from freezecli.verify.inputs.samples import generator_for
from freezecli.verify.inputs.values import drawn_like, in_order_of, is_ordinary, mask_levels
from freezecli.verify.plan import Kind
from freezecli.verify.watching.uses import Use, Uses

# For each input that is a mask, its two values.
Masks: TypeAlias = Mapping[str, tuple[float, float]]
# The first large factor saturates sigmoids and overflows exponentials; the second leaves every usual range.
FACTORS = ((Kind.SMALL, 1e-6), (Kind.LARGE, 1e2), (Kind.LARGE, 1e4))
INTEGER_FACTOR = 2**24 + 43
RANGES = ((0, 1), (1, 10), (-1, 0), (-10, 10), (0, 1000), (-1000, 0))
MOST_VARIED_ALONE = 3
MOST_WITH_NAN = 4


def find_masks(sample: Sample, uses: Uses) -> Masks:
    """The inputs that have a mask's values and, as far as can be seen, a mask's uses."""
    masks = {}
    for name, value in sample.items():
        levels = mask_levels(value) if isinstance(value, Tensor) and value.dim() else None
        if levels is None:
            continue
        own = uses.by_input.get(name, set())
        if Use.BIASES in own and value.is_floating_point() and not value.any() and Use.SELECTS not in own:
            masks[name] = (0.0, torch.finfo(value.dtype).min)
        elif value.dtype is torch.bool or levels[1] < 0 or (len(sample) > 1 and _has_a_masks_uses(value, own, uses)):
            masks[name] = levels
    return masks


def _has_a_masks_uses(value: Tensor, own: set[Use], uses: Uses) -> bool:
    if not uses.is_known:
        return bool(value.any())
    return Use.INDEXES not in own and bool(own & {Use.SELECTS, Use.SCALES, Use.BIASES})


def padded(sample: Sample, masks: Masks) -> Iterator[tuple[str, Sample]]:
    """Left padding under one polarity is right padding under the other, so two samples serve both."""
    for side, step in (("start", 1), ("end", -1)):
        new = {name: _padding(sample[name], *levels[::step]) for name, levels in masks.items()}
        if new:
            yield f"masks whose rows {side} with zeros", sample | new


def _padding(mask: Tensor, first: float, second: float) -> Tensor:
    """Rows that change from one value to the other, each in another place, and so are never wholly hidden."""
    axis = max((axis for axis, size in enumerate(mask.shape) if size > 1), default=0)
    length, rows = mask.shape[axis], mask.shape[0] if axis else 1
    places = (length // 2 - 1 + torch.arange(rows) * max(1, length // 3)) % max(length - 1, 1) + 1
    before = torch.arange(length) < places[:, None]
    shape = [rows] + [1] * (mask.dim() - 1)
    shape[axis] = length
    return torch.full_like(mask, second).masked_fill(before.reshape(shape), first)


def other_values(sample: Sample, masks: Masks) -> Sample:
    def drawn(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name in masks or not value.numel():
            return value
        return in_order_of(value, drawn_like(value, value.shape, generator_for(f"{name} again")))

    return {name: drawn(name, value) for name, value in sample.items()}


def other_signs(sample: Sample, masks: Masks) -> Sample:
    """Noise on both sides of zero: a constant or a positive example leaves half of most operators unseen."""

    def noise(name: str, value: Tensor) -> Tensor:
        largest = float(value.nan_to_num(0, 0, 0).abs().max()) or 1.0
        drawn = torch.randn(value.shape, generator=generator_for(f"{name} signs"), dtype=torch.float64)
        return in_order_of(value, (drawn * largest / 2).to(value.dtype))

    return sample | {name: noise(name, sample[name]) for name in _floats(sample, masks)}


def other_magnitudes(sample: Sample, masks: Masks) -> Iterator[tuple[Kind, str, Sample]]:
    floats = _floats(sample, masks)
    zeroed = floats or [name for name, value in sample.items() if _is_numbers(value) and name not in masks]
    yield Kind.ZEROS, "zeros", sample | {name: torch.zeros_like(sample[name]) for name in zeroed}
    for kind, factor in FACTORS:
        yield kind, f"values times {factor:g}", sample | {name: sample[name] * factor for name in floats}


def large_integers(sample: Sample, masks: Masks, uses: Uses) -> Sample:
    """Counts and times beyond what float32 can hold. Indices keep their values, since they have a range."""
    wide = [name for name, value in sample.items() if _is_numbers(value) and value.dtype is torch.int64]
    free = [name for name in wide if name not in masks and Use.INDEXES not in uses.by_input.get(name, ())]
    small = [name for name in free if int(sample[name].abs().max()) < INTEGER_FACTOR]
    return sample | {name: sample[name] * INTEGER_FACTOR for name in small if uses.is_known}


def with_nan(sample: Sample, masks: Masks) -> Iterator[tuple[str, Sample]]:
    """For each float input, its name and the sample with one NaN in it. None for a cache, which has dozens."""
    floats = _floats(sample, masks)
    if len(floats) > MOST_WITH_NAN:
        return
    for name in floats:
        spoilt = sample[name].clone()
        # Inside the tensor, and second along each axis: a kernel that skips NaN may still keep a window's first.
        spoilt[tuple(min(size // 2 | 1, size - 1) for size in spoilt.shape)] = torch.nan
        yield name, sample | {name: spoilt}


def livelier(sample: Sample, masks: Masks) -> Iterator[tuple[str, Sample]]:
    """Samples to try if outputs are empty or NaN: inside the usual domains, and beyond the usual thresholds."""
    floats = _floats(sample, masks)
    yield "positive values", sample | {name: sample[name].abs() for name in floats}
    for low, high in RANGES:
        label, new = (
            f"values between {low} and {high}",
            {name: _uniform(name, sample[name], low, high) for name in floats},
        )
        yield label, sample | new
        for name in floats if 1 < len(floats) <= MOST_VARIED_ALONE else ():
            yield f"{label} for '{name}'", sample | {name: new[name]}
    yield from padded(sample, masks)
    integers = [name for name, value in sample.items() if _is_numbers(value) and name not in [*floats, *masks]]
    for stop in (2, 10, 100):
        yield f"integers below {stop}", sample | {name: _uniform(name, sample[name], 0, stop) for name in integers}


def _uniform(name: str, like: Tensor, low: float, high: float) -> Tensor:
    fractions = torch.rand(like.shape, generator=generator_for(name))
    return (low + (high - low) * fractions).to(like.dtype)


def _is_numbers(value: Any) -> bool:
    return isinstance(value, Tensor) and is_ordinary(value) and value.numel() > 0


def _floats(sample: Sample, masks: Masks) -> list[str]:
    numbers = [name for name, value in sample.items() if _is_numbers(value) and name not in masks]
    return [name for name in numbers if sample[name].is_floating_point()]
