"""`build` follows the files that a model's code opens, a model's folder, and a hub model's branch."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import freezecli
from freezecli.jobs.runs import Run
from freezecli.report.data import FileRecord
from tests.support import X, cli, load, save

CODE = """
import glob, os, safetensors, torch
from safetensors.torch import load_file
import settings

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = settings.GAIN * torch.load("a.pt", mmap=True) * load_file("b.safetensors")["gain"]
        with safetensors.safe_open("c.safetensors", "numpy") as file:
            self.gain *= float(file.get_tensor("gain"))
        self.gain *= len(glob.glob("*.part")) + len(os.listdir("shards")) + os.path.exists("extras/bonus") + 1
        with open("extras/log.txt", "a") as log:
            log.write("built")

    def forward(self, x):
        with open("late.txt") as file:
            return x * self.gain * float(file.read())
"""


def reasons():
    try:
        report = freezecli.build_targets(check=True)
    except freezecli.VerificationError as error:
        report = error.report
    return {target.stale_reason for target in report.targets}


def test_what_a_pass_or_a_metric_opens_counts():
    save(torch.nn.Linear(4, 4), "export", [X])
    Path("own.py").write_text(
        "LEVEL = open('at_import.txt').read()\n"
        "def prune(module): open('for_the_pass.txt').read()\n"
        "def score(model): return float(open('labels.txt').read())\n"
    )
    Path("freezecli.yaml").write_text("passes: ['own:prune']\nmetric: own:score\ntargets: [a.pt2, b.pt2]")
    names = ["at_import.txt", "for_the_pass.txt", "labels.txt"]
    for name in names:
        Path(name).write_text("1")
    freezecli.build_targets()
    assert reasons() == {None}

    for name in names:
        Path(name).write_text("2")
        assert reasons() == {f"{name} changed"}
        Path(name).write_text("1")


def test_what_the_code_opens_lists_or_looks_for_counts():
    Path("net.py").write_text(CODE)
    Path("settings.py").write_text("GAIN = float(open('gain.txt').read())")
    Path("freezecli.yaml").write_text("model: net.py:Net\ninputs: x:2,4\nverify: false\ntargets: [a.pt2, dist/b.onnx]")
    torch.save(torch.tensor(1.0), "a.pt")
    for name in ("b.safetensors", "c.safetensors"):
        save_file({"gain": torch.tensor(1.0)}, name)
    for name in ("gain.txt", "late.txt"):
        Path(name).write_text("1")
    for name in ("shards", "extras"):
        Path(name).mkdir()
    freezecli.build_targets()
    Path("extras/log.txt").write_text("anything")
    assert reasons() == {None}

    for name in ("a.pt", "b.safetensors", "c.safetensors", "gain.txt", "late.txt"):
        content = Path(name).read_bytes()
        Path(name).write_text("2")
        assert reasons() == {f"{name} changed"}
        Path(name).write_bytes(content)
    for name, reason in {"1.part": "is new", "shards/1": "is new", "extras/bonus": "changed"}.items():
        Path(name).touch()
        assert reasons() == {f"{name} {reason}"}
        Path(name).unlink()

    Path("gain.txt").write_text("3")
    freezecli.build_targets()
    torch.testing.assert_close(load("a.pt2")(X), 3 * X)


@pytest.fixture
def empty_jobs(monkeypatch):
    """What is stale does not depend on what a job writes."""

    def job(_run, recipe, model, report):
        recipe.output.write_text("written")
        report.source = FileRecord(str(model), "hub", 0, "")
        report.output = FileRecord.of(recipe.output, "onnx")
        report.status = "written"

    monkeypatch.setattr(Run, "job", job)


@pytest.mark.parametrize(
    ("name", "reason"),
    [("chat_template.jinja", "is new"), ("pooling/more.json", "is new"), ("pooling/config.json", "changed")],
)
def test_each_file_in_a_models_folder_counts(empty_jobs, name, reason):
    Path("saved/pooling").mkdir(parents=True)
    Path("saved/config.json").write_text("{}")
    Path("saved/pooling/config.json").write_text("{}")
    Path("freezecli.yaml").write_text("model: saved\ntargets: [saved/a.onnx, saved/b.onnx]")
    freezecli.build_targets()
    assert reasons() == {None}

    Path("saved", name).write_text("other")

    assert reasons() == {f"saved/{name} {reason}"}


def put_in_hub_cache(name, commit, files):
    texts = {f"snapshots/{commit}/{file}": text for file, text in files.items()}
    for file, text in {"refs/main": commit, **texts}.items():
        path = Path(f"cache/models--owner--{name}", file)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def test_an_adapters_own_branch_is_followed_when_its_base_is_not_known(empty_jobs, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    settings = {"adapter_config.json": '{"base_model_name_or_path": "owner/base"}'}
    put_in_hub_cache("base", "a" * 40, {"config.json": "{}"})
    put_in_hub_cache("lora", "b" * 40, settings)
    Path("freezecli.yaml").write_text("model: hf:owner/lora\ntargets: [adapted.onnx]")
    freezecli.build_targets()

    shutil.rmtree("cache/models--owner--base")
    assert reasons() == {None}

    put_in_hub_cache("lora", "c" * 40, settings)
    assert reasons() == {f"hf:owner/lora has moved to commit {'c' * 12}"}


def test_a_branch_that_has_moved_makes_a_target_stale(empty_jobs, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    put_in_hub_cache("name", "a" * 40, {"config.json": "{}"})
    pinned = f"{{model: 'hf:owner/name@{'a' * 40}', output: pinned.onnx}}"
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"base_model_name_or_path": "owner/name"}')
    adapter = "{model: lora, output: adapted.onnx}"
    Path("freezecli.yaml").write_text(f"model: hf:owner/name\ntargets: [main.onnx, {pinned}, {adapter}]")
    freezecli.build_targets()
    assert reasons() == {None}

    put_in_hub_cache("name", "b" * 40, {"config.json": "{}"})
    assert reasons() == {None, *(f"{model} has moved to commit {'b' * 12}" for model in ("hf:owner/name", "lora"))}

    with monkeypatch.context() as online:
        online.setattr(hub, "get_hf_file_metadata", lambda url: None)
        assert not freezecli.build_targets().warnings
    shutil.rmtree("cache")
    done = cli("build", "--check")
    assert (done.exit_code, done.stdout.count("the hub gave no answer")) == (0, 2)
