"""onnxruntime reads large float weights from their mapping while it verifies, and packs them to be timed."""

import pytest
import torch
from torch import nn

import freezecli
from freezecli.formats.onnx import files
from freezecli.formats.onnx.running import packing, sessions
from freezecli.formats.onnx.running.runner import OnnxRunner


@pytest.mark.parametrize(("settings", "packings"), [({}, [False, True]), ({"quantize": "int8"}, [True])])
def test_weights_are_packed_only_where_it_matters(settings, packings, monkeypatch, tmp_path):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(packing, "MOST_PACKED_BYTES", 0)
    model = nn.Linear(128, 128).eval()
    x = torch.randn(2, 128)
    torch.export.save(torch.export.export(model, (x,)), "model.pt2")
    freezecli.export_onnx("model.pt2", output="model.onnx", verify=False, **settings)
    opened = []
    file_session = sessions.file_session

    def noting(path, device, packs_weights=True, **_):
        opened.append(packs_weights)
        return file_session(path, device, packs_weights=packs_weights)

    monkeypatch.setattr(sessions, "file_session", noting)
    runner = OnnxRunner(tmp_path / "model.onnx", torch.device("cpu"))

    [verified] = runner.call("forward", {"input": x}).values.values()
    [timed] = runner.prepare("forward", {"input": x})()

    assert opened == packings
    torch.testing.assert_close(verified, timed)
    torch.testing.assert_close(verified, model(x).detach(), atol=0.05, rtol=0)
