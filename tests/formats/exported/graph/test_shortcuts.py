"""The quick shape rules agree with torch's kernels, and leave invalid calls to torch."""

import random

import pytest
import torch

from freezecli.formats.exported.graph.shortcuts import RULES, quick_shape

aten = torch.ops.aten


def calls(draw):
    """Plausible calls, of which a good part are invalid."""

    def about(size):
        return size + (draw.random() < 0.1)

    def some(least, most, count):
        return [draw.randint(least, most) for _ in range(count)]

    rank, groups = draw.randint(1, 2), draw.randint(1, 2)
    x = torch.ones(2, 2 * groups, *some(1, 7, rank))
    channels, last = x.shape[1], x.shape[-1]
    kernel = torch.ones(about(4), about(2), *some(1, 4, rank))
    settings = some(0, 3, rank), some(0, 2, rank), some(1, 2, rank), False, [0] * rank, groups
    yield aten.convolution.default, (x, kernel, draw.choice([None, torch.ones(about(4))]), *settings)
    plain = [aten.conv1d.default, aten.conv2d.default][rank - 1]
    yield plain, (x, kernel, None, *(setting[: draw.randint(1, rank)] for setting in settings[:3]), groups)
    yield aten.linear.default, (x, torch.ones(3, about(last)), torch.ones(about(3)))
    yield aten.pad.default, (x, some(-1, 3, draw.choice([2, 4, 3, 10])))
    yield aten.layer_norm.default, (x, [about(last)], torch.ones(about(last)), None)
    yield aten.batch_norm.default, (x, *(torch.ones(about(channels)) for _ in range(4)), False, 0.1, 1e-5, False)
    yield aten.add.Tensor, (x, draw.choice([2, 1j, x.double(), x[:1], torch.ones(about(last)), x.clone()]))
    yield aten.hardtanh_.default, (draw.choice([x.clone(), x.transpose(0, 1)]), 0.0, 6.0)


@pytest.mark.parametrize("seed", range(4))
def test_a_rule_that_answers_agrees_with_the_kernel(seed):
    draw, answered = random.Random(seed), set()
    for target, args in (call for _ in range(100) for call in calls(draw)):
        if (shape := quick_shape(target, args, {})) is not None:
            result = target(*args)
            assert (list(result.shape), result.dtype, result.is_contiguous()) == (list(shape), torch.float32, True)
            answered.add(RULES[target])

    assert answered == set(RULES.values())
