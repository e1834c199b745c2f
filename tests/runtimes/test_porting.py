"""Mending and blaming, in a runtime whose faults the test chooses. It goes by the name of OpenCV."""

import json
from pathlib import Path

import numpy
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import freezecli
from freezecli import UsageError, VerificationError
from freezecli.runtimes import opencv
from freezecli.runtimes.child.process import Child, RuntimeFailure
from freezecli.runtimes.child.runner import ChildRunner
from tests.runtimes.picky import Picky
from tests.support import Function, X, cli, load, model_from_text, run_job, save


@pytest.fixture
def picky(monkeypatch):
    def with_faults(**faults):
        monkeypatch.setattr(opencv, "OpenCv", lambda: Picky(**faults))

    return with_faults


def row(report, name="opencv"):
    return next(record for record in report.runtimes if record.name == name)


def test_an_operator_that_a_runtime_lacks_is_written_in_another_form(picky):
    picky(lacks=["Gelu", "LayerNormalization"])
    model = nn.Sequential(nn.LayerNorm(4), nn.GELU())
    source = run_job("onnx", model, "export", X, output="other.onnx").output.path

    report = freezecli.export_onnx(source, "mended.onnx", runtime="opencv", bench=True)

    assert not {"Gelu", "LayerNormalization"} & set(report.after.operators)
    assert row(report).swaps == ["LayerNormalization in steps", "Gelu as ONNX defines it"]
    assert [(record.name, record.status) for record in report.runtimes] == [
        ("onnxruntime", "passed"),
        ("opencv", "passed"),
    ]
    assert all(record.version and record.milliseconds and record.worst.severity < 1 for record in report.runtimes)
    torch.testing.assert_close(load("mended.onnx")(X * 3)[0], model(X * 3).detach())


@pytest.mark.slow
def test_an_operator_that_is_wrong_only_on_other_values_than_the_models_is_translated_in_another_way(picky):
    picky(confuses={"HardSwish": "Relu"})

    # The two agree from 3 upwards, so no run of the whole model shows the fault.
    report = run_job("onnx", Function(lambda x: F.hardswish(x.abs() + 3)), "export", X, runtime=["opencv"])

    assert "HardSwish" not in report.after.operators
    assert row(report).swaps == ["aten::hardswish as torch takes it apart"]
    assert row(report).operators.calls == 3


@pytest.mark.slow
def test_a_quotient_may_miss_a_whole_number_by_rounding_unless_it_is_rounded_down_later(picky):
    picky(rounds=["Div"])

    run_job("onnx", Function(lambda x, y: (x / y).sin().floor()), "export", X, X + 9, runtime="opencv")
    with pytest.raises(VerificationError, match=r"opencv miscomputes `aten::div` \(ONNX's Div\)"):
        run_job("onnx", Function(lambda x, y: (x / y + 1).t().floor()), "export", X, X + 9, runtime="opencv")


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.wave = Function(torch.sin)
        self.last = nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.wave(self.first(x).relu()))


@pytest.mark.parametrize(
    ("faults", "symptom"), [({"confuses": {"Sin": "Cos"}}, "miscomputes"), ({"lacks": ["Sin"]}, "cannot load")]
)
def test_a_fault_that_no_form_mends_is_blamed_and_its_smallest_graph_is_saved(picky, faults, symptom):
    picky(**faults)
    path = save(Wave(), "export", (X,))

    result = cli("export-onnx", path, "--runtime", "opencv", "--report", "out/report.json")

    assert result.exit_code == 1 and not Path("model.onnx").exists()
    assert f"opencv {symptom} `aten::sin` (ONNX's Sin) in module 'wave'" in result.stderr
    record = json.loads(Path("out/report.json").read_text())["runtimes"][-1]
    graph, inputs = record["smallest_graph"]
    assert (record["status"], graph) == ("failed", "out/report.opencv-fault.onnx")
    assert [node.op_type for node in onnx.load(graph).graph.node] == ["Sin"]
    operand, expected = numpy.load(inputs).values()
    numpy.testing.assert_allclose(load(graph)(torch.tensor(operand))[0], expected)


def test_a_runtime_that_ends_its_process_fails_that_call_only():
    for name in ("Sin", "Cos"):
        onnx.save(model_from_text(f"(float[2, 4] x) => (float[2, 4] y) {{ y = {name}(x) }}"), f"{name}.onnx")

    with Child("picky", Picky(aborts=["Sin"])) as child:
        with pytest.raises(RuntimeFailure, match="the process ends"):
            ChildRunner(child, Path("Sin.onnx")).call("forward", {"x": X})
        torch.testing.assert_close(ChildRunner(child, Path("Cos.onnx")).call("forward", {"x": X}).values["y"], X.cos())


def test_diff_runs_a_file_in_the_runtime_and_names_the_node(picky):
    picky(confuses={"Sin": "Cos"})
    run_job("onnx", Wave(), "export", X)

    result = cli("diff", "model.pt2", "model.onnx", "--runtime", "opencv", "--runtime", "tensorrt")

    assert result.exit_code == 1
    assert "DIFFERENT: in opencv, it miscomputes `Sin`" in result.stdout
    assert "tensorrt 10.15: NOT RUN" in result.stdout


def test_a_runtime_that_cannot_serve_is_refused_before_any_work(monkeypatch):
    path = save(Wave(), "export", (X,))

    with pytest.raises(UsageError, match="--functions cannot go with --runtime tract"):
        freezecli.export_onnx(path, runtime="tract", functions="Linear")
    monkeypatch.setattr(opencv.OpenCv, "package", "a_package_that_nobody_has")
    with pytest.raises(UsageError, match="pip install opencv-python-headless"):
        freezecli.export_onnx(path, runtime=["onnxruntime", "opencv"])
