"""What the report tells a reviewer, and the gates against a baseline."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli.jobs.tuning import timing
from freezecli.report.data import TensorRecord
from tests.cli.test_errors import refusal
from tests.support import IMAGE, Net, X, cli, run_job, save, trained


@pytest.mark.parametrize(("job", "kind"), [("onnx", "export"), ("freeze", "script"), ("convert", "trace")])
def test_the_signature_names_free_axes(job, kind):
    report = run_job(job, trained(Net()), kind, IMAGE, free={0: "batch"}, inputs=["image:batch=2,3,6,6"])

    assert report.output.signature.inputs == [TensorRecord("image", "float32", ["batch", 3, 6, 6])]
    assert report.output.signature.outputs == [TensorRecord("output", "float32", ["batch", 5])]
    assert (report.output.opset, report.versions["torch"]) == (20 if job == "onnx" else None, torch.__version__)


def test_the_verdict_leads_and_repeated_layers_are_one_line():
    save(trained(Net(30)), "export", [IMAGE])

    done = cli("export-onnx", "--functions", "Block", "--report", "report.md")

    shown, _, folded = Path("report.md").read_text().partition("<details")
    assert done.stdout.splitlines()[2].startswith("VERIFIED") and "conv2d" not in done.stdout + folded
    assert len(shown.splitlines()) <= 40 and "opset 20" in shown and "Block: 30 calls" in shown
    assert "blocks.N.conv.weight (x30)" in folded


@pytest.fixture
def released():
    model = trained(Net())
    freezecli.export_onnx(save(model, "export", [IMAGE]), "released.onnx")
    return model


def test_a_baseline_says_what_changed_and_changes_no_exit_code(released):
    released.fc.bias.data += 0.5
    save(released, "export", [IMAGE])

    done = cli("export-onnx", "-o", "released.onnx", "--baseline", "released.onnx", "--report", "report.json")

    baseline = json.loads(Path("report.json").read_text())["baseline"]
    assert (done.exit_code, baseline["outputs"]["status"], baseline["b"]["file"]["path"]) == (
        0,
        "failed",
        "released.onnx",
    )
    assert [(each["name"], round(each["largest_change"], 4)) for each in baseline["weights"]["changed"]] == [
        ("fc.bias", 0.5)
    ]
    assert "not compared with the baseline" in freezecli.export_onnx("model.pt2", baseline="none.onnx").warnings[0]


@pytest.mark.parametrize(
    ("gate", "depth", "free"), [("same_signature: true", 3, {0: "batch"}), ("max_size_ratio: 1.1", 6, None)]
)
def test_gates_against_the_baseline(released, gate, depth, free):
    Path("freezecli.yaml").write_text(f"baseline: released.onnx\ngates: {{{gate}}}")
    assert cli("export-onnx", "-o", "same.onnx").exit_code == 0

    save(trained(Net(depth)), "export", [IMAGE], free)

    assert f"gate {gate.partition(':')[0]} failed" in refusal(1, "export-onnx")


def test_only_a_slowdown_beyond_the_noise_fails(released, monkeypatch):
    Path("freezecli.yaml").write_text("baseline: released.onnx\ngates: {max_slowdown: 1.2}")
    monkeypatch.setattr(timing, "race", lambda *_: timing.Race([0.002] * 11, [0.001, 0.003] * 5 + [0.003]))
    latency = freezecli.export_onnx().latency
    assert (latency.source_milliseconds, latency.baseline_milliseconds, latency.output_milliseconds) == (2, 2, 3)

    monkeypatch.setattr(timing, "race", lambda *_: timing.Race([0.002] * 11, [0.003] * 11))

    assert "1.50 times as long as the baseline" in refusal(1, "export-onnx")


@pytest.mark.parametrize("kind", ["script", "export"])
def test_bench_times_both_files(kind, monkeypatch):
    monkeypatch.setattr(timing, "SHORTEST_TIMING", 1e-6)

    latency = run_job("freeze", nn.Linear(4, 4), kind, X, bench=True).latency

    assert min(latency.source_milliseconds, latency.output_milliseconds) > 0
