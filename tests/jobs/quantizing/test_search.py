"""Which layers are widened: for a gate, and within a budget of bytes."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import freezecli
from freezecli.core.examples import Batches
from freezecli.jobs.quantizing.harms import estimate_harms
from freezecli.jobs.quantizing.search import enough_to_calibrate
from tests.jobs.quantizing.test_quantizing import cosine, quantized
from tests.support import rand

FREE = {0: "batch"}


class Branches(nn.Module):
    """Layers of one size, of which `loud` adds most to the result."""

    def __init__(self):
        super().__init__()
        self.quiet = nn.Linear(128, 256)
        self.loud = nn.Linear(128, 256)
        self.middling = nn.Linear(128, 256)
        self.kept = nn.Linear(128, 256)
        self.table = nn.Parameter(rand(8, 256))

    def forward(self, x):
        return (
            self.quiet(x) / 3
            + 4 * self.loud(x).tanh()
            + self.middling(x)
            + self.kept(x)
            + (x[:, :1, None] * self.table).amax(1)
        )


def test_max_size_is_spent_on_the_layers_that_gain_most():
    model = Branches()
    options = {"runtime": "onnxruntime", "keep_float32": ["kept"]}
    narrow = quantized(model, rand(32, 128), "int4", FREE, **options).quantization
    limit = narrow.bytes + 25_000

    record = quantized(model, rand(32, 128), "int4", FREE, gates={"max_size": limit}, **options).quantization

    assert (narrow.wider, [(wider.module, wider.form) for wider in record.wider]) == ([], [("loud", "int8 in blocks")])
    assert record.bytes <= limit and record.outputs[0].error < narrow.outputs[0].error / 2
    assert {left.weight: left.reason for left in record.left_in_float} == {
        "kept.weight": "--keep-float32 names it",
        "table": "no integer form suits its use in Mul",
    }


def test_standard_int4_is_widened_until_the_gate_holds():
    model = Branches()

    report = quantized(model, rand(32, 128), "int4", FREE, gates={"min_cosine": 0.9995})

    assert report.quantization.wider[0].module == "loud" and report.quantization.layers["int4"]
    assert cosine(model, rand(50, 128, seed=4)) > 0.9995


@pytest.mark.slow
def test_a_gate_is_not_met_by_going_over_max_size():
    with pytest.raises(freezecli.VerificationError, match="gate min_cosine failed: within max_size"):
        quantized(Branches(), rand(32, 128), "int4", FREE, gates={"min_cosine": 0.99999, "max_size": "110KB"})

    assert not Path("model.onnx").exists()


def test_many_layers_harms_are_found_in_few_runs():
    class Named(SimpleNamespace):
        __hash__ = object.__hash__

    roles = {"query": 1, "value": 30, "up": 4, "down": 9}
    errors = {}
    truth = {}
    for depth in range(32):
        for role, weight in roles.items():
            layer = Named(name=f"blocks.{depth}.{role}", shape=(8, 8))
            errors[layer] = 1 + (depth + weight) % 3
            truth[layer] = errors[layer] * weight * (10 if depth < 4 else 1)
    runs = []

    def measure(groups):
        runs.extend(groups)
        return [sum(truth[layer] for layer in group) for group in groups]

    assert list(estimate_harms(errors, measure).values()) == pytest.approx(list(truth.values()), rel=0.01)
    assert len(runs) == 20


def test_a_large_model_calibrates_on_fewer_tokens_but_on_all_pictures():
    texts = Batches.of([{"attention_mask": torch.ones(4, 256)}] * 40)
    pictures = Batches.of([{"image": torch.ones(4, 3, 8, 8)}] * 40)

    cases = [(texts, "int4", 10**9), (texts, "int8-static", 10**9), (texts, "int4", 10**6), (pictures, "int4", 10**9)]

    assert [len(enough_to_calibrate(*case)) for case in cases] == [4, 16, 40, 40]
