"""An assertion in a branch or loop fires in the written file, and only where the source reaches it."""

import pytest
import torch
from torch import nn

import freezecli
from tests.support import load, run_job

POSITIVE = torch.full((2, 4), 0.5)
TALL = torch.full((6, 4), 0.5)


class InArm(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            assert bool((x.abs() < 50).all()), "out of range"
            x = x * 2
        return x


class AloneInNestedArm(nn.Module):
    def forward(self, x):
        if x.sum() > 0:  # noqa: SIM102
            if x.max() > 50:
                raise ValueError(f"out of range: {float(x.max())}")
        return x * 2


class InLoop(nn.Module):
    """Without its assertion, the loop would not end on large values."""

    def forward(self, x):
        while x.max() > 0.4:
            assert bool(x.max() < 50), "out of range"
            x = torch.where(x < 50, x / 2, x)
        return x


class SizeInArm(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            assert x.size(0) == 2, "out of range"
        return x * 2


class SizeInArmOnSizes(nn.Module):
    def forward(self, x):
        if x.size(0) > 4:
            assert x.size(0) == 7, "out of range"
        return x * 2


@pytest.mark.parametrize("job", ["convert", "onnx"])
@pytest.mark.parametrize(
    ("cls", "skips", "fails"),
    [
        (InArm, POSITIVE * -200, POSITIVE * 200),
        (AloneInNestedArm, torch.tensor([[60.0, -90, 0, 0]]), POSITIVE * 200),
        (InLoop, POSITIVE * -200, POSITIVE * 200),
        (SizeInArm, -TALL, TALL),
        (SizeInArmOnSizes, TALL[:3], TALL),
    ],
)
def test_a_nested_assertion_fires_only_where_it_is_reached(job, cls, skips, fails):
    output = run_job(job, cls(), "script", POSITIVE, free={0: "batch"}, unseen=[(skips,)]).output

    [condition] = [text for text in output.conditions if not text.startswith("x.d")]
    assert "out of range" in condition or "batch == 7" in condition
    with pytest.raises(Exception, match="requires"):
        load(output.path)(fails)


def test_a_nested_assertion_survives_further_jobs():
    converted = run_job("convert", InArm(), "script", POSITIVE).output.path

    for job in (freezecli.freeze, freezecli.export_onnx):
        with pytest.raises(Exception, match="out of range"):
            load(job(converted).output.path)(POSITIVE * 200)
