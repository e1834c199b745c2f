"""Part the inputs into those that calibrate a lossy file and those that judge it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.core.model import Inputs, Sample
from freezecli.verify.inputs.values import mask_levels
from freezecli.verify.probes.variations import other_values

HELD_OUT_SHARE = 4  # one in so many
# Calibration holds all the activations of a call at once.
MOST_EXAMPLES_IN_A_CALL = 4

Accepts = Callable[[Sample], bool]


@dataclass(frozen=True)
class Split:
    calibration: list[Sample]
    held_out: list[Sample]
    # Completes "measured on ...".
    description: str
    is_calibration_made_up: bool = False


def split_inputs(inputs: Inputs, accepts: Accepts) -> Split:
    """By file if there are several, and else by example. `accepts` says whether the model takes a sample."""
    samples = inputs.calibration or inputs.samples
    if len(samples) > 1:
        kind = "batches of text" if inputs.calibration else "input files"
        held = max(len(samples) // HELD_OUT_SHARE, 1)
        calibration = [
            part for sample in samples[:-held] for part in _in_calls(sample, range(_count(sample)), accepts) or [sample]
        ]
        return Split(calibration, samples[-held:], f"the last {held} of {len(samples)} {kind}")
    [sample] = samples
    count = _count(sample)
    held = max(count // HELD_OUT_SHARE, 1)
    calibration, held_out = (
        _in_calls(sample, rows, accepts) for rows in (range(count - held), range(count - held, count))
    )
    if calibration and held_out:
        return Split(calibration, held_out, f"the last {held} of {count} examples")
    masks = {name: levels for name, value in sample.items() if _has_axes(value) and (levels := mask_levels(value))}
    made_up = other_values(sample, masks)
    return Split([made_up] if accepts(made_up) else [], [sample], "the only example", is_calibration_made_up=True)


def _has_axes(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _count(sample: Sample) -> int:
    """Examples lie along the first axis of the first input that has several axes."""
    return next((len(value) for value in sample.values() if _has_axes(value) and value.dim() > 1), 0)


def _in_calls(sample: Sample, rows: range, accepts: Accepts) -> list[Sample]:
    """Calls on just these examples. A model with a fixed batch gets them repeated. None if it takes neither."""
    count = _count(sample)

    def picked(indices: Tensor) -> Sample:
        return {
            name: each[indices] if _has_axes(each) and len(each) == count else each for name, each in sample.items()
        }

    if not rows or rows.start < 0:
        return []
    indices = torch.tensor(rows)
    small = [picked(part) for part in indices.split(MOST_EXAMPLES_IN_A_CALL)]
    if accepts(small[0]) and accepts(small[-1]):
        return small
    repeated = picked(indices.repeat(count)[:count])
    return [repeated] if accepts(repeated) else []
