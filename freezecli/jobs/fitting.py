"""Bring real examples to the sizes that --input has fixed."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.base.errors import UsageError
from freezecli.core.examples import Batch, Batches, real_tokens, rows_in, with_rows
from freezecli.core.model import Inputs, Sample
from freezecli.verify.inputs.samples import describe, fits

TOKENS = "input_ids"


def fitted(sample: Sample, inputs: Inputs) -> Sample:
    """Texts are cut or padded. Any other example must have the sizes already."""
    first = inputs.samples[0]
    if TOKENS in sample and real_tokens(sample) is not None and 1 not in inputs.free_axes.get(TOKENS, {}):
        sample = _with_length(sample, first[TOKENS].shape[1])
    if not fits(sample, first, inputs.free_axes):
        found = " ".join(describe(sample, {})[:4])
        wanted = " ".join(describe(first, inputs.free_axes)[:4])
        hint = "Give the axes that differ a name in --input, or examples of those sizes as input files."
        raise UsageError(f"a real example is {found}, and the file is to take {wanted}", hint)
    return sample


def _with_length(sample: Sample, length: int) -> Sample:
    """The mask is padded with zeros like the rest, and so hides what is added."""
    shape = sample[TOKENS].shape
    result = dict(sample)
    for name, value in sample.items():
        if isinstance(value, Tensor) and value.shape == shape:
            result[name] = functional.pad(value, (0, length - shape[1]))
    return result


def fitted_batches(samples: list[Sample], inputs: Inputs) -> Batches:
    """Also with the number of rows that is fixed, if one is."""
    size = fixed_batch(inputs)
    if size is None:
        return Batches.of(fitted(sample, inputs) for sample in samples)
    parts = []
    for whole in Batches.of(samples).parts:
        for part in in_calls_of(size, whole):
            parts.append(Batch(fitted(part.load(), inputs).copy, part.count))
    return Batches(parts)


def in_calls_of(size: int, whole: Batch) -> list[Batch]:
    """The last call is filled up by repeating its examples."""

    def load(rows: Tensor) -> Sample:
        return with_rows(whole.load(), rows)

    parts = []
    for start in range(0, whole.count, size):
        count = min(size, whole.count - start)
        parts.append(Batch(functools.partial(load, start + torch.arange(size) % count), count, whole.label))
    return parts


def fixed_batch(inputs: Inputs) -> int | None:
    if any(0 in axes for axes in inputs.free_axes.values()):
        return None
    return rows_in(inputs.samples[0]) or None
