"""Real kills, signals, crashes and failing writes leave earlier outputs whole."""

import ctypes
import functools
import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from freezecli.base import staging
from freezecli.formats.onnx import files
from tests.formats.onnx.translating.test_faithful import Running
from tests.processes import CONTEXT, Command, files_here, wait_until
from tests.support import X, assert_behaves_like, cli, rand, save

PASSES = """
import ctypes, os, pathlib, time

def segfault(module):
    ctypes.string_at(0)

def abort(module):
    os.abort()

def leave(module):
    os._exit(0)

def hang(module):
    pathlib.Path("../pid").write_text(str(os.getpid()))
    time.sleep(120)
"""


@pytest.fixture
def earlier(monkeypatch):
    """A folder with a model, the output of an earlier run, and a recipe for each misbehaving pass."""
    Path("work").mkdir()
    monkeypatch.chdir("work")
    save(Running().eval(), "export", [X])
    assert cli("export-onnx").exit_code == 0
    Path("faults.py").write_text(PASSES)
    for name in ("segfault", "abort", "leave", "hang"):
        Path(f"{name}.yaml").write_text(f"passes: ['faults:{name}']")
    return files_here()


def without_core_files():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def hanging_command():
    command = Command("export-onnx", "--recipe", "hang.yaml")
    wait_until(lambda: Path("../pid").exists() and Path("../pid").read_text())
    return command


@pytest.mark.parametrize(("fault", "cause"), [("segfault", "Segmentation"), ("abort", "Abort"), ("leave", "status 0")])
def test_a_native_crash_names_the_stage_and_is_reported(earlier, fault, cause):
    arguments = ["export-onnx", "--quiet", "--recipe", f"{fault}.yaml", "--report", "../report.json"]

    code, output = Command(*arguments, before=without_core_files).wait()

    assert code == 3
    assert output.startswith("error: native code crashed (") and cause in output
    assert f"while running pass 'faults:{fault}'" in output
    assert json.loads(Path("../report.json").read_text())["error"]["exit_code"] == 3
    assert files_here() == earlier


def crash_in_onnxruntime():
    without_core_files()
    files.sessions.onnxruntime.InferenceSession.run = lambda *_: ctypes.string_at(0)


def test_a_crash_while_the_staged_file_runs(earlier):
    code, output = Command("export-onnx", "--opset", "21", before=crash_in_onnxruntime).wait()

    assert (code, files_here()) == (3, earlier)
    assert "while verifying" in output


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_ctrl_c_and_termination(earlier, send, number):
    command = hanging_command()

    send(command.pid, number)

    code, output = command.wait()
    assert (code, files_here()) == (128 + number, earlier)
    assert "Traceback" not in output


def test_the_out_of_memory_killer(earlier):
    command = hanging_command()

    os.kill(int(Path("../pid").read_text()), signal.SIGKILL)

    code, output = command.wait()
    assert (code, files_here()) == (137, earlier)
    assert "was killed while running pass 'faults:hang'" in output


def test_the_work_stops_when_only_its_supervisor_is_killed(earlier):
    command = hanging_command()

    os.kill(command.pid, signal.SIGKILL)

    wait_until(lambda: not list(Path().glob(".freezecli-*")))
    assert files_here() == earlier


def test_the_next_run_removes_what_a_killed_one_staged(earlier):
    command = hanging_command()
    os.killpg(command.pid, signal.SIGKILL)
    command.wait()
    assert files_here().items() > earlier.items()

    def is_clean_after_a_run():  # the killed worker may hold its lock a moment longer
        return cli("export-onnx").exit_code == 0 and files_here() == earlier

    wait_until(is_clean_after_a_run)


NAMES = ("model.onnx", "model.onnx.data", "model.state.npz")


def publish_and_die(renames, fresh):
    rename, count = Path.replace, iter(range(99))
    Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(count) == renames else rename(*paths)
    with staging.staged(Path(NAMES[0])) as stage:
        for name in fresh:
            stage.with_name(name).write_text("new")
        staging.publish(stage, Path(NAMES[0]), list(map(Path, NAMES[1:])))


@pytest.mark.parametrize(
    ("old", "fresh"), [(NAMES, NAMES), (NAMES, NAMES[:1]), (NAMES[:1], NAMES), (NAMES[2:], NAMES[:1])]
)
def test_a_kill_between_any_two_renames_never_mixes_runs(old, fresh):
    before, after = (dict.fromkeys(names, text) for names, text in ((old, b"old"), (fresh, b"new")))
    for name in old:
        Path(name).write_text("old")
    for renames in range(len(old) + len(fresh) + 1):
        process = CONTEXT.Process(target=publish_and_die, args=(renames, fresh))
        process.start()
        process.join()

        visible = {name: Path(name).read_bytes() for name in NAMES if Path(name).exists()}
        assert NAMES[0] not in visible or visible in (before, after)
        staging.recover(Path())
        assert files_here() == (before if process.exitcode else after)
    assert process.exitcode == 0


def with_room_for(size):
    """Writes past this size fail as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(("kind", "command"), [("trace", "freeze"), ("export", "freeze"), ("export", "export-onnx")])
def test_a_write_that_fails_part_of_the_way(kind, command):
    save(nn.Linear(256, 256), kind, [rand(1, 256)])
    assert cli(command).exit_code == 0
    before = files_here()

    code, output = Command(command, "--quiet", before=functools.partial(with_room_for, 100_000)).wait()

    assert (code, files_here()) == (2, before), output
    assert output.startswith("error: cannot write ") and "Free some space" in output


def without_root_privileges():
    if os.geteuid() == 0:
        version_3_for_this_process, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3_for_this_process, no_capabilities) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="drops Linux capabilities")
def test_a_read_only_folder(earlier):
    Path().chmod(0o555)

    code, output = Command("export-onnx", before=without_root_privileges).wait()

    Path().chmod(0o755)
    assert (code, files_here()) == (2, earlier)
    assert "cannot write model.onnx" in output and "Make the folder writable" in output


def test_runs_that_race_for_one_output_leave_one_of_theirs():
    models = {"a": Running().eval(), "b": nn.Linear(4, 4).eval()}
    for name, model in models.items():
        save(model, "export", [X]).rename(f"{name}.pt2")

    commands = [Command("export-onnx", f"{name}.pt2", "-o", "dist/model.onnx") for name in "abab"]

    assert [command.wait()[0] for command in commands] == [0] * 4
    names = sorted(path.name for path in Path("dist").iterdir())
    assert names in (["model.onnx"], ["model.onnx", "model.state.npz"])
    assert_behaves_like(models["a" if len(names) == 2 else "b"], "dist/model.onnx", [(X,)] * 2)


def test_a_state_file_of_another_run_does_not_stay(earlier):
    Path("model.onnx").unlink()
    shutil.copy("model.pt2", "../stateful.pt2")
    save(nn.Linear(4, 4), "export", [X])

    assert cli("export-onnx").exit_code == 0
    assert not Path("model.state.npz").exists()


@pytest.mark.parametrize("where", ["verifying", "finding inputs"])
def test_running_out_of_gpu_memory_is_not_taken_for_another_fault(where, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    save(nn.Linear(4, 4), "trace", [X])
    runner = (
        "formats.onnx.running.runner.OnnxRunner" if where == "verifying" else "formats.torchscript.loading.ScriptRunner"
    )
    monkeypatch.setattr(f"freezecli.{runner}.call", exhausted)

    done = cli("export-onnx")

    assert done.exit_code == 2
    assert f"out of GPU memory while {where}" in done.stderr and "smaller batch" in done.stderr
