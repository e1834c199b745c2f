"""What runs eagerly and could be scripted or traced is captured without an edit, and with no needless condition."""

import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

import freezecli
from freezecli.base.origins import code_name
from freezecli.formats.python.capture import capture
from freezecli.formats.python.user_code import code_blueprints
from freezecli.recipe.schema import Recipe
from tests.support import X, assert_behaves_like, load, rand

CODE = """
import math, torch
import torch.nn.functional as F
from torch import nn

class Halver(nn.Module):
    def forward(self, x):
        while x.abs().max() > 1:
            x = x / 2
        return x

def upright(x):
    if x.sum() > 0:
        return x
    return -x

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        {start}

    def forward(self, {arguments}):
{body}
"""
NAME = Path("net.py:Net")
ROWS = "x:batch=2,4"
# No scripting takes a model whose `forward` has these arguments.
UNSCRIPTABLE = "x, **unused"


def write(start, body, arguments="x"):
    """Write net.py and its weights, and return its model."""
    lines = textwrap.indent(textwrap.dedent(body), " " * 8)
    Path("net.py").write_text(CODE.format(start=start, body=lines, arguments=arguments))
    scope = {"__name__": "net"}
    exec(Path("net.py").read_text(), scope)
    model = scope["Net"]().eval()
    torch.save(model.state_dict(), "best.pt")
    return model


def options(model, *inputs):
    return {"inputs": list(inputs), "weights": "best.pt" if model.state_dict() else "random"}


def captured(model, *inputs):
    recipe = Recipe(**options(model, *inputs))
    return capture(code_blueprints(NAME, code_name(NAME), recipe, for_onnx=False)[0], for_onnx=False).program.module()


def assert_rejects(file, *inputs):
    try:
        results = file(*inputs)
    except Exception:
        return
    assert tree_leaves(results)[0].isnan().all()


def test_recurrent_layers_keep_a_free_length():
    model = write(
        "self.lstm, self.gru = nn.LSTM(4, 3, batch_first=True), nn.GRU(3, 2, bidirectional=True)",
        "return self.gru(self.lstm(x)[0])[0]",
        UNSCRIPTABLE,
    )

    assert_behaves_like(model, captured(model, "x:batch=2,steps=3,4"), [(rand(3, 7, 4),), (rand(1, 1, 4),)])


def test_a_strided_neck_takes_every_size_that_the_model_does():
    model = write(
        "self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.SiLU())",
        """
        left, right = self.stem(x).chunk(2, 1)
        return torch.cat([left, F.interpolate(F.avg_pool2d(right, 2), scale_factor=2.0)], 1).mean((2, 3))
        """,
        UNSCRIPTABLE,
    )

    report = freezecli.export_onnx(NAME, **options(model, "x:1,3,height=16,width=16"), verify=False)

    assert report.output.conditions == []
    assert_behaves_like(model, "net.onnx", [(rand(1, 3, 4, 3),), (rand(1, 3, 40, 7),)])


def test_a_test_that_follows_from_a_guard_of_torchs_is_still_a_condition():
    model = write(
        "self.conv = nn.Conv1d(4, 4, 1, 4)",
        "y = F.instance_norm(self.conv(x)).softmax(1)\nreturn dict(y=y) if y.shape[2] != 2 else -y",
        UNSCRIPTABLE,
    )
    program = captured(model, "x:1,4,width=20")

    assert_behaves_like(model, program, [(rand(1, 4, 9),)])
    assert_rejects(program, rand(1, 4, 7))


def test_numbers_that_come_from_sizes_stay_free():
    model = write(
        "",
        """
        n = x.shape[1]
        parts = x[:, : round(n / 2)], x[:, : math.ceil(n / 3)], x[:, : int(n * 0.7)]
        return torch.cat(parts, 1) * float(len(x)) / math.sqrt(n)
        """,
        UNSCRIPTABLE,
    )

    freezecli.convert(NAME, **options(model, "x:batch=2,n=6"), verify=False)

    assert_behaves_like(model, "net.pt2", [(rand(3, size),) for size in (3, 5, 7, 10)])


