"""ONNX sources that onnxruntime runs, though they break the standard."""

import onnx
import pytest
import torch
from onnx import TensorProto, helper
from torch import nn

import freezecli
from tests.support import assert_behaves_like, rand


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.view_as_real(torch.stft(x, 16, 4, window=torch.hann_window(16), center=False, return_complex=True))


def save_spectrum(path):
    """As torch's exporters write it: the signal has no axis for real and imaginary parts."""
    constants = {"step": torch.tensor(4), "window": torch.hann_window(16), "frame": torch.tensor(16)}
    graph = helper.make_graph(
        [
            helper.make_node("STFT", ["x", *constants], ["frames"], onesided=1),
            helper.make_node("Transpose", ["frames"], ["y"], perm=[0, 2, 1, 3]),
        ],
        "spectrum",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "length"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 9, "frames", 2])],
        [onnx.numpy_helper.from_array(value.numpy(), name) for name, value in constants.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def test_a_signal_without_its_last_axis_is_given_one():
    save_spectrum("flat.onnx")

    report = freezecli.export_onnx("flat.onnx", inputs="x:batch=2,length=40")

    onnx.checker.check_model(report.output.path, full_check=True)
    assert_behaves_like(Spectrum(), report.output.path, [(rand(3, 57),)])


def test_a_source_that_the_checker_rejects_is_not_blamed_on_translation(monkeypatch):
    save_spectrum("flat.onnx")
    monkeypatch.setattr("freezecli.formats.onnx.flat._give_signals_three_axes", lambda _: 0)

    with pytest.raises(freezecli.VerificationError, match="STFT") as raised:
        freezecli.export_onnx("flat.onnx", inputs="x:batch=2,length=40")

    assert "The source may break the standard" in raised.value.hint
