"""Each failure has its exit code, a cause and a next step, and leaves earlier files as they were."""

import errno
import os
from pathlib import Path

import numpy
import pytest
import torch
from torch import Tensor, nn

from freezecli.base import staging
from freezecli.formats.exported.files import _torch
from tests.support import IMAGE, KINDS, Net, X, cli, save, trained


def refusal(code, *arguments):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    done = cli(*arguments)

    assert done.exit_code == code, done.output
    assert done.stdout == ""
    assert done.stderr.startswith("error: ") and "\n  " in done.stderr and "Traceback" not in done.stderr
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return done.stderr


@pytest.mark.parametrize("as_zip", [True, False])
def test_a_state_dict(as_zip):
    torch.save(Net().state_dict(), "weights.pt", _use_new_zipfile_serialization=as_zip)

    message = refusal(2, "freeze")

    assert "weights.pt" in message and "state_dict" in message and "torch.export.save(" in message


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "not a TorchScript"),
    ],
)
@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_damaged_file(kind, damage, word):
    path = save(nn.Linear(4, 2), kind, [X])
    path.write_bytes(damage(path.read_bytes()))

    message = refusal(2, "export-onnx", path)

    assert path.name in message and word in message


def test_no_model_or_several():
    assert "holds none" in refusal(2, "freeze")
    save(nn.Tanh(), "trace", [X])
    save(nn.Tanh(), "export", [X])
    assert "model.pt\n    model.pt2" in refusal(2, "freeze")


@pytest.mark.parametrize("kind", KINDS)
def test_misspelt_names(kind):
    save(trained(Net()), kind, [IMAGE])

    assert "Did you mean 'fc.weight'?" in refusal(2, "freeze", "--preserve", "fc.wieght")
    assert "Did you mean 'Block'? Its classes: Conv2d (4), Block (3)" in refusal(
        2, "export-onnx", "--functions", "Blok"
    )
    assert "Did you mean 'image'?" in refusal(2, "freeze", "--input", "imgae:1,3,6,6")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", ["image:2,5,6,6", "image:2,3,6,6:int64", "image:6,6"])
def test_an_input_of_the_wrong_shape_or_dtype(kind, spec):
    save(trained(Net()), kind, [IMAGE])

    cause, hint = refusal(2, "freeze", "--input", spec).split("\n", 1)

    assert "image" in cause
    assert "float32" in hint and "2,3," in hint.replace(" ", "")


def test_input_files_that_do_not_fit():
    save(nn.Linear(4, 2), "export", [X])
    numpy.savez("doubles.npz", input=numpy.zeros((2, 4)))
    Path("text.npz").write_text("1,2")

    assert "wants float32" in refusal(2, "freeze", "--input-file", "doubles.npz")
    assert "numpy.savez" in refusal(2, "freeze", "--input-file", "text.npz")
    assert "is fixed in the file" in refusal(2, "export-onnx", "--input", "input:batch=2,4")


class NeedsRate(nn.Module):
    def forward(self, audio: Tensor, rate: int):
        return audio * rate


def test_without_inputs_freeze_says_not_verified_and_the_others_name_the_flag():
    save(NeedsRate().eval(), "script", [])

    for command in ("export-onnx", "convert"):
        assert "--input audio:SIZES --input rate=VALUE" in refusal(2, command)
    assert "NOT VERIFIED" in cli("freeze").stdout
    assert Path("model.frozen.pt").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has CUDA")
def test_cuda_without_a_gpu():
    save(nn.Tanh(), "trace", [X])

    assert "CUDA is not available" in refusal(2, "freeze", "--device", "cuda")


@pytest.mark.parametrize("command", ["freeze", "export-onnx"])
@pytest.mark.parametrize("kind", ["trace", "export"])
def test_a_model_captured_in_training_mode(kind, command):
    save(Net().train(), kind, [IMAGE])

    message = refusal(3, command)

    assert "batch_norm with training=True in module 'blocks.0.norm'" in message
    assert "dropout with train=True in module 'blocks.0.drop'" in message
    assert "model.eval()" in message


def test_a_source_is_never_overwritten():
    save(nn.Tanh(), "trace", [X])
    os.link("model.pt", "link.pt")

    for output in ("model.pt", "./link.pt"):
        assert "would overwrite" in refusal(2, "freeze", "model.pt", "-o", output)


def test_a_command_that_does_not_take_the_format():
    save(nn.Tanh(), "export", [X])

    assert "takes a TorchScript file" in refusal(2, "convert")
    assert "Name it out.pt2" in refusal(2, "freeze", "-o", "out.onnx")


def test_outputs_outside_the_tolerance_leave_the_earlier_output():
    save(trained(Net()), "trace", [IMAGE])
    assert cli("freeze").exit_code == 0

    message = refusal(1, "freeze", "--rtol", "0", "--atol", "1e-12")

    assert "result 'output' differs" in message and "atol 1e-12" in message
    assert "pass 'fold_batch_norm', first in module 'blocks.0" in message


def test_a_fault_of_the_translation_is_traced_to_its_module():
    save(nn.Sequential(nn.ReLU(), nn.GELU(), nn.ReLU()), "export", [IMAGE])

    assert "translation to ONNX, first in module '1'" in refusal(1, "export-onnx", "--rtol", "0", "--atol", "0")


def test_a_failure_to_publish_puts_the_earlier_files_back(monkeypatch):
    for name in ("model.onnx", "model.onnx.data"):
        Path(name).write_text("earlier")
    rename = Path.replace

    def failing(self, target):
        if self.read_text() == "new model":
            raise OSError(errno.ENOSPC, "No space left on device")
        return rename(self, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(staging.UsageError, match="No space left"), staging.staged(Path("model.onnx")) as stage:
        stage.write_text("new model")
        stage.with_name("model.onnx.data").write_text("new data")
        staging.publish(stage, Path("model.onnx"), [Path("model.onnx.data")])

    assert {path.name: path.read_text() for path in Path().iterdir()} == {
        "model.onnx": "earlier",
        "model.onnx.data": "earlier",
    }


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("presrve: a", "Did you mean 'preserve'?"),
        ("passes: fold_batchnorm", "Did you mean 'fold_batch_norm'?"),
        ("opset: 21", "is repeated"),
        ("verify: perhaps", "valid boolean"),
    ],
)
def test_a_mistake_in_the_recipe(line, words):
    Path("file.yaml").write_text(f"opset: 20\n{line}")

    message = refusal(2, "freeze", "--recipe", "file.yaml")

    assert "file.yaml:2: " in message and words in message


def test_a_private_name_that_a_newer_torch_has_dropped(monkeypatch):
    save(nn.Tanh(), "export", [X])
    monkeypatch.delattr(_torch.serialize, "ExportedProgramDeserializer")

    assert "freezecli is tested with torch 2.11 to 2.16" in refusal(2, "freeze")


def test_debug_shows_the_traceback():
    for arguments in (["--debug", "freeze"], ["freeze", "--debug"]):
        assert "Traceback" in cli(*arguments, "missing.pt").stderr
