"""The paths that large models take, on small ones: mapped weights, released pages and streamed writes."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli.base import mapping
from freezecli.formats.onnx import files, tensors
from freezecli.formats.torchscript.source import ScriptSource
from tests.support import KINDS, assert_behaves_like, rand, run_job, save

WIDE = rand(2, 256)


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(mapping, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(mapping.gc, "collect", lambda *_: 0)
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 0)
    monkeypatch.setattr(tensors, "PIECE_BYTES", 10_000)


class Twins(nn.Module):
    """Tied weights, and two buffers with equal bytes of which only one is written."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)
        self.second.weight = self.first.weight
        self.register_buffer("written", torch.ones(256, 256))
        self.register_buffer("constant", torch.ones(256, 256))

    def forward(self, x):
        self.written.add_(1)
        return self.second(self.first(x)) @ self.written + x @ self.constant.t()


@pytest.mark.parametrize("job", ["freeze", "onnx"])
@pytest.mark.parametrize("kind", ["script", "export"])
def test_mapped_weights_keep_their_ties_and_gain_none(job, kind):
    report = run_job(job, Twins().eval(), kind, WIDE)

    assert report.after.bytes < 3.2 * 256 * 256 * 4


def resident_kilobytes(path):
    blocks = Path("/proc/self/smaps").read_text().split(str(path.resolve()))[1:]
    return [int(block.partition("Rss:")[2].split()[0]) for block in blocks]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_torchscript_source_holds_its_weights_in_the_file():
    model = Twins().eval()
    source = ScriptSource(path := save(model, "script", []), torch.device("cpu"))

    assert source.weights()["first.weight"].equal(model.first.weight)
    assert sum(resident_kilobytes(path)) >= 256
    mapping.release_pages()
    assert resident_kilobytes(path) == [0]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_what_a_custom_pass_writes_in_place_is_not_undone(kind, monkeypatch):
    model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)).eval()
    Path("moving.py").write_text(
        "def scale(module):\n    module.get_parameter('0.weight').mul_(2)\n    module.get_parameter('1.weight').div_(2)"
    )
    monkeypatch.delitem(sys.modules, "moving", raising=False)

    report = freezecli.export_onnx(save(model, kind, [WIDE]), passes=["moving:scale"], verify=False)

    assert_behaves_like(model, report.output.path, [(WIDE,)])
