"""No file of the user's is lost, no damaged one is believed, and no ordinary one is refused."""

import errno
import os
import sys
import zipfile
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from torch import Tensor, nn
from torch.utils import mkldnn

import freezecli
from freezecli.base import guard
from freezecli.formats.exported.files import _torch
from freezecli.formats.onnx import files
from tests.cli.test_errors import refusal
from tests.formats.onnx.translating.test_faithful import Running
from tests.support import IMAGE, Function, Net, X, assert_behaves_like, cli, rand, run_job, save, script, trace, trained


@pytest.mark.parametrize("name", ["model.state.npz", "model.onnx.data"])
def test_a_strangers_file_of_a_companions_name_stays(name):
    with Path(name).open("wb") as file:
        numpy.savez(file, mine=numpy.ones(3))
    save(nn.Tanh(), "export", [X])

    for _ in range(2):
        assert "left as it is" in freezecli.export_onnx("model.pt2").warnings[0]

    assert "mine" in numpy.load(name)
    assert freezecli.export_onnx("model.onnx", "again.onnx").verification.status == "passed"


def test_state_replaces_only_the_state_of_the_file_that_it_replaces():
    save(Running().eval(), "export", [X])
    numpy.savez("model.state.npz", mine=numpy.ones(3))

    assert "model.state.npz is in the way" in refusal(2, "export-onnx")


def test_a_recipe_beside_another_model_keeps_its_output_and_its_trust():
    save(nn.Tanh(), "export", [X]).rename("other.pt2")
    save(nn.ReLU(), "export", [X])
    Path("freezecli.yaml").write_text("model: model.pt2\noutput: shipped.pt2\ntrust: true\n")

    report = freezecli.freeze("other.pt2")

    assert (report.output.path, Path("shipped.pt2").exists()) == ("other.frozen.pt2", False)
    assert report.warnings == ["freezecli.yaml is for model.pt2, so these keys were not used: output, trust"]
    assert freezecli.freeze("./model.pt2").output.path == "shipped.pt2"


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_flipped_bit_in_a_weight(kind):
    path = save(nn.Linear(4, 512), kind, [X])
    [entry] = [each for each in zipfile.ZipFile(path).infolist() if each.file_size == 4 * 512 * 4]
    content = bytearray(path.read_bytes())
    content[entry.header_offset + 4000] ^= 1
    path.write_bytes(content)

    assert f"{path} is truncated or damaged" in refusal(2, "freeze")


def test_external_data_is_aligned_and_may_be_a_link_as_in_a_hubs_cache(monkeypatch):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 0)
    model = nn.Sequential(nn.Linear(4, 301), nn.Linear(301, 3))
    freezecli.export_onnx(save(model, "export", [X]), "blobs/flat.onnx")
    stored = onnx.load("blobs/flat.onnx", load_external_data=False).graph.initializer
    offsets = [int(entry.value) for each in stored for entry in each.external_data if entry.key == "offset"]
    assert len(offsets) == 3 and not any(offset % 4096 for offset in offsets)
    Path("snapshot").mkdir()
    for name, blob in (("flat.onnx", "1a"), ("flat.onnx.data", "2b")):
        Path("blobs", name).rename(f"blobs/{blob}")
        Path("snapshot", name).symlink_to(f"../blobs/{blob}")

    freezecli.export_onnx("snapshot/flat.onnx", "out.onnx")

    assert_behaves_like(model, "out.onnx", [(X,)])


class Scaled(nn.Module):
    def forward(self, x: Tensor, gain: float = 1.0):
        return x * gain

    @torch.jit.export
    def embed(self, x: Tensor):
        return x


@pytest.mark.parametrize(
    ("write", "inputs"),
    [
        (lambda file: numpy.save(file, X.numpy()), ["x:2,4:float32"]),
        (lambda file: numpy.savez(file, X.numpy(), 0.5), ["x:2,4:float32", "gain=0.5"]),
        (lambda file: torch.save(X, file), ["x:2,4:float32"]),
        (lambda file: torch.save((X, 0.5), file), ["x:2,4:float32", "gain=0.5"]),
        (lambda file: torch.save({"x": X.clone().requires_grad_()}, file), ["x:2,4:float32"]),
    ],
)
def test_input_files_as_users_save_them(write, inputs):
    with Path("inputs").open("wb") as file:
        write(file)

    assert freezecli.freeze(save(Scaled(), "script", []), input_files=["inputs"]).verification.inputs == inputs


