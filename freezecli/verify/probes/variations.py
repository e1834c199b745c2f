"""Samples of the given shapes with other values."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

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
        if not isinstance(value, Tensor) or not value.dim():
            continue
        levels = mask_levels(value)
        if levels is None:
            continue
        own_uses = uses.by_input.get(name, set())
        only_biases = Use.BIASES in own_uses and Use.SELECTS not in own_uses
        is_additive = levels[1] < 0
        if only_biases and value.is_floating_point() and not value.any():
            # An additive mask that hides nothing so far.
            masks[name] = (0.0, torch.finfo(value.dtype).min)
        elif value.dtype is torch.bool or is_additive or (len(sample) > 1 and _has_a_masks_uses(value, own_uses, uses)):
            masks[name] = levels
    return masks


def _has_a_masks_uses(value: Tensor, own: set[Use], uses: Uses) -> bool:
    if not uses.is_known:
        return bool(value.any())
    return Use.INDEXES not in own and bool(own & {Use.SELECTS, Use.SCALES, Use.BIASES})


def padded(sample: Sample, masks: Masks) -> Iterator[tuple[str, Sample]]:
    """Samples with padding in their masks. Left padding under one polarity is right padding under the other."""
    if not masks:
        return
    starting = {name: _padding(sample[name], zero, other) for name, (zero, other) in masks.items()}
    yield "masks whose rows start with zeros", sample | starting
    ending = {name: _padding(sample[name], other, zero) for name, (zero, other) in masks.items()}
    yield "masks whose rows end with zeros", sample | ending


def _padding(mask: Tensor, first: float, second: float) -> Tensor:
    """Rows that change from one value to the other, each in another place, and so are never wholly hidden."""
    axis = max((axis for axis, size in enumerate(mask.shape) if size > 1), default=0)
    length = mask.shape[axis]
    rows = 1
    if axis > 0:
        rows = mask.shape[0]
    shifts = torch.arange(rows) * max(1, length // 3)
    places = (length // 2 - 1 + shifts) % max(length - 1, 1) + 1
    is_before = torch.arange(length) < places[:, None]
    shape = [rows] + [1] * (mask.dim() - 1)
    shape[axis] = length
    return torch.full_like(mask, second).masked_fill(is_before.reshape(shape), first)


def other_values(sample: Sample, masks: Masks) -> Sample:
    """New values like the given ones."""
    varied = dict(sample)
    for name, value in sample.items():
        if isinstance(value, Tensor) and name not in masks and value.numel():
            drawn = drawn_like(value, value.shape, generator_for(f"{name} again"))
            varied[name] = in_order_of(value, drawn)
    return varied


def other_signs(sample: Sample, masks: Masks) -> Sample:
    """Noise on both sides of zero: a constant or a positive example leaves half of most operators unseen."""
    varied = dict(sample)
    for name in _floats(sample, masks):
        value = sample[name]
        largest = float(value.nan_to_num(0, 0, 0).abs().max()) or 1.0
        noise = torch.randn(value.shape, generator=generator_for(f"{name} signs"), dtype=torch.float64)
        varied[name] = in_order_of(value, (noise * largest / 2).to(value.dtype))
    return varied


def other_magnitudes(sample: Sample, masks: Masks) -> Iterator[tuple[Kind, str, Sample]]:
    """Zeros, and the floats scaled down and up. Integers are zeroed only where there are no floats."""
    floats = _floats(sample, masks)
    zeros = {name: torch.zeros_like(sample[name]) for name in floats or _numbers(sample, masks)}
    yield Kind.ZEROS, "zeros", sample | zeros
    for kind, factor in FACTORS:
        scaled = {name: sample[name] * factor for name in floats}
        yield kind, f"values times {factor:g}", sample | scaled


def large_integers(sample: Sample, masks: Masks, uses: Uses) -> Sample:
    """Counts and times beyond what float32 can hold. Indices keep their values, since they have a range."""
    varied = dict(sample)
    if not uses.is_known:
        return varied
    for name in _numbers(sample, masks):
        value = sample[name]
        is_index = Use.INDEXES in uses.by_input.get(name, ())
        if value.dtype is torch.int64 and not is_index and int(value.abs().max()) < INTEGER_FACTOR:
            varied[name] = value * INTEGER_FACTOR
    return varied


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
        label = f"values between {low} and {high}"
        drawn = {name: _uniform(name, sample[name], low, high) for name in floats}
        yield label, sample | drawn
        if 1 < len(floats) <= MOST_VARIED_ALONE:
            for name in floats:
                yield f"{label} for '{name}'", sample | {name: drawn[name]}
    yield from padded(sample, masks)
    integers = [name for name in _numbers(sample, masks) if name not in floats]
    for stop in (2, 10, 100):
        drawn = {name: _uniform(name, sample[name], 0, stop) for name in integers}
        yield f"integers below {stop}", sample | drawn


def _uniform(name: str, like: Tensor, low: float, high: float) -> Tensor:
    fractions = torch.rand(like.shape, generator=generator_for(name))
    return (low + (high - low) * fractions).to(like.dtype)


def _is_numbers(value: object) -> bool:
    return isinstance(value, Tensor) and is_ordinary(value) and value.numel() > 0


def _numbers(sample: Sample, masks: Masks) -> list[str]:
    """The inputs that hold real numbers and are no masks."""
    return [name for name, value in sample.items() if _is_numbers(value) and name not in masks]


def _floats(sample: Sample, masks: Masks) -> list[str]:
    return [name for name in _numbers(sample, masks) if sample[name].is_floating_point()]
