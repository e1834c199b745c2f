"""The commands, recipes and code in the README and the manual run as written."""

import re
import shlex
import sys
from pathlib import Path

import numpy
import pytest

import freezecli
from freezecli.recipe.reading import read_recipe
from tests.onnx_export.test_faithful import Running
from tests.support import IMAGE, Net, X, cli, run_job, save, trained

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh") or blocks(page, "yaml")])
def test_commands_and_recipes(page):
    save(trained(Net()), "script", [])
    commands = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    for index, recipe in enumerate(blocks(page, "yaml")):
        Path(f"{index}.yaml").write_text(recipe)
        assert read_recipe(Path(f"{index}.yaml"))
        commands.append(["freezecli", "export-onnx", "--recipe", f"{index}.yaml"])

    results = [cli(*command[1:]) for command in commands if command[0] == "freezecli"]

    assert [done.stderr for done in results] == [""] * len(results)
    assert {done.exit_code for done in results} == {0}


def test_the_python_example(capsys):
    save(trained(Net()), "script", [])

    exec(blocks("docs/commands.md", "python")[0], {})

    assert capsys.readouterr().out.startswith("passed ")


def test_the_custom_pass(monkeypatch):
    Path("my_passes.py").write_text(blocks("docs/recipes.md", "python")[0])
    monkeypatch.delitem(sys.modules, "my_passes", raising=False)

    report = run_job("freeze", trained(Net()), "export", IMAGE, passes=[{"my_passes:relu_as_clamp": {"floor": 0.0}}])

    assert report.after.operators["clamp_min"] == 3


def test_the_calling_loop_for_state():
    model, example = Running().eval(), {}
    freezecli.export_onnx(save(model, "export", [X]))

    exec(blocks("docs/onnx-functions.md", "python")[0], example)

    numpy.testing.assert_allclose(list(example["run_stream"]([X.numpy()] * 3)), [model(X) for _ in range(3)], rtol=1e-5)
