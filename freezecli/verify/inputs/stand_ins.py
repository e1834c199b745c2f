"""Make up a sample that a model accepts as it does the user's, for a file that must hold an example.

Of the user's values, it shows only their kind: a mask, distinct or sorted indices, no negative numbers. Their order of
magnitude is consulted only to keep indices in range, and where the model rejects all else.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from freezecli.core.model import Results, Runner, Sample
from freezecli.verify.inputs.samples import generate, generator_for
from freezecli.verify.inputs.values import HIDDEN, is_ordinary, mask_levels
from freezecli.verify.plan import Call
from freezecli.verify.recording import Recorder

# Integers stay below the largest of these that the user's reach.
INTEGER_LIMITS = (256, 32, 8, 4, 2)
SMALL_NUMBERS = (2, 1, 3, 0)


@dataclass(frozen=True)
class StandIn:
    sample: Sample
    # The inputs for which the model accepted nothing that was tried.
    rejected: list[str]


def stand_in_for(real: Sample, free_numbers: Collection[str], runner: Runner) -> StandIn:
    """Replace each tensor, and the named integers. Other numbers are fixed in the file, and stay."""
    names = [name for name, value in real.items() if isinstance(value, Tensor) or name in free_numbers]
    accepts = _judge(real, runner)
    likeliest = {name: next(_candidates(name, real[name])) for name in names}
    if accepts(real | likeliest):
        return StandIn(real | likeliest, [])
    # One at a time, so that the others are known to be acceptable.
    sample = dict(real)
    rejected = []
    for name in names:
        for candidate in _candidates(name, real[name]):
            if accepts(sample | {name: candidate}):
                sample[name] = candidate
                break
        else:
            rejected.append(name)
    for name in rejected:
        sample[name] = likeliest[name]
    return StandIn(sample, rejected)


def _judge(real: Sample, runner: Runner) -> Callable[[Sample], bool]:
    """A test for samples: one must run, and give finite results wherever the real one does."""
    recorder = Recorder(runner)
    given = Call("forward", real, "the given input")
    recorder.uses(given)  # from here on, a loop that would not end is stopped
    recorder.make(given)
    must_be_finite = _finite_results(recorder.answers.pop(given).results)

    def accepts(sample: Sample) -> bool:
        call = Call("forward", sample, "a made-up example")
        return recorder.attempt(call) and must_be_finite <= _finite_results(recorder.answers.pop(call).results)

    return accepts


def _finite_results(results: Results) -> set[str]:
    names = set()
    for name, value in results.values.items():
        if isinstance(value, Tensor) and is_ordinary(value) and value.isfinite().all():
            names.add(name)
    return names


def _candidates(name: str, real: Tensor | int) -> Iterator[Tensor | int]:
    """Values that could stand in for the real one, the best evidence first."""
    if not isinstance(real, Tensor):
        yield from SMALL_NUMBERS
        yield int(_magnitude(torch.tensor(real)))
        return
    for values in _tensors_like(name, real.detach().cpu()):
        yield torch.empty_like(real).copy_(values)


def _tensors_like(name: str, real: Tensor) -> Iterator[Tensor]:
    if levels := mask_levels(real):
        yield from _masks(name, real, is_additive=levels[1] < 0)
    elif real.is_complex():
        yield generate(name, real.shape, real.dtype)
    elif is_ordinary(real) and real.numel():
        for values in _numbers(name, real):
            yield _sorted_like(real, values)
    yield torch.ones(real.shape)
    yield torch.zeros(real.shape)


def _masks(name: str, real: Tensor, *, is_additive: bool) -> Iterator[Tensor]:
    """Padding at the end of the last row, by either convention."""
    is_padding = torch.zeros(real.shape, dtype=torch.bool)
    if real.dim() and real.shape[-1] > 1 and real.numel():
        is_padding.view(-1)[-1] = True
    if is_additive:
        yield is_padding * HIDDEN
        return
    yield ~is_padding
    yield is_padding
    yield generate(name, real.shape, torch.bool)


def _numbers(name: str, real: Tensor) -> Iterator[Tensor]:
    generator = generator_for(name)
    fractions = torch.rand(real.shape, generator=generator, dtype=torch.float64)
    if real.is_floating_point():
        noise = torch.randn(real.shape, generator=generator)
        if bool((real < 0).any()):
            yield noise
        yield fractions
        yield noise.softmax(-1)
        yield -fractions
    else:
        yield from _integers(real, fractions)
    yield _magnitude(real) * (1 + fractions)
    yield _magnitude(real) * (1 + fractions) / 2


def _integers(real: Tensor, fractions: Tensor) -> Iterator[Tensor]:
    largest = int(real.max())
    # Lengths and divisors must not be 0.
    least = int(int(real.min()) > 0)
    if 1 < real.numel() == len(real.unique()) and least + real.numel() - 1 <= largest:
        # Where two indices write to one place, either may win.
        yield fractions.flatten().argsort().view(real.shape) + least
    for limit in INTEGER_LIMITS:
        if limit - 1 <= largest:
            yield (fractions * (limit - least)).long() + least


def _sorted_like(real: Tensor, values: Tensor) -> Tensor:
    """Sort the values if the real ones are sorted, as offsets and boundaries must be. Offsets also start at 0."""
    if not real.dim() or real.shape[-1] < 2 or not bool((real[..., 1:] >= real[..., :-1]).all()):
        return values
    values = values.sort().values
    if not bool(real[..., 0].any()):
        values[..., 0] = 0
    return values


def _magnitude(real: Tensor) -> float:
    """The power of two below the median, with its sign."""
    median = float(real.double().nan_to_num(0, 0, 0).median())
    return math.copysign(math.ldexp(0.5, math.frexp(median)[1]), median)
