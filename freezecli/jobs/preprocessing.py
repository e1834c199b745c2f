"""A job's last stage under --preprocess. It is handed the checked file that takes normalized pictures."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.core.model import Inputs, Sample
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.safeguards import NoNanInInput
from freezecli.core.steps import Condition
from freezecli.jobs.checks.staged import Staged
from freezecli.recipe.preprocess_spec import parse_preprocess_spec
from freezecli.verify.inputs.samples import describe

FEWEST_AXES = 3


def raw_pictures(specs: Sequence[str], sample: Sample) -> list[RawPicture]:
    """Raises unless each names a picture among the sample's inputs."""
    pictures: dict[str, RawPicture] = {}
    for spec in map(parse_preprocess_spec, specs):
        if spec.name not in sample:
            hint = f"{did_you_mean(spec.name, list(sample))}Its inputs: {', '.join(sample) or 'none'}."
            raise UsageError(f"the model has no input '{spec.name}' (given by --preprocess)", hint)
        if spec.name in pictures:
            raise UsageError(f"--preprocess names '{spec.name}' twice", "Give it once.")
        value = sample[spec.name]
        [shown] = describe({spec.name: value}, {})
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.dim() >= FEWEST_AXES):
            hint = "It needs floats with channels, height and width. --input describes what the model itself takes."
            raise UsageError(f"--preprocess finds no picture in the input {shown}", hint)
        channels = value.shape[-FEWEST_AXES]
        for key, numbers in (("mean", spec.mean), ("std", spec.std)):
            if len(numbers) not in (1, channels):
                message = f"--preprocess has {len(numbers)} values of {key}, and {shown} has {channels} channels"
                raise UsageError(message, "Give one for each channel, or one for all.")
        pictures[spec.name] = RawPicture(spec, value.dim(), value.dtype)
    return list(pictures.values())


def write_preprocessing(normalized: Staged, path: Path) -> Staged:
    context = normalized.context
    inputs = context.inputs
    draft = normalized.finished
    assert inputs is not None and draft is not None
    normalized.finished = None
    pictures = raw_pictures(normalized.job.recipe.preprocess, inputs.samples[0])
    conditions = normalized.written.conditions
    for picture in pictures:
        draft.take_raw(picture)
        inputs = _raw_inputs(inputs, picture)
        conditions = _raw_conditions(conditions, picture)
    written = dataclasses.replace(draft.write(path), conditions=conditions)
    context = dataclasses.replace(context, inputs=inputs)
    return Staged(normalized.job, context, written, normalized.output, normalized=normalized, raw_pictures=pictures)


def _raw_inputs(inputs: Inputs, picture: RawPicture) -> Inputs:
    name = picture.name
    samples = [sample | {name: picture.nearest_raw(sample[name])} for sample in inputs.samples]
    free_axes = dict(inputs.free_axes)
    if name in free_axes:
        free_axes[name] = {picture.raw_axes[axis]: size for axis, size in free_axes[name].items()}
    return dataclasses.replace(inputs, samples=samples, free_axes=free_axes, real=None)


def _raw_conditions(conditions: Sequence[Condition], picture: RawPicture) -> list[Condition]:
    axis = re.compile(rf"(?<![\w.])({re.escape(picture.name)}\.shape\[)(\d+)")
    # These are about values that the file now makes itself.
    moot = [f"{picture.name}.dtype"]
    if picture.spec.is_uint8:
        moot.append(NoNanInInput(picture.name).text)
    moved = []
    for condition in conditions:
        if not condition.text.startswith(tuple(moot)):
            text = axis.sub(lambda found: f"{found[1]}{picture.raw_axes[int(found[2])]}", condition.text)
            moved.append(dataclasses.replace(condition, text=text))
    return moved
