"""Settings that concern some parts, or the whole."""

from pathlib import Path

import numpy
import onnx
import pytest
import torch

import freezecli
from freezecli.base.errors import VerificationError
from freezecli.jobs.parts import examples
from tests.cli.test_errors import refusal
from tests.formats.python.parts.test_cutting import FLAGS, OPTIONS, write

BOTH = ["encoder", "step"]
METRIC = """
import torch
def closeness(model):
    return -float((model(torch.ones(3, 6)) - torch.load("wanted.pt")).abs().max())
"""


def write_examples(count=64):
    Path("examples").mkdir()
    for seed in range(count // 4):
        numpy.savez(f"examples/{seed}.npz", x=numpy.random.default_rng(seed).normal(size=(4, 6)).astype("float32"))


def has_integer_weights(path):
    small = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    return any(weight.data_type in small and weight.dims for weight in onnx.load(path).graph.initializer)


def test_quantize_maps_parts_to_modes_and_the_whole_is_measured(monkeypatch):
    write(width=64)
    write_examples()
    monkeypatch.setattr(examples, "MOST_KEPT_BYTES", 20_000)

    report = freezecli.export_onnx(
        "net.py:Net", "out/model.onnx", parts=BOTH, quantize="step=int8", data="examples", **OPTIONS
    )

    assert [has_integer_weights(f"out/model.{part}.onnx") for part in BOTH] == [False, True]
    assert [part.precision for part in report.pipeline.parts] == [None, "int8"]
    # Each example leads to three calls, and those that judge the whole calibrate no part.
    assert (report.quantization.examples.held_out, report.pipeline.quantization.examples.held_out) == (48, 16)
    assert 0 < report.pipeline.quantization.outputs[0].error < 0.2
    assert report.verification.status == "passed"


@pytest.mark.slow
def test_parts_are_widened_until_they_hold_the_gate_together():
    write(
        loop="y = self.encoder(x)\nreturn self.step(y) - self.step(y + y.flip(1) / 99)",
        step="return self.linear(history) + self.aside(history) / 1000",
        start="self.step.aside = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))",
        width=64,
    )
    write_examples()

    report = freezecli.export_onnx(
        "net.py:Net", "out/model.onnx", parts="step", quantize="int8", data="examples", **OPTIONS
    )

    assert report.quantization.gates["max_error"] < 0.2
    assert report.pipeline.quantization.outputs[0].error_bound <= 0.2


@pytest.mark.slow
def test_the_metric_scores_the_whole():
    model = write("return self.step(self.encoder(x)[:, None])", width=64)
    write_examples()
    torch.save(model(torch.ones(3, 6)), "wanted.pt")
    Path("scores.py").write_text(METRIC)
    options = OPTIONS | {"parts": BOTH, "metric": "scores:closeness", "gates": {"max_metric_drop": 1e-5}}

    report = freezecli.export_onnx("net.py:Net", "out/model.onnx", **options)

    assert report.metric.source == 0 and -1e-5 < report.metric.output <= 0
    with pytest.raises(VerificationError, match="max_metric_drop"):
        freezecli.export_onnx("net.py:Net", "small/model.onnx", quantize="int8", data="examples", **options)
    assert not list(Path("small").glob("*"))


def test_a_mode_for_a_part_that_there_is_not_is_refused():
    write("return self.encoder(x)")

    assert "Did you mean 'encoder'" in refusal(2, *FLAGS, "--part", "encoder", "--quantize", "encodr=int8")
    assert "Did you mean 'int8'" in refusal(2, *FLAGS, "--quantize", "encoder=int88")
    assert "becomes one file" in refusal(2, *FLAGS, "--quantize", "encoder=int8")
