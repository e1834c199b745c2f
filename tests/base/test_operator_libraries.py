"""Operators that another package registers, and `--import`."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import Command
from tests.support import X, assert_close, load

OPERATORS = """
import torch

library = torch.library.Library("shop", "DEF")
library.define("soften(Tensor x, float gain) -> Tensor")
library.impl("soften", lambda x, gain: (x * gain).tanh(), "CompositeImplicitAutograd")
"""
AUTHOR = """
import torch, shop_operators
from torch.jit._script import script

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.shop.soften(x, 2.0) + 1

script(Model().eval()).save("model.pt")
"""


@pytest.fixture(scope="module")
def authors_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("author")
    (folder / "shop_operators.py").write_text(OPERATORS)
    (folder / "author.py").write_text(AUTHOR)
    subprocess.run([sys.executable, "author.py"], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def model_and_operators(authors_folder, own_folder_and_seed):
    Path("model.pt").write_bytes((authors_folder / "model.pt").read_bytes())
    Path("shop_operators.py").write_text(OPERATORS)


def test_without_the_flag_the_message_names_the_operator_and_the_flag():
    code, printed = Command("export-onnx", "model.pt", "--input", "x:2,4").wait()

    assert code == 3
    assert "shop::soften" in printed
    assert "--import" in printed


def test_inspect_needs_no_import():
    code, printed = Command("inspect", "model.pt", "--code").wait()

    assert code == 0, printed
    assert "shop.soften" in printed


@pytest.mark.parametrize("name", ["shop_operators", "shop_operators.py"])
def test_a_module_or_a_file(name):
    code, printed = Command("export-onnx", "model.pt", "--input", "x:2,4", "--import", name).wait()

    assert code == 0, printed
    assert_close(load("model.onnx")(X), (X * 2).tanh() + 1)


def test_init_writes_the_import_into_a_recipe_elsewhere():
    Path("ship").mkdir()
    flags = ("--input", "x:2,4", "--import", "shop_operators.py", "-o", "ship/recipe.yaml")

    assert Command("init", "model.pt", *flags).wait()[0] == 0
    assert Command("build", "ship/recipe.yaml").wait()[0] == 0
    assert_close(load("ship/dist/model.onnx")(X), (X * 2).tanh() + 1)


def test_a_library_that_cannot_be_loaded_is_a_mistake_of_use():
    Path("broken.so").write_text("not a library")

    code, printed = Command("freeze", "model.pt", "--import", "broken.so").wait()

    assert code == 2
    assert "cannot import broken.so" in printed
