"""--part: submodules are written on the calls that they get, and the whole is verified with them in place."""

import textwrap
from pathlib import Path

import pytest
import torch

import freezecli
from tests.cli.test_errors import refusal
from tests.formats.python.hub.test_sources import bert, run
from tests.support import assert_close, manual_code

CODE = """
import collections, dataclasses, torch
from torch import nn

Pair = collections.namedtuple("Pair", "hidden score")

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear({width}, {width})

    def forward(self, {arguments}):
{step}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.step, self.idle = nn.Linear(6, {width}), Step(), nn.ReLU()
        {start}

    def forward(self, x):
{loop}
"""
GROWING = """
history = self.encoder(x)[:, None]
while history.size(1) < 4 + int(history.detach().numpy().std() > 100):
    history = torch.cat([history, self.step(history)[:, None]], 1)
return history + torch.rand(())
"""
OPTIONS = {"weights": "best.pt", "inputs": "x:batch=2,6"}
FLAGS = ("export-onnx", "net.py:Net", "--weights", "best.pt", "--input", "x:batch=2,6", "-o", "out/model.onnx")


def write(loop=GROWING, step="return self.linear(history.mean(1)).tanh()", arguments="history", start="", width=4):
    step, loop = (textwrap.indent(text, " " * 8) for text in (step, loop))
    Path("net.py").write_text(CODE.format(loop=loop, step=step, arguments=arguments, start=start, width=width))
    scope = {"__name__": "net"}
    exec(Path("net.py").read_text(), scope)
    model = scope["Net"]().eval().requires_grad_(False)
    torch.save(model.state_dict(), "best.pt")
    return model


def test_the_parts_of_a_loop_that_cannot_be_captured():
    model = write()

    report = freezecli.export_onnx("net.py:Net", "out/model.onnx", parts=["encoder", "step"], **OPTIONS)

    x, history = torch.randn(5, 6), torch.randn(3, 7, 4)
    assert_close(run("out/model.encoder.onnx", {"input": x})["output"], model.encoder(x))
    assert_close(run("out/model.step.onnx", {"history": history})["output"], model.step(history))
    grown = torch.from_numpy(manual_code("parts.md")["forecast"](x.numpy(), 3))
    assert_close(grown[:, 3], model.step(grown[:, :3]))
    assert report.output.signature.inputs[0].shape == ["batch", "history_dim1", 4]
    assert [(part.name, part.file, part.status) for part in report.pipeline.parts] == [
        ("encoder", "model.encoder.onnx", "passed"),
        ("step", "model.step.onnx", "passed"),
    ]
    assert (report.verification.status, report.pipeline.verification.status) == ("passed", "passed")
    assert not Path("out/model.onnx").exists()


def test_nested_arguments_constants_hooks_and_named_results():
    model = write(
        loop="return self.step({'a': self.encoder(x), 'b': None}, 'twice').hidden + 1",
        step="y = self.linear(given['a'])\nreturn Pair(y * (2 if mode == 'twice' else 1), y.sum(1))",
        arguments="given, mode='once'",
        start="self.encoder.register_forward_hook(lambda module, inputs, output: output + 3)",
    )

    report = freezecli.export_onnx("net.py:Net", "out/model.onnx", parts=["encoder", "step"], **OPTIONS)

    x, hidden = torch.randn(5, 6), torch.randn(5, 4)
    assert_close(run("out/model.encoder.onnx", {"input": x})["output"], model.encoder(x))
    assert_close(run("out/model.step.onnx", {"given.a": hidden})["hidden"], 2 * model.step.linear(hidden))
    assert any("mode='twice'" in warning for warning in report.warnings)


def test_a_part_that_acts_beside_its_results_fails_as_a_whole_and_nothing_is_published():
    write(
        loop="self.step.seen = x[:, :4]\nself.step(self.encoder(x))\nreturn self.step.seen",
        step="self.seen = history * 2\nreturn self.linear(history)",
    )

    message = refusal(3, *FLAGS, "--part", "encoder", "--part", "step")

    assert "uses more of encoder, step than arguments and results" in " ".join(message.split())
    assert not list(Path("out").glob("*"))


@pytest.mark.parametrize(
    ("parts", "code", "message"),
    [
        (["stepp"], 2, "Did you mean 'step'"),
        (["step", "step.linear"], 2, "overlap"),
        (["idle"], 2, "never calls idle"),
        (["step"], 3, "'state' is None in one call"),
    ],
)
def test_what_cannot_be_a_part_is_named(parts, code, message):
    write("y = self.encoder(x)\nreturn self.step(y, self.step(y))", "return self.linear(y)", "y, state=None")

    assert message in refusal(code, *FLAGS, *(word for part in parts for word in ("--part", part)))


@pytest.mark.slow
def test_a_part_with_state_and_a_number_that_changes():
    model = write(
        loop="y = self.encoder(x)\nfor n in range(3):\n    y = self.step(y, n)\nreturn y",
        step="self.total.add_(y.mean())\nreturn self.linear(y) * n + self.total",
        arguments="y, n: int",
        start="self.step.register_buffer('total', torch.zeros(()))",
    )

    report = freezecli.export_onnx("net.py:Net", "out/model.onnx", parts="step", **OPTIONS)

    y = torch.randn(5, 4)
    found = run("out/model.step.onnx", {"y": y, "n": 7, "state.total": torch.zeros(())})
    assert_close(found["output"], model.step(y, 7))
    assert report.verification.status == "passed" and Path("out/model.step.state.npz").exists()


@pytest.mark.slow
def test_a_part_is_frozen_too():
    model = write()

    freezecli.freeze("net.py:Net", "out/model.pt2", parts="step", **OPTIONS)

    history = torch.randn(3, 7, 4)
    assert_close(torch.export.load("out/model.step.pt2").module()(history), model.step(history))


@pytest.mark.slow
def test_a_backbone_is_cut_out_of_a_hub_model():
    model = bert().requires_grad_(False)

    report = freezecli.export_onnx("tiny", "out/model.onnx", parts="bert")

    ids = torch.randint(3, 40, (3, 9))
    found = run("out/model.bert.onnx", {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    assert_close(found["last_hidden_state"], model.bert(ids).last_hidden_state)
    assert report.verification.status == "passed"
