"""--device cuda. Run these with `pytest -m gpu`."""

from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import freezecli
from freezecli.recipe.pass_table import BUILT_IN_PASSES, TUNING_PASSES
from tests.formats.python.test_sources import CODE
from tests.jobs.quantizing.test_quantizing import cosine, perceptron, quantized
from tests.jobs.tuning.test_tuning import Residual
from tests.passes.test_precision import TEXT, Encoder
from tests.support import IMAGE, JOBS, KINDS, Net, assert_behaves_like, assert_close, cli, load, rand, save, trained

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]


def on_gpu(path, *inputs):
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        results = load(path)(*(each.cuda() for each in inputs))
    results = results if isinstance(results, tuple | list) else [results]
    assert all(result.is_cuda for result in results)
    return [result.cpu() for result in results]


@pytest.mark.parametrize(("job", "kind"), [*(("freeze", kind) for kind in KINDS), ("convert", "script")])
def test_the_output_lives_on_the_gpu_and_tf32_is_off_only_while_verifying(job, kind):
    model, was_allowed = trained(Net()), torch.backends.cudnn.allow_tf32

    report = JOBS[job](save(model, kind, [IMAGE]), device="cuda", inputs=["image:2,3,6,6"])

    assert (report.verification.status, torch.backends.cudnn.allow_tf32) == ("passed", was_allowed)
    assert_close(on_gpu(report.output.path, IMAGE), model(IMAGE).detach())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"passes": [*BUILT_IN_PASSES, *TUNING_PASSES]}, {"tune": True}], ids=["all", "tune"]
)
def test_tuning(kind, options):
    model = trained(Residual())

    report = freezecli.freeze(save(model, kind, [IMAGE]), device="cuda", **options)

    assert_close(on_gpu(report.output.path, IMAGE), [each.detach() for each in model(IMAGE)])
    if report.tuning:
        assert not [each for each in report.tuning.candidates if each.nodes_changed and each.speedup is None]
    else:
        assert report.after.operators["cudnn_convolution_add_relu"] == 1


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_half_precision_attention(kind):
    model = Encoder().eval()
    torch.save(TEXT, "real.pth")

    report = freezecli.freeze(save(model, kind, TEXT), device="cuda", dtype="float16", data="real.pth")

    torch.testing.assert_close(on_gpu(report.output.path, *TEXT)[0], model(*TEXT), rtol=2e-2, atol=1e-4)


def test_onnx_says_when_it_was_verified_on_the_cpu():
    model = trained(Net())

    report = freezecli.export_onnx(save(model, "export", [IMAGE]), device="cuda")

    assert_behaves_like(model, report.output.path, [(IMAGE,)])
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        assert "verified on the CPU" in report.warnings[0]
    else:
        assert "Conv" not in report.runtimes[0].nodes_on_cpu


def test_out_of_gpu_memory():
    save(nn.Sequential(nn.Upsample(scale_factor=100_000)).eval(), "script", [])

    done = cli("freeze", "--device", "cuda", "--input", "input:1,1,8,8")

    assert (done.exit_code, Path("model.frozen.pt").exists()) == (2, False)
    assert "out of GPU memory" in done.stderr


@pytest.mark.parametrize("job", JOBS)
def test_a_python_source(job):
    Path("net.py").write_text(CODE)
    scope = {"__name__": __name__}
    exec(CODE, scope)
    model, unseen = trained(scope["Net"]()), rand(5, 4)
    torch.save(model.state_dict(), "best.pth")

    report = JOBS[job]("net.py:Net", weights="best.pth", inputs=["x:batch=2,4"], device="cuda")

    results = load(report.output.path)(unseen) if job == "onnx" else on_gpu(report.output.path, unseen)
    assert_close(results, model(unseen).detach())


CPU_ONLY_CODE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = torch.linspace(0, 1, 4)

    def forward(self, x):
        return x * torch.arange(x.shape[0])[:, None] + self.offset
"""


@pytest.mark.parametrize("job", JOBS)
def test_code_that_runs_only_on_a_cpu_gives_a_file_for_the_gpu(job):
    Path("cpu_only.py").write_text(CPU_ONLY_CODE)
    unseen = rand(5, 4)

    report = JOBS[job]("cpu_only.py:Net", inputs=["x:batch=2,4"], device="cuda")

    assert report.verification.status == "passed" and any("ran on the CPU" in each for each in report.warnings)
    results = load(report.output.path)(unseen) if job == "onnx" else on_gpu(report.output.path, unseen)
    assert_close(results, unseen * torch.arange(5)[:, None] + torch.linspace(0, 1, 4))


@pytest.mark.parametrize("options", [{}, {"runtime": "onnxruntime"}], ids=["standard", "onnxruntime"])
def test_a_decoder(options):
    pytest.importorskip("transformers.exporters")
    from tests.formats.python.hub.test_sources import assert_generates_like, llama

    model = llama()

    freezecli.export_onnx("tiny", "out/model.onnx", device="cuda", **options)

    assert_generates_like(model, "out/model.onnx")


@pytest.mark.parametrize("mode", ["int8", "int8-static", "int4"])
def test_quantizing(mode):
    model = perceptron(64, 64, 64)

    quantized(model, rand(32, 64), mode, {0: "batch"}, device="cuda")

    assert cosine(model, rand(5, 64, seed=2)) > 0.98


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_from_the_gpu_is_compared_on_either_device(kind):
    source = save(trained(Net()), kind, [IMAGE])
    given = ["--input", "image:2,3,6,6"]

    report = freezecli.freeze(source, device="cuda", inputs=given[1:], baseline=source, bench=True, report=["r.html"])

    assert report.latency.output_milliseconds > 0
    for device in ("cpu", "cuda"):
        assert cli("diff", source, report.output.path, *given, "--device", device).exit_code == 0
