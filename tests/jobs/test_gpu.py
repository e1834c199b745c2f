"""--device cuda. Run these with `pytest -m gpu`."""

from pathlib import Path

import onnxruntime
import pytest
import torch
from torch import nn

import freezecli
from freezecli.recipe.pass_table import BUILT_IN_PASSES, TUNING_PASSES
from tests.jobs.test_tuning import Residual
from tests.passes.test_precision import TEXT, Encoder
from tests.support import IMAGE, JOBS, KINDS, Net, assert_behaves_like, assert_close, cli, load, save, trained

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

    report = freezecli.freeze(save(model, kind, TEXT), device="cuda", dtype="float16")

    torch.testing.assert_close(on_gpu(report.output.path, *TEXT)[0], model(*TEXT), rtol=2e-2, atol=1e-4)


def test_onnx_says_when_it_was_verified_on_the_cpu():
    model = trained(Net())

    report = freezecli.export_onnx(save(model, "export", [IMAGE]), device="cuda")

    assert_behaves_like(model, report.output.path, [(IMAGE,)])
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        assert "verified on the CPU" in report.warnings[0]


def test_out_of_gpu_memory():
    save(nn.Sequential(nn.Upsample(scale_factor=100_000)).eval(), "script", [])

    done = cli("freeze", "--device", "cuda", "--input", "input:1,1,8,8")

    assert (done.exit_code, Path("model.frozen.pt").exists()) == (2, False)
    assert "out of GPU memory" in done.stderr
