"""Captured code keeps neither the example's path nor the state of its first call."""

import textwrap
from pathlib import Path

import numpy
import pytest
import torch

import freezecli
from freezecli.base.origins import code_name
from freezecli.formats.python.capture import capture
from freezecli.formats.python.user_code import code_blueprints
from freezecli.recipe.schema import Recipe
from tests.support import X, assert_behaves_like, load, rand

CODE = """
import collections, itertools, logging, numpy, time, torch
from torch import nn
from torch.compiler import is_exporting

CALLS, CACHE = 0, dict()

class Meter:
    def __init__(self):
        self.sum, self.count, self.level = 0, 0, torch.zeros(4)

    def update(self, value):
        self.sum += value
        self.count += 1

class Net(nn.Module):
    steps = 0
    shared = None

    def __init__(self):
        super().__init__()
        {start}

    def forward(self, x):
        global CALLS
{body}
"""
pytestmark = pytest.mark.filterwarnings("ignore:The tensor attribute")
NAME = Path("net.py:Net")


def write(start, body):
    """Write net.py, and return its model."""
    lines = textwrap.indent(textwrap.dedent(body), " " * 8)
    Path("net.py").write_text(CODE.format(start=start, body=lines))
    scope = {"__name__": "net"}
    exec(Path("net.py").read_text(), scope)
    torch.manual_seed(0)
    return scope["Net"]().eval()


def blueprint():
    return code_blueprints(NAME, code_name(NAME), Recipe(inputs="x:batch=2,4", weights="random"), for_onnx=False)[0]


STATE = {
    "steps": ("", "self.steps += 1\nreturn x * (self.steps > 300)"),
    "Net.steps": ("", "type(self).steps += 1\nseen = self.steps\nreturn x * (seen > 300)"),
    "net.CALLS": ("", "CALLS += 1\nreturn x * (CALLS > 300)"),
    "n": ("self.n, self.gain = 0, 1", "self.n += 1\nif self.n > 300:\n  self.gain = 2\nreturn x * self.gain"),
    "seen": ("self.seen = []", "self.seen.append(1)\nreturn x * (len(self.seen) > 300)"),
    "window": ("self.window = collections.deque(maxlen=3)", "self.window.append(x)\nreturn sum(self.window)"),
    "stats": ("self.stats = dict(n=0)", "own = self.stats\nown['n'] += 1\nreturn x * (own['n'] > 300)"),
    "meter.count": ("self.meter = Meter()", "self.meter.update(1)\nreturn x * (self.meter.count > 300)"),
    "clock": ("self.clock = itertools.count()", "return x * (next(self.clock) > 300)"),
    "hidden": ("", "self.hidden = getattr(self, 'hidden', 0) + 1\nreturn x * (self.hidden > 300)"),
    "act.negative_slope": ("self.act = nn.LeakyReLU()", "self.act.negative_slope += 1e-9\nreturn self.act(x)"),
    "first": ("self.first = None", "if self.first is None:\n  self.first = x\nreturn x + 1e-9 * self.first"),
    "last": ("self.last = None", "y = x if self.last is None else (x + self.last) / 2\nself.last = x\nreturn y"),
    "is_new": ("self.is_new = True", "y = x * self.is_new\nself.is_new = False\nreturn y"),
    "rows": ("self.rows = None", "self.rows = self.rows or len(x)\nreturn x * self.rows"),
    "kept": (
        "self.register_buffer('kept', torch.zeros(0, 4))",
        "self.kept = torch.cat([self.kept, x])\nreturn x + self.kept.mean(0)",
    ),
}
NO_STATE = {
    "a counter": ("", "self.steps += 1\nCALLS += 1\nreturn x + 1"),
    "a counter for a log": ("", "self.steps += 1\nif self.steps % 9 == 0:\n  logging.info(self.steps)\nreturn x + 1"),
    "a list": ("self.log = []", "self.log.append(x)\nif len(self.log) > 5:\n  self.log.pop(0)\nreturn x + 1"),
    "a meter": ("self.meter = Meter()", "self.meter.update(1)\nreturn x.sum(1)"),
    "one entry": ("self.own = dict(n=0, gain=2)", "self.own['n'] += 1\nreturn x * self.own['gain']"),
    "a time": ("", "self.began = time.time()\nself.took = time.time() - self.began\nreturn x + 1"),
    "an intermediate result": ("", "self.map = x.softmax(1)\nreturn self.map * x"),
    "results by name": ("self.found = dict()", "self.found['a'] = x.sin()\nreturn self.found['a'] * x"),
    "a cache": ("self.table = None", "if self.table is None:\n  self.table = torch.arange(4)\nreturn x * self.table"),
    "a class's cache": ("", "if Net.shared is None:\n  Net.shared = torch.arange(4)\nreturn x * self.shared"),
    "a global cache": ("", "if 4 not in CACHE:\n  CACHE[4] = torch.arange(4)\nreturn x * CACHE[4]"),
    "a growing table": (
        "self.table = None",
        "n = x.size(0)\nif self.table is None or len(self.table) < n:\n  self.table = torch.arange(n)\n"
        "return x * self.table[:n, None]",
    ),
}


