"""Files in the runtimes themselves. `make runtimes` installs those and runs this."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import freezecli
from freezecli.formats.onnx.portable.branches import FEW_NODES
from freezecli.formats.onnx.portable.forms import JOINED_LATER
from freezecli.recipe.runtime_table import FURTHER_RUNTIMES
from freezecli.runtimes.child.process import Child, RuntimeFailure
from freezecli.runtimes.child.runner import ChildRunner
from freezecli.runtimes.table import further_runtime
from tests.formats.onnx.portable.test_branches import Shrinking
from tests.jobs.quantizing.test_quantizing import perceptron, quantized
from tests.support import IMAGE, Function, Net, X, assert_behaves_like, cli, model_from_text, rand, run_job, trained

pytestmark = pytest.mark.runtimes
RUNNABLE = [name for name in FURTHER_RUNTIMES if further_runtime(name).why_not_run is None]
FREE = {0: "batch", 3: "width"}


def in_runtime(child, report):
    runner = ChildRunner(child, Path(report.output.path))
    names = [record.name for record in report.output.signature.inputs]
    return lambda *inputs: list(runner.call("forward", dict(zip(names, inputs, strict=False))).values.values())


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.gate = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        assert x.shape[3] // 2 <= 8 and x.shape[0] != x.shape[3]
        x = self.conv(x)
        x = x * F.hardsigmoid(8 * self.gate(F.adaptive_avg_pool2d(x, 1)))
        return x.flatten(2).transpose(1, 2)


def test_a_default_file_is_right_in_each_runtime_and_rejects_what_breaks_its_condition():
    model = Excited()
    report = run_job("onnx", model, "script", rand(2, 3, 6, 6), free=FREE)

    for name in RUNNABLE:
        with Child(name, further_runtime(name)) as child:
            run = in_runtime(child, report)
            assert_behaves_like(model, run, [(rand(3, 3, 6, 17),)])
            for broken in (rand(1, 3, 6, 18), rand(5, 3, 6, 5)):
                with contextlib.suppress(RuntimeFailure):
                    assert run(broken)[0].isnan().all(), name


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, ids):
        hidden = F.gelu(self.embed(ids))
        self.total.add_(hidden.sum((0, 1)).detach())
        return hidden + self.total, ids > 3


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_model_with_state_is_verified_in_the_runtime(name):
    model = Counting()
    ids = torch.tensor([[1, 5, 8], [0, 2, 2]])

    report = run_job("onnx", model, "export", ids, free={1: "length"}, runtime=name)

    record = report.runtimes[-1]
    assert (record.name, record.status) == (name, "passed")
    assert record.version[0].isdigit() and record.calls > 3 and record.operators.calls > 3
    with Child(name, further_runtime(name)) as child:
        assert_behaves_like(model, in_runtime(child, report), [(ids.repeat(1, 3),)] * 2)


class Skip(nn.Module):
    def forward(self, x):
        return torch.cat([x, F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0)], 1)


def test_sizes_that_tract_cannot_prove_equal_get_a_form_that_suits_all_runtimes():
    report = run_job("onnx", Skip(), "script", rand(2, 3, 4, 8), free=FREE, runtime=["tract", "opencv"])

    assert "Concat with its operands cut to one size" in report.runtimes[1].swaps
    with Child("tract", further_runtime("tract")) as child:
        run = in_runtime(child, report)
        assert_behaves_like(Skip(), run, [(rand(1, 3, 4, 22),)])
        with pytest.raises(RuntimeFailure):
            run(rand(1, 3, 4, 7))


@pytest.mark.parametrize(("depth", "runtimes"), [(1, []), (FEW_NODES, ["tract"])])
def test_a_branch_on_sizes_is_right_in_each_runtime_at_each_new_size(depth, runtimes):
    model = Shrinking(depth)

    report = run_job("onnx", model, "script", rand(2, 3, 4, 6), free=FREE, runtime=runtimes)

    assert [record.swaps[:1] for record in report.runtimes[1:]] == [[JOINED_LATER.text]] * len(runtimes)
    for name in RUNNABLE:
        with Child(name, further_runtime(name)) as child:
            assert_behaves_like(model, in_runtime(child, report), [(rand(3, 3, 4, width),) for width in (7, 12, 5)])


class Choosing(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def forward(self, x):
        return self.after(-x if x.shape[-1] > 8 else x.abs())


class Looping(nn.Module):
    def forward(self, x):
        for _ in range(x.shape[0]):
            x = x.sin()
        return x


class OnRows(nn.Module):
    def forward(self, x):
        for _ in [0, 1, 2]:
            x = torch.cat([x, x.sin()], 1).softmax(1)
        return x


@pytest.mark.parametrize(
    ("after", "leading"),
    [
        (lambda: nn.Conv2d(3, 4, 1), (3, 4)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 3), nn.Conv2d(8, 16, 1)), (3, 4)),
        (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), Looping()), (3, 4)),
        (OnRows, ()),
    ],
    ids=["convolution", "larger tensors", "loop", "matrix"],
)
def test_in_openvino_the_result_of_a_branch_survives_each_new_size(after, leading):
    model = Choosing(after())
    free = {0: "batch", len(leading) + 1: "width"}
    report = run_job("onnx", model, "script", rand(2, *leading, 6), free=free)

    with Child("openvino", further_runtime("openvino")) as child:
        samples = [(rand(3, *leading, width),) for width in (7, 12, 5, 40)]
        assert_behaves_like(model, in_runtime(child, report), samples)


@pytest.mark.parametrize("mode", ["int8", "int8-static"])
def test_a_quantized_file_is_measured_in_openvino(mode):
    report = quantized(perceptron(64, 64, 16), rand(64, 64), mode, {0: "batch"}, runtime="openvino")

    assert report.runtimes[-1].status == "passed" and report.runtimes[-1].metrics[0].cosine > 0.99


def test_comparisons_that_openvino_gets_wrong_on_nan_are_mended_and_need_no_condition():
    model = Function(lambda x: (x > 0, x.bool()))

    report = run_job("onnx", model, "export", X, runtime="openvino")

    assert not report.output.conditions
    with Child("openvino", further_runtime("openvino")) as child:
        assert_behaves_like(model, in_runtime(child, report), [(X.log(),)])


def test_another_tools_file_is_blamed_by_diff_and_mended_by_export():
    nodes = "g = GlobalAveragePool(x) h = HardSigmoid<alpha = 0.16666667, beta = 0.5>(g) y = Mul(x, h)"
    onnx.save(model_from_text(f"(float[batch, 3, 8, 8] x) => (float[batch, 3, 8, 8] y) {{ {nodes} }}"), "other.onnx")

    blamed = cli("diff", "other.onnx", "other.onnx", "--runtime", "opencv", "--report", "diff.json")
    mended = freezecli.export_onnx("other.onnx", "mended.onnx", runtime="opencv")

    assert blamed.exit_code == 1
    assert "HardSigmoid" in [node.op_type for node in onnx.load("diff.opencv-fault.onnx").graph.node]
    assert mended.runtimes[-1].status == "passed"
    assert cli("diff", "other.onnx", "mended.onnx", "--runtime", "opencv").exit_code == 0


def test_one_check_of_the_input_serves_all_the_layers_that_swallow_nan():
    report = run_job("onnx", trained(Net()), "export", IMAGE, runtime="opencv")

    [condition] = report.output.conditions
    assert "relu" in condition and condition.endswith("from image")
    assert report.after.operators["ReduceSum"] == 1


def test_openvino_is_imported_without_its_telemetry():
    Path("openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    code = "from freezecli.runtimes.openvino import OpenVino; import sys; OpenVino().version(); print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": str(Path(freezecli.__file__).parents[1])}

    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)

    assert "openvino" in done.stdout.split() and "torch" not in done.stdout.split()
