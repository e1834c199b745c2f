import json
from pathlib import Path

import pytest
import torch
from torch import nn

from freezecli.commands.inspect.loaded import inputs_of
from freezecli.formats.exported.source import ExportedSource
from tests.formats.onnx.translating.test_faithful import HigherOrder
from tests.support import IMAGE, KINDS, Net, X, cli, save, trained


@pytest.mark.parametrize("kind", KINDS)
def test_modules_classes_inputs_and_attributes(kind):
    save(trained(Net()), kind, [IMAGE])

    screen = " ".join(cli("inspect").stdout.split())
    facts = json.loads(cli("inspect", "--json").stdout)

    assert "0 to 2 Block 156 parameters each" in screen
    assert "Block 3 --functions Block" in screen
    assert "blocks.*.conv.weight (3) parameter float32[4, 4, 3, 3]" in screen
    assert [each["name"] for each in facts["classes"] if each["worth_selecting"]] == ["Block"]
    assert facts["methods"]["forward"][0]["name"] == "image"
    assert facts["parameters"] == sum(each.numel() for each in Net().parameters())


def test_the_outlined_program_shows_the_parent_then_each_distinct_submodule():
    save(trained(Net()), "export", [IMAGE])

    code = cli("inspect", "--code", "--functions", "Block", "--functions", "BatchNorm2d").stdout

    assert [line for line in code.splitlines() if "class " in line] == [
        "class Model:",
        "    class Block:  # blocks.0, blocks.1, blocks.2",
        "        class BatchNorm2d:  # norm",
    ]
    assert code.count("aten.conv2d") == 2
    compile(code, "outline", "exec")


def test_branch_and_loop_bodies_are_shown():
    save(HigherOrder(), "export", [X])

    code = cli("inspect", "--code").stdout

    assert code.count("    class ") == 4
    assert "aten.cos" in code


def test_torchscript_methods_and_onnx_functions_are_shown():
    save(trained(Net()), "script", [])
    cli("export-onnx", "--functions", "Block")

    assert "class Block:\n  def forward(self," in cli("inspect", "--code").stdout
    assert 'Block (x, "conv.weight", "conv.bias") => (output)' in cli("inspect", "model.onnx", "--code").stdout
    assert "Block     tests.support" in cli("inspect", "model.onnx").stdout


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.table = torch.ones(3, dtype=torch.bfloat16)
        self.register_buffer("transient", torch.ones(2, dtype=torch.int32), persistent=False)

    def forward(self, input, Pair, scale, unused=None, *, mode):
        total = self.second(self.first(input)).sum() + Pair[0].sum() + Pair[1].max(0)[0] * scale
        return torch.cond(total > 0, torch.sin, torch.cos, (total,)), self.table, self.transient


def test_the_facts_of_a_pt2_read_without_torch_agree_with_the_loaded_program():
    n = torch.export.Dim("n", min=2)
    inputs = X, (torch.ones(5), torch.ones(2, dtype=torch.int64)), 2.5, None
    shapes = [{0: n}, ({0: 2 * n + 1}, None), None, None, None]
    torch.export.save(torch.export.export(Varied(), inputs, {"mode": "a"}, dynamic_shapes=shapes), "model.pt2")

    facts = json.loads(cli("inspect", "--json").stdout)

    source = ExportedSource(Path("model.pt2"), torch.device("cpu"))
    assert (facts["operators"], facts["parameters"]) == (source.summary().operators, 24)
    assert facts["methods"]["forward"] == [vars(each) for each in inputs_of(source, "forward")]
    assert {each["path"]: each["class"] for each in facts["modules"]} == source.module_classes()
    assert {each["name"]: each["bytes"] for each in facts["attributes"]} == {
        name: each.nbytes for name, each in source.weights().items()
    }