@pytest.mark.parametrize("name", STATE)
def test_state_that_cannot_be_carried_is_refused_by_name(name):
    write(*STATE[name])

    with pytest.raises(freezecli.UnsupportedError, match=f"calls change {name},"):
        capture(blueprint(), for_onnx=True)


@pytest.mark.parametrize("case", NO_STATE)
def test_what_no_result_depends_on_is_no_state(case):
    model = write(*NO_STATE[case])
    found = blueprint()

    program = capture(found, for_onnx=True).program

    assert not program.graph_signature.buffers
    assert_behaves_like(model, program.module(), [(X,), (rand(5, 4),)])
    assert_behaves_like(model, found.load(), [(X,)])


@pytest.mark.parametrize("job", [freezecli.export_onnx, freezecli.freeze])
def test_tensors_in_plain_attributes_are_carried(job):
    model = write(
        "self.h, self.total, self.pair, self.meter = torch.zeros(4), torch.ones(4), (torch.ones(4),) * 2, Meter()",
        """
        before = self.h
        self.h = (self.h + x[0]).tanh()
        self.total += x.mean(0)
        self.pair = self.pair[1], self.pair[0] * x[0]
        self.meter.level = self.meter.level / 2 + x[0]
        return before, x + self.total + self.pair[0] + self.meter.level
        """,
    )

    report = job(NAME, inputs="x:batch=2,4")

    assert_behaves_like(model, report.output.path, [(rand(3, 4, seed=seed),) for seed in range(4)])
    if job is freezecli.export_onnx:
        names = {"h", "total", "pair_0", "pair_1", "meter_level"}
        assert set(numpy.load("net.state.npz")) == {f"state.{name}" for name in names}


@pytest.mark.parametrize(
    ("body", "for_dtype", "for_rank"),
    [
        ("return x / 255 if x.dtype == torch.uint8 else x + 1", {0}, set()),
        ("return x + 1 if torch.is_floating_point(x[:1] * 2) else x", {0}, set()),
        ("return x / 255 if isinstance(x, torch.ByteTensor) else x + 1", {0}, set()),
        ("return torch.ones(4).to(x) + x", {0}, set()),
        ("return x + 1 if x.relu().ndim == 2 else x", set(), {0}),
        ("return x + len(x.shape)", set(), {0}),
        ("return x[..., 0]", set(), {0}),
        ("return nn.functional.softmax(x, 1).double().to(torch.half).dtype.itemsize * x", set(), {0}),
        ("return x.relu() * x.size(0) + x.double().dtype.itemsize", set(), set()),
    ],
)
def test_which_questions_tie_a_file_to_the_example(body, for_dtype, for_rank):
    write("", body)

    asked = capture(blueprint(), for_onnx=False).asked

    assert (asked.for_dtype, asked.for_rank) == (for_dtype, for_rank)


@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.convert])
def test_a_program_rejects_the_dtypes_and_ranks_of_other_paths(job):
    model = write("", "x = x / 255 if x.dtype == torch.uint8 else x\nreturn x * x.dim()")

    report = job(NAME, inputs="x:batch=2,4")

    assert {"x.dtype == float32", "x.dim() == 2"} <= set(report.output.conditions)
    assert_behaves_like(model, report.output.path, [(rand(3, 4),)])
    for other in (X.to(torch.uint8), rand(2, 4, 4)):
        with pytest.raises((RuntimeError, AssertionError)):
            load(report.output.path)(other)


@pytest.mark.parametrize("flag", ["is_exporting", "torch.compiler.is_compiling", "torch._dynamo.is_compiling"])
def test_the_path_of_eager_mode_is_captured(flag):
    model = write("", f"return x + 1 if {flag}() else x.clamp(max=1e9) + 1")

    program = capture(blueprint(), for_onnx=True).program

    assert_behaves_like(model, program.module(), [(X * 1e12,)])


@pytest.mark.parametrize(
    "around",
    [
        "if not is_exporting() and numpy.isnan(x.numpy()).any():\n  raise ValueError",
        "if is_exporting():\n  x = x.nan_to_num()\nelif x.isnan().any():\n  x = x.nan_to_num()",
    ],
)
def test_only_a_path_that_cannot_be_captured_gives_way_to_that_for_export(around):
    model = write("", f"{around}\nreturn x + is_exporting()")

    captured = capture(blueprint(), for_onnx=True)

    assert len(captured.warnings) == 1
    assert_behaves_like(model, captured.program.module(), [(X,)])


def test_a_step_that_export_would_skip_is_refused():
    write("", "if not is_exporting() and x.max() > 1e30:\n  x = x / 255\nreturn x + 1")

    with pytest.raises(freezecli.UnsupportedError, match=r"x.max\(\) > 1e30"):
        capture(blueprint(), for_onnx=True)
