"""onnxruntime's builds, and as much of its use on a GPU as a CPU can show. `tests/jobs/test_gpu.py` has the rest."""

import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import freezecli
from freezecli.formats.onnx.passes.target import TARGET, Target
from freezecli.formats.onnx.running import sessions
from freezecli.formats.onnx.running.runner import OnnxRunner
from tests.formats.onnx.quantizing.test_quantizer import TOKENS, at_step, draft_of, padded, quantizer_of
from tests.support import X, model_from_text, save

CPU = torch.device("cpu")
ROOT = "(float[2, 4] x) => (float[2, 4] y) { a = Sqrt(x) b = Sin(a) y = Sqrt(b) }"


@pytest.mark.parametrize("mode", ["int8", "int8-static"])
def test_integer_products_for_a_gpu_have_the_only_types_that_its_kernel_takes(mode):
    draft = draft_of(TOKENS)
    draft.model.meta[TARGET] = Target(is_gpu=True)
    sample = padded(0.0)
    wanted = draft.runner().call("forward", sample).values["y"][1, :25]  # padding is not calibrated

    quantized = at_step(quantizer_of(draft, mode, [sample]), 0)

    products = [node for node in quantized.model.graph if node.op_type == "MatMulInteger"]
    assert len(products) == 3 and {value.dtype for node in products for value in node.inputs} == {ir.DataType.INT8}
    found = quantized.runner().call("forward", sample).values["y"][1, :25]
    assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_the_nodes_on_the_cpu_are_counted_and_a_bound_call_can_be_repeated():
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(sessions.RECORDS_PLACEMENT, "1")
    session = onnxruntime.InferenceSession(model_from_text(ROOT).SerializeToString(), options)

    call = sessions.BoundCall(session, {"x": X.abs()}, CPU)

    assert sessions.nodes_on_cpu(session) == {"Sqrt": 2, "Sin": 1}
    for _ in range(2):
        numpy.testing.assert_allclose(call()[0].numpy(), X.abs().sqrt().sin().sqrt(), rtol=1e-5)


def test_nan_from_a_gpu_is_a_rejection_only_if_the_cpu_raises():
    """A file without the check stands in for the GPU, on which the check does not raise."""
    check = "top = ReduceMax<keepdims = 0>(x) at = Cast<to = 7>(top) one = Gather(x, at) y = Expand(one, size)"
    onnx.save(model_from_text(ROOT), "model.onnx")
    runner = OnnxRunner(Path("model.onnx"), CPU)
    runner.uses_cuda = True
    onnx.save(model_from_text(f"(float[2, 4] x) => (float[2, 4] y) {{ size = Shape(x) {check} }}"), "model.onnx")

    assert runner.call("forward", {"x": -torch.ones(2, 4)}).values["y"].isnan().all()
    with pytest.raises(Exception, match="out of data bounds"):
        runner.call("forward", {"x": -9 * torch.ones(2, 4)})


@pytest.mark.slow
def test_without_onnxruntime_freezing_works_and_onnx_names_the_install_command(monkeypatch):
    save(torch.nn.Linear(4, 2), "export", (X,))
    monkeypatch.setenv("PYTHONPATH", str(Path(freezecli.__file__).parents[1]))
    code = "import sys; sys.modules['onnxruntime'] = None; from freezecli.cli import run; run()"

    def run(command):
        return subprocess.run([sys.executable, "-c", code, command, "model.pt2"], capture_output=True, text=True)

    assert run("freeze").returncode == 0
    refused = run("export-onnx")
    assert refused.returncode == 2 and "pip install onnxruntime" in refused.stderr
