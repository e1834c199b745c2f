"""The metrics of lossy files, and their bounds."""

import math

import pytest
import torch

from freezecli.core.examples import Batches
from freezecli.core.results import Results
from freezecli.verify.inputs.holdout import split_examples
from freezecli.verify.metrics import measure
from tests.support import rand


def measured(wanted, found, name="y", at_once=4, **inputs):
    inputs = inputs or {"x": torch.zeros(len(wanted), 1)}
    rows = torch.arange(len(wanted)).split(at_once)
    batches = Batches.of({key: value[own] for key, value in inputs.items()} for own in rows)
    [metrics] = measure(batches, *([Results({name: side[own]}) for own in rows] for side in (wanted, found)))
    return metrics


def test_probabilities_and_labels():
    wanted, found = torch.tensor([[0.5, 0.5], [1.0, 0.0]]), torch.tensor([[0.25, 0.75], [1.0, 0.0]])

    probabilities = measured(wanted, found)
    labels = measured(torch.tensor([1, 2]), torch.tensor([1, 3]))

    assert probabilities.cosine == pytest.approx((2 / math.sqrt(5) + 1) / 2)
    assert probabilities.kl == pytest.approx(math.log(4 / 3) / 4)
    assert (probabilities.top1, labels.top1, labels.error, labels.cosine) == (0.5, 0.5, 0.5, None)
    assert probabilities.is_scores and not measured(wanted + 1, found).is_scores
    assert measured(wanted.log(), wanted.log()).is_scores
    assert measured(wanted, found * math.nan).error > 1e6


@pytest.mark.parametrize("shape", [(12, 30), (6, 50, 700), (6, 5, 9, 9)])
def test_metrics_gathered_in_batches_are_those_of_the_whole(shape):
    wanted, axis = rand(*shape), 1 if len(shape) == 4 else -1
    found = wanted + rand(*shape, seed=2) * torch.linspace(0, 1, shape[-2])[:, None]

    metrics = measured(wanted, found)

    divergence = (wanted.softmax(axis) * (wanted.log_softmax(axis) - found.log_softmax(axis))).sum(axis).mean()
    cosines = torch.cosine_similarity(wanted.flatten(axis), found.flatten(axis), dim=-1)
    pairs = [(wanted, found - wanted)]
    pairs.append([values - values.mean(-1, keepdim=True) for values in pairs[0]])
    error = max((errors.square().mean() / values.var(0).mean()).sqrt() for values, errors in pairs)
    whole = [float(value) for value in (divergence, cosines.mean(), error)]
    assert [metrics.kl, metrics.cosine, metrics.error] == pytest.approx(whole, rel=1e-4)


@pytest.mark.parametrize(
    "offset", [1013, 100 * rand(8, seed=3), 100 * rand(400, 1, seed=3)], ids=["all", "column", "row"]
)
def test_no_offset_hides_an_error(offset):
    wanted = offset + rand(400, 8)

    metrics = measured(wanted, wanted + 0.5 * rand(400, 8, seed=2))

    assert metrics.error == pytest.approx(0.5, rel=0.05)


def test_padding_and_a_cache_are_left_out():
    wanted, mask = rand(4, 6, 8), (torch.arange(6) < torch.tensor([[6], [2], [3], [1]])).long()
    found = torch.where(mask[..., None] == 1, wanted, math.nan)
    results = [Results({"present.score": rand(2, 3), "present.0.key": rand(2, 3)})]

    assert measured(wanted, found, attention_mask=mask).error_bound == 0
    [kept] = measure(Batches.of([{}]), results, results, {"present.0.key"})
    assert kept.name == "present.score"


def test_padding_may_lie_anywhere_and_each_real_token_counts():
    wanted = rand(3, 5, 8)
    mask = torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 0, 0], [1, 0, 0, 1, 1]])

    for row, place in torch.ones_like(mask).nonzero():
        found = wanted.clone()
        found[row, place, 0] += 1

        assert (measured(wanted, found, attention_mask=mask).error > 0) == bool(mask[row, place])


def test_the_bound_covers_the_true_error_and_few_examples_prove_little():
    covered = 0
    for _ in range(100):
        wanted = torch.randn(8, 16)
        covered += measured(wanted, wanted + 0.1 * torch.randn(8, 16)).error_bound >= 0.1

    assert 88 <= covered < 100
    assert measured(rand(2, 5), rand(2, 5)).top1_bound < 0.5 < 0.98 < measured(rand(200, 5), rand(200, 5)).top1_bound


@pytest.mark.parametrize("files", [1, 2, 5])
def test_no_example_both_calibrates_and_judges(files):
    samples = [{"x": rand(6, 3, seed=seed), "rate": 2} for seed in range(files)]

    split = split_examples(Batches.of(samples), lambda sample: len(sample["x"]) == 6)

    seen, held = ({float(row[0]) for call in part for row in call["x"]} for part in (split.calibration, split.held_out))
    assert seen and held and not seen & held
    assert (len(seen), len(held)) == (split.calibration.examples, split.held_out.examples)
    assert len(seen | held) == 6 * files
