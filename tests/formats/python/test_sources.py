"""Python code with a checkpoint as the source, and --rename."""

import argparse
import json
from pathlib import Path

import onnx
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import freezecli
from tests.cli.test_errors import refusal
from tests.support import X, assert_behaves_like, cli, load, rand, run_job, save

CODE = """
import dataclasses
import torch
from torch import nn

@dataclasses.dataclass
class Scores:
    logits: torch.Tensor

class Net(nn.Module):
    def __init__(self, width=4, act="relu"):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout()
        self.act = getattr(torch, act)

    def forward(self, x, gain: float = 1.0):
        return self.act(self.drop(self.norm(self.first(x)))) * gain

class Wrapped(Net):
    def forward(self, x, extras):
        return Scores(super().forward(x) + extras["shift"])

class Steered(Net):
    def forward(self, x):
        if x.sum() > 0:
            return {'up': x}
        return -x

class Misleading(Net):
    def forward(self, x):
        return super().forward(x) + (type(x) is torch.Tensor)
"""
ARGUMENTS = ["--arg", "width=6", "--arg", "act=tanh", "--input", "x:batch=1,4"]
UNSEEN = [(rand(5, 4),), (rand(1, 4),)]


@pytest.fixture
def net():
    Path("net.py").write_text(CODE)
    scope = {"__name__": __name__}
    exec(CODE, scope)
    model = scope["Net"](6, "tanh")
    model(rand(9, 4))
    torch.save(model.state_dict(), "best.pth")
    return model.eval()


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        save_file,
        lambda state, path: torch.save({"epoch": 3, "model": prefixed("module._orig_mod.", state)}, path),
        lambda state, path: torch.save({"state_dict": state}, path, _use_new_zipfile_serialization=False),
    ],
    ids=["state dict", "safetensors", "wrapped", "old format"],
)
def test_checkpoints_as_training_saves_them(net, write, request):
    write(net.state_dict(), "saved")
    command = ["export-onnx", "net.py:Net", *ARGUMENTS, "--weights", "saved"]
    if torch.__version__ >= "2.16" and "old format" in request.node.name:
        assert "add --trust" in refusal(2, *command)
        command.append("--trust")

    done = cli(*command)

    assert (done.exit_code, "VERIFIED" in done.stdout) == (0, True)
    assert_behaves_like(net, "net.onnx", UNSEEN)


@pytest.mark.parametrize(("command", "output"), [("freeze", "net.frozen.pt2"), ("convert", "net.pt2")])
def test_a_module_by_its_dotted_name_becomes_a_program(net, command, output):
    Path("models").mkdir()
    Path("net.py").rename("models/net.py")

    assert cli(command, "models.net:Net", *ARGUMENTS, "--weights", "best.pth").exit_code == 0

    assert_behaves_like(net, output, UNSEEN)
    assert ("first.weight" in load(output).state_dict()) == (command == "convert")


def test_nested_inputs_shared_axes_and_an_output_class(net):
    inputs = ["x:batch=2,4", "extras.shift:batch=2,6"]

    report = freezecli.export_onnx(
        "net.py:Wrapped", args={"width": 6, "act": "tanh"}, weights="best.pth", inputs=inputs
    )

    graph = onnx.load("net.onnx").graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["x", "extras.shift", "logits"]
    assert report.steps[0].name == "capture"
    torch.testing.assert_close(load("net.onnx")(rand(3, 4), rand(3, 6))[0], net(rand(3, 4)) + rand(3, 6))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("first.bias"), "lacks first.bias"),
        (lambda state: state.update(extra=X), "no place in the model for extra"),
        (lambda state: state.update({"norm.bias": X}), "another shape for norm.bias ([2, 4], not [6])"),
        (lambda state: state.update(settings=argparse.Namespace()), "--trust"),
    ],
)
def test_weights_that_do_not_fit_are_named(net, edit, message):
    state = net.state_dict()
    edit(state)
    torch.save(state, "best.pth")

    assert message in refusal(2, "export-onnx", "net.py:Net", *ARGUMENTS, "--weights", "best.pth")


@pytest.mark.parametrize(
    ("code", "arguments", "message"),
    [
        (2, ["net.py:Nett"], "Did you mean 'Net'"),
        (2, ["net.py"], "net.py:Net"),
        (2, ["other.py:Net"], "no file other.py"),
        (2, ["net.py:Net"], "--input x:SIZES"),
        (2, ["net.py:Net", "--arg", "widht=3"], "Did you mean 'width'"),
        (2, ["net.py:Net", "--arg", "act=nothing"], "net.py:14"),
        (2, ["best.pth"], "net.py:Net --weights"),
        (3, ["net.py:Steered", "--input", "x:2,4"], "net.py:25: `if x.sum() > 0:`"),
        (1, ["net.py:Misleading", "--input", "x:2,4", "--weights", "random"], "Place: capturing"),
    ],
)
def test_mistakes_name_their_cause(net, code, arguments, message):
    assert message in refusal(code, "export-onnx", *arguments)


@pytest.mark.slow
def test_init_and_the_cache_follow_the_code_the_arguments_and_the_weights(net):
    Path("helper.py").write_text("FACTOR = 1\n")
    Path("net.py").write_text(CODE.replace("* gain", "* FACTOR") + "from helper import FACTOR\n")
    assert cli("init", "net.py:Net", *ARGUMENTS, "--weights", "best.pth", "--no-verify").exit_code == 0

    def reason():
        return freezecli.build_targets().targets[-1].stale_reason

    assert (reason(), reason()) == ("not built yet", None)
    Path("helper.py").write_text("FACTOR = 2\n")
    assert reason() == "helper.py changed"
    torch.testing.assert_close(load("dist/net.onnx")(X)[0], 2 * net(X))
    torch.save(net.state_dict() | {"first.bias": rand(6)}, "best.pth")
    assert reason() == "best.pth changed"
    Path("freezecli.yaml").write_text(Path("freezecli.yaml").read_text().replace("tanh", "sin"))
    assert reason() == "the recipe changed: args"


def test_inspect(net):
    facts = json.loads(cli("inspect", "net.py:Net", *ARGUMENTS, "--json").stdout)

    assert "net.py:Net" in json.dumps(facts) and "first.weight" in json.dumps(facts)


def test_inputs_and_outputs_can_be_renamed_or_swapped():
    report = run_job("onnx", nn.Linear(4, 2), "export", X, rename={"input": "output", "output": "class-scores"})

    graph = onnx.load(report.output.path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["output", "class-scores"]


@pytest.mark.parametrize(
    ("rename", "message"), [("inptu=x", "Did you mean 'input'"), ("input=weight", "used twice"), ("x", "NAME=VALUE")]
)
def test_a_renaming_that_cannot_work(rename, message):
    save(nn.Linear(4, 2), "export", [X])

    assert message in refusal(2, "export-onnx", "--rename", rename)