def test_dropped_methods_and_mobile_bytecode_are_named():
    script(Scaled().eval())._save_for_lite_interpreter("model.ptl")

    first, second = freezecli.freeze("model.ptl", inputs=["x:2"]).warnings

    assert "lacks: embed" in first and "lite interpreter" in second


def test_a_mobile_flatbuffer():
    Path("model.pt").write_bytes(b"\x20\0\0\0PTMF" + bytes(100))

    assert "flatbuffer" in refusal(2, "freeze")


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = "cuda:1"

    def forward(self, x: Tensor):
        return x + torch.ones(x.shape, device=torch.device(self.device))


@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.export_onnx])
def test_a_device_in_a_text_attribute(job):
    report = job(save(NamesItsDevice(), "script", []), inputs=["x:2,4"])

    assert_behaves_like(Function(lambda x: x + 1), report.output.path, [(X,)])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.export_onnx])
def test_a_model_that_went_through_to_mkldnn(job):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2)).eval()
    trace(mkldnn.to_mkldnn(nn.Sequential(*model)), IMAGE).save("model.pt")

    report = job("model.pt")

    assert_behaves_like(model, report.output.path, [(rand(2, 3, 6, 6, seed=4),)])


def test_a_failed_read_is_not_blamed_on_the_output(monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO), "model.pt2")

    save(nn.Tanh(), "export", [X])
    monkeypatch.setattr("freezecli.jobs.checks.equivalence.check_equivalence", fail)

    assert "cannot read model.pt2" in refusal(2, "freeze")


def test_a_passs_options_arrive_as_typed_and_an_edit_is_seen():
    save(nn.Tanh(), "export", [X])
    Path("freezecli.yaml").write_text("passes:\n  - mine:count: {by-layer: {conv-1: 3}}\n")
    for factor in (1, 2):
        Path("mine.py").write_text(f"def count(module, by_layer):\n    return {factor} * by_layer['conv-1']\n")

        assert freezecli.freeze("model.pt2").passes[0].nodes_changed == 3 * factor


@pytest.mark.parametrize(
    ("opset", "functions", "version"), [(13, [], 7), (13, ["Block"], 8), (20, [], 9), (21, [], 10)]
)
def test_the_lowest_ir_version_that_fits(opset, functions, version):
    run_job("onnx", trained(Net(1)), "export", IMAGE, opset=opset, functions=functions)

    assert onnx.load("model.onnx").ir_version == version


@pytest.mark.parametrize("opset", [11, 99])
def test_an_opset_that_does_not_work_is_refused_with_those_that_do(opset):
    save(nn.Tanh(), "export", [X])

    newest = refusal(2, "export-onnx", "--opset", opset).partition("from 13 to ")[2][:2]

    assert cli("export-onnx", "--opset", newest).exit_code == 0


@pytest.mark.parametrize(
    "name",
    ["aten.from_file", "aten.save", "aten.from_file.out", "load_library.__func__", "aten.name.upper", "aten.add._op"],
)
def test_names_that_lead_to_files_or_past_operators(name):
    assert not _torch.is_harmless_operator(f"torch.ops.{name}")


def test_ordinary_operators_pass_the_screen():
    names = ["aten.add.Tensor", "aten.gelu", "higher_order.cond", "unknown.operator.default"]

    assert all(_torch.is_harmless_operator(f"torch.ops.{name}") for name in names)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot save such a program")
def test_a_vmap_region_survives_freezing():
    run_job("freeze", Function(lambda x: torch.vmap(lambda row: row.dot(row))(x)), "export", X)


def test_on_windows_no_descriptor_is_replaced(monkeypatch, capsys):
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.delattr(os, "dup2")
        with guard.native_output_discarded() as descriptor:
            print("noise")

    assert (descriptor, capsys.readouterr().out) == (2, "")
