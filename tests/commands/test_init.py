"""`init` writes a recipe that works as it stands."""

from pathlib import Path

import jsonschema
import onnx
import pytest
import torch
import yaml
from torch import Tensor, nn

from freezecli.recipe.json_schema import json_schema
from freezecli.recipe.reading import read_recipe
from tests.cli.test_errors import NeedsRate, refusal
from tests.support import IMAGE, KINDS, Net, X, assert_behaves_like, cli, save, trained


def init_and_build(*options, recipe="freezecli.yaml"):
    for arguments in (["init", *options], ["build", recipe]):
        done = cli(*arguments)
        assert done.exit_code == 0, done.output
    jsonschema.validate(yaml.safe_load(Path(recipe).read_text()), json_schema())
    return read_recipe(Path(recipe))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_real_inputs_and_repeated_classes(kind):
    model = trained(Net(2))
    path = save(model, kind, [IMAGE], free={0: "batch"})

    recipe = init_and_build()

    assert recipe.inputs[0].startswith("image:batch=2,3,")
    assert [function.name for function in onnx.load("dist/model.onnx").functions] == ["Block"]
    for output in (f"dist/model.frozen{path.suffix}", "dist/model.onnx"):
        assert_behaves_like(model, output, [(IMAGE[:1],)])
    assert "exists already" in refusal(2, "init")


def test_awkward_names_and_another_folder():
    save(nn.Linear(4, 2), "export", [X]).rename("мой #1: model.pt2")

    recipe = init_and_build("-o", "ci/my recipe.yaml", recipe="ci/my recipe.yaml")

    assert recipe.model.resolve() == Path("мой #1: model.pt2").resolve()
    assert Path("ci/dist/мой #1: model.onnx").exists()


def test_a_target_that_cannot_work_is_commented_out_with_its_reason():
    save(NeedsRate().eval(), "script", [])

    assert len(init_and_build().targets) == 1
    assert "# Left out: it needs inputs" in Path("freezecli.yaml").read_text()
    assert "NOT VERIFIED" in cli("init", "--force").stdout
    assert len(init_and_build("--force", "--input", "audio:n=3", "--input", "rate=2").targets) == 2


class Columns(nn.Module):
    def forward(self, x: Tensor):
        return torch.stack(x.unbind(1))


def test_an_axis_that_onnx_cannot_keep_free_is_not_promised():
    save(Columns().eval(), "script", [])

    assert init_and_build().inputs == ["x:batch=2,8:float32"]
