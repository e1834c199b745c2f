"""`--method` writes another method than `forward`."""

from pathlib import Path

import pytest
import torch
from torch import Tensor, nn

from tests.support import X, assert_close, cli, load, rand, save


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Linear(4, 3), nn.Linear(3, 4)

    def forward(self, x: Tensor):
        return self.decode(self.down(x))

    @torch.jit.export
    def decode(self, x: Tensor):
        return self.up(x).tanh()


@pytest.fixture
def model():
    save(model := Codec().eval(), "script", [X])
    return model


@pytest.mark.parametrize(("command", "output"), [("export-onnx", "out.onnx"), ("convert", "out.pt2")])
def test_the_method_is_the_files_only_entry(model, command, output):
    result = cli(command, "model.pt", "-o", output, "--method", "decode", "--input", "x:batch=2,3")

    assert result.exit_code == 0, result.output
    assert_close(load(output)(rand(5, 3)), model.decode(rand(5, 3)))


def test_each_target_of_a_recipe_names_its_own(model):
    Path("freezecli.yaml").write_text(
        "model: model.pt\ninputs: ['x:2,4']\ntargets:\n"
        "  - output: whole.onnx\n"
        "  - {output: decoder.onnx, method: decode, inputs: ['x:2,3']}\n"
    )

    assert cli("build").exit_code == 0
    assert_close(load("whole.onnx")(X), model(X))
    assert_close(load("decoder.onnx")(X[:, :3]), model.decode(X[:, :3]))


def test_an_unknown_method_is_answered_with_those_there_are(model):
    result = cli("export-onnx", "model.pt", "--method", "decoder")

    assert result.exit_code == 2
    assert "decode'" in result.output or "decode," in result.output


def test_a_preserved_method_does_not_take_inputs_that_only_share_a_name(model):
    result = cli("freeze", "model.pt", "-o", "out.pt", "--preserve", "decode", "--input", "x:2,4")

    assert result.exit_code == 0, result.output
    assert_close(load("out.pt").decode(X[:, :3]), model.decode(X[:, :3]))
