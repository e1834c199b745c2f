"""Measuring a lossy file: what is run for it, and what is in memory meanwhile."""

import gc
import weakref

import pytest
import torch
from torch import nn

from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.checks import lossy_metrics
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.search import Search
from freezecli.verify import shelf
from tests.jobs.quantizing.test_quantizing import perceptron, quantized
from tests.support import rand

FREE = {0: "batch"}


class Counting(nn.Module):
    """Its answer depends on how often it has been called."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return self.linear(x) * self.calls


def test_the_source_and_the_file_are_measured_in_turns(monkeypatch):
    loads = []
    alive = []
    measure = lossy_metrics._measure

    def noting(load):
        def noted(owner):
            gc.collect(0)
            alive.append(sum(earlier() is not None for earlier in loads))
            runner = load(owner)
            loads.append(weakref.ref(runner))
            return runner

        return noted

    def measure_with_little_room(staged, examples, _):
        with monkeypatch.context() as patch:
            patch.setattr(shelf, "MOST_BYTES_ON_DISK", 2 * rand(4, 32).nbytes)
            patch.setattr(ScriptSource, "reference", noting(ScriptSource.reference))
            patch.setattr(Staged, "open", noting(Staged.open))
            return measure(staged, examples, [staged.open])

    monkeypatch.setattr(lossy_metrics, "_measure", measure_with_little_room)

    record = quantized(Counting(), rand(64, 32), "int8", FREE, kind="script").quantization

    assert alive == [0, 0, 0, 0]
    assert record.examples.held_out == 16 and 0 < record.outputs[0].error < 0.03


def test_a_file_that_only_just_holds_its_gate_is_made_once(monkeypatch):
    model = perceptron(32, 32, 32)
    bound = quantized(model, rand(32, 32), "int8", FREE).quantization.outputs[0].error_bound
    monkeypatch.setattr(Search, "widen", lambda *_: pytest.fail("it searched"))

    report = quantized(model, rand(32, 32), "int8", FREE, gates={"max_error": 1.01 * bound})

    steps = [step.name for step in report.steps]
    assert report.output.conditions == ["input holds no NaN"]
    assert (steps.count("check_equivalence"), steps.count("check_lossy_metrics")) == (1, 1)
    assert report.quantization.timed_on == "a held-out batch"
