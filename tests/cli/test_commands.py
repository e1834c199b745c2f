"""The commands as users type them."""

import json
import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest
from torch import nn

from tests.processes import Command
from tests.support import IMAGE, KINDS, Net, X, assert_behaves_like, cli, load, rand, save, trained

COMMAND = [sys.executable, "-m", "freezecli"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_two_main_commands_need_no_other_flag(kind):
    model = trained(Net())
    path = save(model, kind, [IMAGE], free={0: "batch"})
    samples = [(IMAGE,), (rand(5, 3, 6, 6),)]

    assert cli("freeze", path, "--preserve", "fc.weight").exit_code == 0
    assert cli("export-onnx", "--functions", "Block").exit_code == 0

    frozen = f"model.frozen{path.suffix}"
    assert list(load(frozen).state_dict()) == ["fc.weight"]
    assert [function.name for function in onnx.load("model.onnx").functions] == ["Block"]
    assert_behaves_like(model, frozen, samples)
    assert_behaves_like(model, "model.onnx", samples)
    assert sorted(map(str, Path().iterdir())) == sorted([path.name, frozen, "model.onnx"])


@pytest.mark.parametrize("command", [["freeze", "--preserve", "fc.*"], ["export-onnx", "--functions", "Block"]])
def test_the_report_of_a_thirty_layer_model_fits_one_screen(command):
    save(trained(Net(30)), "export", [IMAGE])

    lines = cli(*command).stdout.splitlines()

    assert len(lines) <= 22
    assert max(map(len, lines)) <= 80
    assert any(line.startswith("VERIFIED") and "allowed" in line for line in lines)


@pytest.mark.parametrize(("kind", "command"), [("export", "freeze"), ("export", "export-onnx")])
def test_two_processes_and_folders_give_the_same_bytes(kind, command):
    path = save(trained(Net()), kind, [IMAGE])
    options = ["--functions", "Block"] if command == "export-onnx" else ["--preserve", "blocks.*.conv.*"]
    outputs = [Path("one/first"), Path("two words/другой")]

    assert cli(command, path, "-o", outputs[0], *options).exit_code == 0
    assert Command(command, path, "-o", outputs[1], *options).wait()[0] == 0

    assert outputs[0].read_bytes() == outputs[1].read_bytes()


def test_a_terminal_shows_progress():
    save(nn.Linear(4, 2), "trace", [X])
    ours, theirs = pty.openpty()

    with subprocess.Popen([*COMMAND, "freeze"], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}):
        os.close(theirs)
        screen = b""
        while b"VERIFIED" not in screen:
            screen += os.read(ours, 4096)

    os.close(ours)
    assert b"verifying" in screen


def test_help_imports_neither_torch_nor_pydantic():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "export-onnx" in done.stdout
    assert not imported & {"torch", "pydantic", "onnx", "rich"}


def test_reports_for_programs_and_pull_requests():
    model = nn.Sequential()
    model.add_module("[bold]a|b", nn.Linear(4, 2))
    save(model, "trace", [X])

    done = cli("freeze", "--preserve", "*.bias", "--report", "out/report.json", "--report", "out/report.md")

    report = json.loads(Path("out/report.json").read_text())
    assert (report["schema_version"], report["status"], report["verification"]["status"]) == (1, "written", "passed")
    assert report["output"]["bytes"] == Path("model.frozen.pt").stat().st_size == report["after"]["bytes"]
    assert report["source"].keys() >= {"path", "format", "bytes", "sha256"}
    assert report["attributes"][1] == {"name": "[bold]a|b.bias", "fate": "preserved", "reason": "--preserve *.bias"}
    assert report["passes"][0].keys() >= {"name", "nodes_changed", "seconds"}
    assert "[bold]a|b.bias" in done.stdout
    assert r"| \[bold\]a\|b.bias |" in Path("out/report.md").read_text()


def test_the_report_is_written_on_failure_too():
    assert cli("freeze", "missing.pt", "--report", "report.json").exit_code == 2

    report = json.loads(Path("report.json").read_text())
    assert (report["status"], report["output"], report["error"]["exit_code"]) == ("failed", None, 2)


@pytest.mark.parametrize("name", ["model.pth", "model.bin", "model.pt"])
def test_the_format_is_told_from_the_content(name):
    save(nn.Linear(4, 2), "export", [X]).rename(name)

    assert cli("freeze").exit_code == 0
    assert Path("model.frozen.pt2").exists()


@pytest.mark.parametrize("name", ["my model.pth", "модель.jit", "模型 (1).ts", "a[0]*.torchscript"])
def test_torchscript_under_other_names(name):
    model = nn.Linear(4, 2)
    save(model, "trace", [X]).rename(name)

    for command, suffix in (("freeze", ".frozen.pt"), ("export-onnx", ".onnx")):
        assert cli(command).exit_code == 0
        assert_behaves_like(model, Path(name).stem + suffix, [(X,)])


def test_names_from_a_model_stay_plain_text():
    model = nn.Sequential()
    model.add_module("[red]<img>\x1bc@all http://a :x:", nn.Linear(4, 2))
    save(model, "export", [X])

    screens = [
        cli(*arguments).output
        for arguments in (
            ["inspect"],
            ["freeze", "--trust", "--preserve", "*.bias", "--report", "r.md"],
            ["freeze", "--trust", "--preserve", "x"],
        )
    ]

    assert all("[red]<img>\\x1bc" in screen for screen in screens[:2]), screens
    assert "\x1b" not in "".join(screens)
    assert r"\[red\]\<img\>\\x1bc\@all http\://a \:x:" in Path("r.md").read_text()


def test_no_verify_says_so():
    save(nn.Linear(4, 2), "trace", [X])

    assert "NOT VERIFIED  --no-verify" in cli("freeze", "--no-verify").stdout


def test_passes_lists_the_default_order():
    names = [line.split()[0] for line in cli("passes").stdout.splitlines() if line.startswith("  ") and line[2] != " "]

    assert names[:4] == ["remove_dropout", "remove_no_ops", "fold_constants", "fold_batch_norm"]


@pytest.mark.parametrize(
    ("recipe", "command", "output"),
    [
        ("freeze.yaml", "freeze", "model.frozen.pt"),
        ("onnx-functions.yaml", "export-onnx", "model.onnx"),
        ("build.yaml", "build", "model.onnx"),
        ("custom-pass.yaml", "convert", "model.pt2"),
    ],
)
def test_each_shipped_recipe_runs(recipe, command, output, request):
    model = trained(Net())
    shutil.copytree(request.config.rootpath / "configs", "configs")
    save(model, "script", []).rename("configs/model.pt")
    numpy.savez("configs/samples.npz", rand(16, 3, 32, 32))

    done = cli(command, "--recipe", f"configs/{recipe}")

    assert done.exit_code == 0, done.stderr
    assert len(list(Path("configs").glob("*.yaml"))) == 4
    assert "warning" not in done.stdout
    assert_behaves_like(model, f"configs/dist/{output}", [(rand(3, 3, 32, 32),)])


def test_flags_override_the_recipe_in_the_current_folder():
    save(trained(Net()), "trace", [IMAGE]).rename("net.pt")
    shutil.copy("net.pt", "other.pt")
    Path("freezecli.yaml").write_text("model: net.pt\npreserve: fc.weight\nno-verify: true\n")

    done = cli("freeze", "--preserve", "fc.bias")

    assert "NOT VERIFIED" in done.stdout
    assert list(load("net.frozen.pt").state_dict()) == ["fc.bias"]
