"""Part the real examples into those that calibrate a lossy file and those that judge it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.core.examples import Batch, Batches, rows_in, with_rows
from freezecli.core.model import Sample
from freezecli.data.batching import MOST_EXAMPLES_IN_A_CALL, held_out_count
from freezecli.verify.inputs.values import mask_levels
from freezecli.verify.probes.variations import other_values

Accepts = Callable[[Sample], bool]


@dataclass(frozen=True)
class Split:
    """Both can be gone through any number of times. `core.examples.real_tokens` tells a sample's padding."""

    calibration: Batches
    # Empty if there are no real examples, which only --no-verify allows.
    held_out: Batches
    is_calibration_made_up: bool = False


def split_examples(real: Batches, accepts: Accepts) -> Split:
    """By batch if there are several, and else by row. `accepts` says whether the model takes a sample."""
    wanted = held_out_count(real.examples)
    if len(real) > 1:
        border = len(real) - 1
        while border > 1 and real[border:].examples < wanted:
            border -= 1
        border = real.first_held_out or border
        return Split(in_small_calls(real[:border], accepts), in_small_calls(real[border:], accepts))
    [whole] = real.parts
    border = whole.count - wanted
    calibration = _in_calls(whole, range(border), accepts)
    held_out = _in_calls(whole, range(border, whole.count), accepts)
    if calibration and held_out:
        return Split(Batches(calibration), Batches(held_out))
    made_up = _like(whole.load())
    return Split(Batches.of(filter(accepts, [made_up])), real, is_calibration_made_up=True)


def in_small_calls(batches: Batches, accepts: Accepts) -> Batches:
    parts = []
    for part in batches.parts:
        if part.count > MOST_EXAMPLES_IN_A_CALL:
            parts += _in_calls(part, range(part.count), accepts) or [part]
        else:
            parts.append(part)
    return Batches(parts)


def _like(sample: Sample) -> Sample:
    masks = {}
    for name, value in sample.items():
        if isinstance(value, Tensor) and value.dim() and (levels := mask_levels(value)):
            masks[name] = levels
    return other_values(sample, masks)


def _in_calls(whole: Batch, rows: range, accepts: Accepts) -> list[Batch]:
    """Calls on just these examples. A model with a fixed batch gets them repeated. Empty if it takes neither."""
    size = rows_in(whole.load())
    if not (rows and size):
        return []

    def picked(indices: Tensor, count: int) -> Batch:
        return Batch(functools.partial(_load_rows, whole, indices), count, whole.label)

    indices = torch.tensor(rows)
    small = [picked(part, len(part)) for part in indices.split(MOST_EXAMPLES_IN_A_CALL)]
    if accepts(small[0].load()) and accepts(small[-1].load()):
        return small
    repeated = picked(indices.repeat(size)[:size], len(rows))
    if accepts(repeated.load()):
        return [repeated]
    return []


def _load_rows(whole: Batch, indices: Tensor) -> Sample:
    return with_rows(whole.load(), indices)
