"""The commands, recipes and code in the README and the manual run as written."""

import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy
import pytest
import torch
import yaml
from torch import nn

import freezecli
from freezecli.jobs.checks import table as check_table
from freezecli.recipe import pass_table, schema
from freezecli.recipe.reading import read_recipe
from scripts.demo import Classifier
from tests.formats.onnx.translating.test_faithful import Running
from tests.formats.python.hub.test_sources import llama
from tests.jobs.test_real_examples import write_photos
from tests.manual import ROOT, blocks, exchanges, missing_from, run
from tests.support import IMAGE, Net, X, cli, rand, run_job, save, trained

PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "freezecli/verify/README.md"]
PAGES += [f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = "docs/tutorial.md"
# They go on from the tutorial's checkpoint.
AFTER_TRAINING = ("docs/sources.md", "docs/shaping.md")


def recipes(page):
    """Those that no `console` block runs."""
    return [block for block in blocks(page, "yaml") if "runs-on" not in block and not block.startswith("# ")]


def replay(page):
    for exchange in exchanges(page):
        if "hf:" in exchange.command:
            continue
        exit_code, output = run(exchange.command)
        assert bool(exit_code) == exchange.shown.startswith("error:"), output
        assert missing_from(output, exchange.shown) is None, output


def save_the_demo():
    torch.jit.script(Classifier().eval()).save("model.pt")
    numpy.savez("samples.npz", rand(16, 3, 32, 32) + rand(16, 3, 1, 1))


def test_the_tutorial_and_the_pages_that_go_on_from_it(capsys):
    shutil.copytree(ROOT / "examples/shapes", ".", dirs_exist_ok=True)

    replay(TUTORIAL)

    exec(blocks(TUTORIAL, "python")[0], {})
    assert capsys.readouterr().out == "square\n"
    Path("freezecli.yaml").unlink()
    for page in AFTER_TRAINING:
        replay(page)


def pages_of_the_demo():
    for page in PAGES:
        commands = "".join(blocks(page, "console"))
        is_timed = "--bench" in commands or "--tune" in commands
        if commands and page not in (TUTORIAL, *AFTER_TRAINING):
            yield pytest.param(page, marks=[pytest.mark.slow] if is_timed else [])


@pytest.mark.parametrize("page", list(pages_of_the_demo()))
def test_commands_print_what_the_page_shows(page):
    save_the_demo()

    replay(page)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_converted_file_goes_through_aotinductor():
    save_the_demo()
    replay("docs/torchscript.md")
    example = {}

    exec(blocks("docs/torchscript.md", "python")[0], example)

    image = rand(3, 3, 32, 32)
    torch.testing.assert_close(example["compiled"](image), torch.jit.load("model.pt")(image))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh") or recipes(page)])
def test_commands_and_recipes(page):
    save(trained(Net()), "script", [])
    numpy.savez("samples.npz", rand(16, 3, 32, 32) + rand(16, 3, 1, 1))
    write_photos(40)
    commands = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    for index, recipe in enumerate(recipes(page)):
        path = Path("freezecli.yaml" if "targets:" in recipe else f"{index}.yaml")
        path.write_text(recipe)
        if not read_recipe(path).targets:
            commands.append(["freezecli", "export-onnx" if "functions:" in recipe else "freeze", "--recipe", path])

    results = [cli(*command[1:]) for command in commands if command[0] == "freezecli" and "hf:" not in str(command)]

    assert [done.stderr for done in results] == [""] * len(results)
    assert {done.exit_code for done in results} == {0}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_makefile_and_then_the_workflow():
    save(trained(Net()), "script", [])
    Path("freezecli.yaml").write_text(blocks("docs/ci.md", "yaml")[0])
    Path("Makefile").write_text(blocks("docs/ci.md", "make")[0])
    [job] = yaml.safe_load(blocks(TUTORIAL, "yaml")[1])["jobs"].values()
    steps = [step["run"] for step in job["steps"] if "run" in step]
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search, "GITHUB_STEP_SUMMARY": "summary.md", "MAKEFLAGS": ""}

    for line in ["make -j2", *(step for step in steps if not step.startswith("pip "))]:
        subprocess.run(line, shell=True, env=environment, check=True)

    summary = Path("summary.md").read_text()
    assert "build: 2 up to date" in summary and "**VERIFIED:** 2 of 2 targets" in summary


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (file, anchor)


def test_the_python_example(capsys):
    save(trained(Net()), "script", [])

    exec(blocks("docs/commands.md", "python")[0], {})

    assert capsys.readouterr().out.startswith("passed ")


def test_the_custom_pass(monkeypatch):
    Path("my_passes.py").write_text(blocks("docs/passes.md", "python")[0])
    monkeypatch.delitem(sys.modules, "my_passes", raising=False)

    report = run_job("freeze", trained(Net()), "export", IMAGE, passes=[{"my_passes:relu_as_clamp": {"floor": 0.0}}])

    assert report.after.operators["clamp_min"] == 3


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_built_in_pass_takes_one_file_one_row_and_one_test(kind, monkeypatch):
    examples = blocks("docs/architecture.md", "python")
    first = next(index for index, block in enumerate(examples) if "def remove_second_relu" in block)
    file, row, test = examples[first : first + 3]
    monkeypatch.setitem(sys.modules, "freezecli.passes.idempotent", module := types.ModuleType("idempotent"))
    exec(file, vars(module))
    monkeypatch.setitem(pass_table.PASSES, "remove_second_relu", eval(row, vars(pass_table)))
    monkeypatch.setattr(schema, "BUILT_IN_PASSES", ["remove_second_relu"])
    with_the_pass = functools.partial(run_job, passes=["remove_second_relu"])

    exec(test, {"run_job": with_the_pass, "nn": nn, "kind": kind, "X": X})


def test_a_check_takes_one_file_and_one_row(monkeypatch):
    file, row = [block for block in blocks("docs/architecture.md", "python") if "weights_inside" in block]
    monkeypatch.setitem(sys.modules, "freezecli.jobs.checks.weights_inside", module := types.ModuleType("check"))
    exec(file, vars(module))
    monkeypatch.setattr(check_table, "CHECKS", (*check_table.CHECKS, eval(row, vars(check_table))))

    with pytest.raises(freezecli.VerificationError, match="several files") as raised:
        freezecli.export_onnx(save(Running().eval(), "export", [X]))

    assert raised.value.report.verification.checks[-1].name == "weights_inside"
    assert raised.value.report.verification.status == "failed"


def test_the_calling_loop_for_state():
    model, example = Running().eval(), {}
    freezecli.export_onnx(save(model, "export", [X]))

    exec(blocks("docs/onnx-functions.md", "python")[0], example)

    numpy.testing.assert_allclose(list(example["run_stream"]([X.numpy()] * 3)), [model(X) for _ in range(3)], rtol=1e-5)


def test_the_generation_loop():
    model, example = llama(), {}
    freezecli.export_onnx("tiny", "chat/model.onnx", verify=False)

    exec(blocks("docs/hub.md", "python")[0], example)

    wanted = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False, eos_token_id=None)
    assert list(itertools.islice(example["generate"]("chat/model.onnx", [5, 6, 7]), 6)) == wanted[0, 3:].tolist()