def test_checks_on_values_and_sizes_become_conditions():
    model = write(
        "",
        """
        assert len(x) % 2 == 0
        assert x.max().item() < 50, "too large"
        if not torch.equal(x, x) or x.min() < -50:
            raise ValueError(f"bad: {x}")
        if x.mean() > 3:
            print(f"{x.mean():.2f}")
        return torch.distributions.Normal(x, x[:, :1] + 20).log_prob(x)
        """,
        UNSCRIPTABLE,
    )

    report = freezecli.export_onnx(NAME, **options(model, ROWS), verify=False)

    assert report.output.conditions[:3] == [
        "batch is a multiple of 2",
        "the check 'too large' in the top module passes",
        "the check 'bad: {}' in the top module passes",
    ]
    assert_behaves_like(model, "net.onnx", [(rand(4, 4),), (X + 9,)])
    for bad in (rand(3, 4), X + 60, X - 25, torch.tensor([[0, -60.0, 0, 0]] * 2)):
        assert_rejects(load("net.onnx"), bad)


def test_torch_cond_is_verified_against_the_eager_model():
    model = write("", "return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))")

    assert freezecli.export_onnx(NAME, **options(model, "x:2,4")).verification.status == "passed"
    torch.testing.assert_close(load("net.onnx")(-X.abs())[0], X.cos())


@pytest.mark.parametrize(
    ("start", "body"),
    [
        ("", "return x if x.sum() > 0 else -x"),
        ("", "return x if x.shape[0] > 3 else -x"),
        ("", "return x if x.shape[0] == 1 else -x"),
        ("", "for row in range(x.shape[0]):\n  x = x + x[row].tanh()\nreturn x"),
        ("self.calls = 0", "self.calls += 1\nreturn x if self.calls > 2 else -x"),
    ],
    ids=["data", "size", "one row", "loop", "counter"],
)
def test_where_torch_export_falls_short_the_model_is_scripted(start, body):
    model = write(start, body)

    samples = [(X.abs(),), (-X.abs(),), (rand(5, 4),), (rand(1, 4),)]
    assert_behaves_like(model, captured(model, ROWS), samples)


def test_a_branch_that_only_picks_a_layout_is_no_condition():
    # The lambda keeps it from being scripted.
    model = write("", "x = (lambda y: y.flip(1))(x)\nif x.shape[0] >= 64:\n  x = x.contiguous()\nreturn x.cos()")

    report = freezecli.export_onnx(NAME, **options(model, ROWS))

    assert report.output.conditions == []
    assert_behaves_like(model, "net.onnx", [(rand(70, 4),)])


def test_numbers_among_the_inputs_vary_if_the_model_can_be_scripted():
    model = write("", "return x.long() * gain + shift", "x, gain: float, shift: int")

    report = freezecli.export_onnx(NAME, **options(model, "x:2,4", "gain=0.5", "shift=3"))

    assert (report.verification.status, report.output.conditions) == ("passed", [])
    assert_behaves_like(model, "net.onnx", [(X * 9, 2.5, -1)])


def test_only_the_parts_that_branch_need_to_be_scriptable():
    model = write(
        "self.first, self.halver = nn.Linear(4, 4), Halver()",
        """
        assert (x < 500).all(), "too large"
        return {"y": upright(self.halver(self.first(x) + parts["shift"])) * gain, "nothing": None}
        """,
        "x, parts, gain=1.0, **unused",
    )

    report = freezecli.export_onnx(NAME, **options(model, ROWS, "parts.shift:batch=2,1", "gain=3.0"))

    assert "the check 'too large' in the top module passes" in report.output.conditions
    samples = [(rand(3, 4) * scale, {"shift": rand(3, 1)}, 3.0) for scale in (40, -40, 0.1)]
    assert_behaves_like(model, "net.onnx", samples)
    assert_rejects(load("net.onnx"), X + 600, rand(2, 1), 3.0)


def test_a_failure_in_a_library_names_the_users_line_and_asks_for_no_rewrite():
    model = write("", "import numpy\nreturn torch.from_numpy(numpy.mean(numpy.atleast_3d(x), 2))")

    with pytest.raises(freezecli.UnsupportedError, match=r"at net\.py:\d+: .*which leads to") as refusal:
        captured(model, ROWS)

    assert "setting of numpy" in refusal.value.hint and "Write" not in refusal.value.hint


def test_a_pickled_module_is_a_model_with_trust():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()).half()
    torch.save({"model": model, "loss": torch.nn.MSELoss(), "ema": None}, "best.pt")

    with pytest.raises(freezecli.UsageError, match="add --trust"):
        freezecli.export_onnx("best.pt", inputs="input:batch=2,4")
    report = freezecli.export_onnx("best.pt", inputs="input:batch=2,4", trust=True, verify=False)

    assert (report.weights.kind, report.weights.key) == ("module", "model")
    assert_behaves_like(model.float(), "best.onnx", [(rand(5, 4),)])
