"""Weights that passes compute go to mapped files, and the output is the same."""

from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli.passes import spilling


class Folded(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.weight = nn.Parameter(torch.randn(4, 6))

    def forward(self, x):
        return self.norm(self.conv(x)) @ (self.weight.t() * 2)


@pytest.mark.parametrize(("job", "output"), [(freezecli.freeze, "out.pt2"), (freezecli.export_onnx, "out.onnx")])
def test_spilled_weights_give_the_same_bytes(job, output, monkeypatch):
    torch.export.save(torch.export.export(Folded().eval(), (torch.randn(2, 4, 8, 8),)), "model.pt2")
    job("model.pt2", output=output, dtype="float16", verify=False)
    from_memory = Path(output).read_bytes()
    monkeypatch.setattr(spilling, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(spilling, "SMALLEST_SPILLED_BYTES", 1)
    copied = []
    mapped_copy = spilling.mapped_copy
    monkeypatch.setattr(spilling, "mapped_copy", lambda *given: copied.append(given[0].dtype) or mapped_copy(*given))

    job("model.pt2", output=output, dtype="float16", verify=False)

    assert {torch.float32, torch.float16} <= set(copied)
    assert Path(output).read_bytes() == from_memory


def test_an_array_is_spilled_only_within_a_pass(monkeypatch, tmp_path):
    monkeypatch.setattr(spilling, "MOST_BYTES_IN_MEMORY", 0)
    array = torch.randn(512, 1024).numpy().T
    assert spilling.spilled_array(array) is array

    with spilling.spilling_to(tmp_path):
        mapped = spilling.spilled_array(array)

    assert mapped is not array and (mapped == array).all()
    assert not list(tmp_path.iterdir())
