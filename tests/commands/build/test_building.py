"""`build`: what it writes, when it skips, and what stops it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import onnx
import pytest
import torch
from torch import nn

import freezecli
from freezecli.commands.build import cache
from freezecli.commands.build.building import build_recipe
from freezecli.formats.onnx import files
from freezecli.jobs import choose
from tests.cli.test_errors import refusal
from tests.formats.onnx.translating.test_faithful import Running
from tests.processes import Command, files_here
from tests.support import IMAGE, Net, X, assert_behaves_like, cli, load, load_script, save, trained

RECIPE = """\
model: model.pt
inputs: image:batch=2,3,6,6
preserve: fc.weight
targets:
  - output: dist/model.frozen.pt
  - dist/model.pt2
  - {output: dist/model.onnx, opset: 21, functions: Block}
"""
OUTPUTS = ["dist/model.frozen.pt", "dist/model.pt2", "dist/model.onnx"]


def build(*options, code=0):
    done = cli("build", "--report", "report.json", *options)
    assert done.exit_code == code, done.output
    return json.loads(Path("report.json").read_text())


def states(*options, code=0):
    return [(each["status"], each["stale_reason"]) for each in build(*options, code=code)["targets"]]


def small_project(recipe="targets: dist/model.frozen.pt", kind="trace"):
    save(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), kind, [X])
    Path("freezecli.yaml").write_text(recipe)


def test_every_target_is_written_from_one_load(monkeypatch):
    model = trained(Net())
    save(model, "script", [], extra_files={"labels.txt": "cat", "mean.bin": b"\xff"})
    Path("freezecli.yaml").write_text(RECIPE)
    loads, load_source = [], choose.load_source
    monkeypatch.setattr(
        choose, "load_source", lambda *given, **more: loads.append(given) or load_source(*given, **more)
    )

    report = build("--report", "report.md")

    assert len(loads) == 1
    assert [each["command"] for each in report["targets"]] == ["freeze", "convert", "export-onnx"]
    assert (report["status"], report["verification"]["status"]) == ("written", "passed")
    assert r"| dist/model.onnx | written |" in Path("report.md").read_text()
    for output in OUTPUTS:
        assert_behaves_like(model, output, [(IMAGE,), (IMAGE[:1],)])
    assert sorted(map(str, Path("dist").iterdir())) == sorted(OUTPUTS)
    assert list(load(OUTPUTS[0]).state_dict()) == ["fc.weight"]
    scripted, exported = {"labels.txt": ""}, {"labels.txt": ""}
    load_script(OUTPUTS[0], _extra_files=scripted)
    torch.export.load(OUTPUTS[1], extra_files=exported)
    proto = onnx.load(OUTPUTS[2])
    assert scripted["labels.txt"] == b"cat"
    assert exported == {each.key: each.value for each in proto.metadata_props}
    assert exported == {"labels.txt": "cat", "mean.bin.base64": "/w=="}
    assert (proto.opset_import[0].version, proto.functions[0].name) == (21, "Block")


def test_the_bytes_depend_on_neither_the_folder_nor_the_process_nor_the_other_targets():
    save(trained(Net()), "script", [])
    Path("freezecli.yaml").write_text(RECIPE)
    other = Path("другая папка")
    other.mkdir()
    for name in ("model.pt", "freezecli.yaml"):
        shutil.copy(name, other)
    build()
    build("--force", "--only", "*.onnx")
    build("--force", "--only", "model.frozen.pt")

    command = [sys.executable, "-m", "freezecli", "build", "--quiet", other / "freezecli.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})

    assert (done.returncode, done.stderr) == (0, "")
    assert "\x1b" not in done.stdout
    for output in OUTPUTS:
        assert Path(output).read_bytes() == (other / output).read_bytes(), output
        assert b"support.py" not in Path(output).read_bytes()


def test_a_second_build_skips_and_keeps_the_evidence():
    small_project()
    assert states("--check", code=1) == [("stale", "not built yet")]
    assert not Path("dist").exists()
    first = build()
    inode = Path("dist/model.frozen.pt").stat().st_ino
    Path("model.pt").touch()
    Path("freezecli.yaml").write_text("# the same\nverify: true\ntargets:\n- output: dist/model.frozen.pt")

    second = build()

    assert second["status"] == "up_to_date"
    assert (second["verification"], second["output"]) == (first["verification"], first["output"])
    assert cli("build", "--check").stdout == "dist/model.frozen.pt: up to date\n"
    assert Path("dist/model.frozen.pt").stat().st_ino == inode
    assert states("--force") == [("written", "--force")]


def overwrite_keeping_size_and_time(path):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "model.pt changed": lambda: save(nn.Linear(4, 2), "trace", [X]),
    "real.npz changed": lambda: numpy.savez("real.npz", input=2 * X.numpy()),
    "dist/model.frozen.pt is missing": lambda: Path("dist/model.frozen.pt").unlink(),
    "dist/model.frozen.pt changed": lambda: overwrite_keeping_size_and_time(Path("dist/model.frozen.pt")),
    "the recipe changed: atol": lambda: Path("freezecli.yaml").write_text(
        Path("freezecli.yaml").read_text() + "atol: 1"
    ),
    "no record of a build": lambda: next(Path(".freezecli").iterdir()).write_text("{"),
}


@pytest.mark.parametrize("as_large_files", [False, True])
@pytest.mark.parametrize("reason", CHANGES)
def test_what_makes_a_target_stale(reason, as_large_files, monkeypatch):
    monkeypatch.setattr(cache, "LARGE_FILE_BYTES", 0 if as_large_files else cache.LARGE_FILE_BYTES)
    small_project("input_files: real.npz\ntargets: dist/model.frozen.pt\n")
    numpy.savez("real.npz", input=X.numpy())
    build()
    assert states() == [("up_to_date", None)]

    CHANGES[reason]()

    assert states("--check", code=1) == [("stale", reason)]
    assert states() == [("written", reason)]
    assert states("--check") == [("up_to_date", None)]


def test_a_tool_version_or_a_flag_makes_it_stale(monkeypatch):
    small_project()
    build("--no-verify")
    assert "NOT VERIFIED" in cli("build", "--no-verify").stdout
    assert states() == [("written", "the recipe changed: verify")]
    newer = cache.versions() | {"torch": "9"}
    monkeypatch.setattr(cache, "versions", lambda: newer)

    assert states() == [("written", "another version of torch")]


def test_a_custom_pass_and_what_it_imports_count():
    small_project("passes: ['own:check']\ntargets: dist/model.frozen.pt2", "export")
    Path("own.py").write_text("import helper\ndef check(module): assert helper.FINE")
    Path("helper.py").write_text("FINE = 1")
    assert Command("build").wait()[0] == 0
    assert states() == [("up_to_date", None)]

    Path("helper.py").write_text("FINE = 0")

    assert states("--check", code=1) == [("stale", "helper.py changed")]
    assert Command("build").wait()[0] == 2


def test_companion_files_count_and_a_target_may_read_an_earlier_one(monkeypatch):
    monkeypatch.setattr(files, "MOST_INLINE_BYTES", 0)
    model = nn.Sequential(Running(), nn.Linear(4, 300)).eval()
    save(model, "script", [])
    Path("freezecli.yaml").write_text("inputs: input:2,4\ntargets: [a.pt2, {model: a.pt2, output: b.onnx}]")
    build()
    assert_behaves_like(model, "b.onnx", [(X,)] * 2)

    for name in ("b.onnx.data", "b.state.npz"):
        Path(name).write_bytes(b"other")
        assert states() == [("up_to_date", None), ("written", f"{name} changed")]


def test_the_cache_holds_in_a_copy_of_the_folder_and_skipping_imports_no_torch():
    small_project(kind="export", recipe="targets: dist/model.frozen.pt2")
    build()
    shutil.copytree(".", copy := Path("..", f"{Path.cwd().name} copy"))

    for arguments in (["build", copy / "freezecli.yaml", "--check"], ["inspect", "model.pt2"]):
        command = [sys.executable, "-X", "importtime", "-m", "freezecli", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)

        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == 0 and "rich" in imported
        assert not imported & {"torch", "onnx", "numpy", "sympy"}


def test_the_record_of_an_earlier_release_is_stale(request):
    small_project()
    build()
    shutil.copy(request.config.rootpath / "tests/data/cache_format_1.json", next(Path(".freezecli").iterdir()))

    assert states() == [("written", "no record of a build")]


@pytest.mark.parametrize(
    ("gates", "output", "words"),
    [
        ("{max_size: 0.1kB}", "a.pt", "the limit is 100"),
        ("{forbid_operators: 'aten::relu'}", "a.pt", "the output has relu (1)"),
        ("{forbid-operators: [Loop, 'Gem*']}", "a.onnx", "the output has Gemm (1)"),
        ("{require_verification: true}\nverify: false", "a.pt", "--no-verify was given"),
    ],
)
def test_a_gate_exits_1_and_leaves_the_earlier_output(gates, output, words):
    small_project(f"targets: {output}")
    build()
    Path("freezecli.yaml").write_text(f"targets: {output}\ngates: {gates}")
    earlier = Path(output).read_bytes()

    error = build(code=1)["error"]

    assert words in error["message"] + error["hint"]
    assert Path(output).read_bytes() == earlier


def test_gates_that_hold_and_one_that_can_never_fail():
    small_project("targets: a.pt\ngates: {max_size: 1MB, forbid_operators: [Loop, rleu], require_verification: true}")

    assert build()["warnings"] == ["gate forbid_operators: neither torch nor ONNX has an operator 'rleu'"]


def test_a_failing_target_does_not_stop_the_others():
    small_project("targets:\n- {output: a.pt, preserve: wieght, report: a.json}\n- b.pt")

    report = build("--report", "report.md", code=2)

    assert [each["status"] for each in report["targets"]] == ["failed", "written"]
    assert report["status"] == json.loads(Path("a.json").read_text())["status"] == "failed"
    assert "Did you mean" in Path("report.md").read_text()
    assert (Path("a.pt").exists(), Path("b.pt").exists()) == (False, True)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("model: model.pt2", "has no targets"),
        ("targets:\n- a.onnx\n- opset: 20", "freezecli.yaml:3: this target has no `output`"),
        ("targets:\n- a.bin", "freezecli.yaml:2: the extension of a.bin picks no job"),
        ("targets:\n- a.pt", "freezecli.yaml:2: a torch.export file cannot become a TorchScript file"),
        (
            "targets:\n- a.onnx\n- ./a.onnx",
            "freezecli.yaml:3: a.onnx is also written by the target at freezecli.yaml:2",
        ),
        ("model: model.pt2\ntargets: model.pt2", "model.pt2 is also read by"),
        (
            "targets:\n- output: a.onnx\n  opst: 20",
            "freezecli.yaml:3: unknown key 'targets.opst'\n  Next: Did you mean 'opset'",
        ),
    ],
)
def test_mistakes_in_targets(recipe, words):
    small_project(recipe, "export")

    assert words in refusal(2, "build")


def test_builds_side_by_side_in_one_folder():
    small_project("targets: [dist/a.pt, dist/b.pt]")

    commands = [Command("build"), Command("build", "--only", "a.pt"), Command("build", "--only", "dist/b.pt")]

    assert [command.wait()[0] for command in commands] == [0] * 3
    assert states("--check") == [("up_to_date", None)] * 2
    assert not [name for name in files_here() if ".freezecli-" in name]


def test_from_python():
    small_project()

    with pytest.raises(freezecli.VerificationError) as raised:
        freezecli.build_targets(check=True)

    assert raised.value.report.targets[0].status == "stale"
    assert freezecli.build_targets("freezecli.yaml").targets[0].output.path == "dist/model.frozen.pt"


@pytest.mark.parametrize(("stage", "is_refused"), [("finding inputs", True), ("checking b.pt2", False)])
def test_a_model_that_is_replaced_during_the_build_is_not_mixed_with_the_old_one(stage, is_refused):
    new = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    save(new, "export", [X]).rename("next")
    save(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), "export", [X])
    Path("freezecli.yaml").write_text("model: model.pt2\ntargets: [a.pt2, b.pt2]")

    def replace_model(now):
        if now == stage and Path("next").exists():
            Path("next").replace("model.pt2")

    with pytest.raises(freezecli.UsageError, match="changed while") if is_refused else contextlib.nullcontext():
        build_recipe(None, {}, progress=replace_model)

    assert Path("a.pt2").exists() != is_refused
    assert_behaves_like(new, "b.pt2", [(X,)])
