import json

import pytest

from tests.onnx_export.test_faithful import HigherOrder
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
