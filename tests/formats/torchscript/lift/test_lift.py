"""The language that the lifter covers, its control flow and its state."""

import enum
from typing import NamedTuple, Optional

import numpy
import onnx
import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import UnsupportedError
from tests.support import (
    X,
    assert_behaves_like,
    assert_close,
    input_options,
    interface,
    load,
    rand,
    run_job,
    save,
    script,
)

LIFTING_JOBS = pytest.mark.parametrize("job", ["convert", "onnx"])
BATCH = {0: "batch"}


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Mode(enum.Enum):
    SINE = 1
    COSINE = 2


@script
class Range:
    def __init__(self, low: float, high: float):
        self.low = low
        self.high = high

    def clamp(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)


@interface
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


def scaled(x: Tensor, factor: float = 2.0, shift: Optional[Tensor] = None) -> Tensor:
    return x * factor if shift is None else x * factor + shift


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.terms = {"a": torch.randn(4), "b": torch.randn(4)}

    def forward(self, x: Tensor):
        parts: list[Tensor] = []
        for name, term in self.terms.items():
            parts.append(x + term if name.startswith("a") else x - term)
        parts.insert(0, parts.pop())
        parts += [x]
        named = {"first": parts[0], "rest": torch.stack(parts[1:]).sum(0)}
        named["both"] = scaled(named["first"], shift=named["rest"])
        return named, Pair(x.amin(1), x.amax(1)), "rest" in named


class Objects(nn.Module):
    stage: Stage

    def __init__(self):
        super().__init__()
        self.mode = Mode.COSINE
        self.limits = Range(-0.5, 0.5)
        self.stage = nn.Linear(4, 4)

    def halved(self, x: Tensor) -> Tensor:
        return x / 2

    def forward(self, x: Tensor):
        waiting = torch.jit._fork(self.halved, x)
        y = x.sin() if self.mode == Mode.SINE else x.cos()
        with torch.no_grad():
            y = Range(0.0, 0.9).clamp(y) + self.limits.clamp(x)
        return self.stage.forward(y) + torch.jit._wait(waiting)


class Sizes(nn.Module):
    def forward(self, x: Tensor):
        rows, columns = x.shape
        assert columns == 4, "four columns"
        if rows > 100 or x.dim() != 2:
            raise ValueError(f"{rows} rows")
        half = x[: (rows + 1) // 2].reshape([-1] + list(x.shape[1:]))
        as_tensor = torch.tensor([rows, columns * 2])
        return half / float(rows) ** 0.5, as_tensor, torch.arange(max(rows - 3, 1)), x.numel() % 3, int(rows * 0.7)


class InPlace(nn.Module):
    def forward(self, x: Tensor):
        y = torch.zeros_like(x)
        y[:, 1:3] = x[:, :2]
        y[:, 0] += 1
        y[y > 0.5] = 0.25
        z = y.clone().unsqueeze_(0)
        return z.relu_().mul_(2), y


class EarlyReturn(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x: Tensor):
        if bool(x.sum() > 0):
            return self.linear(x)
        y = x.cos()
        if bool(x.min() < -5):
            return y * 2
        return y


class SeveralValues(nn.Module):
    def forward(self, x: Tensor):
        parts = [x, x]
        if bool(x.sum() > 0) and bool(x.max() < 5):
            count, factor, rest = 1, 0.5, x[:, :2]
            parts[0] = x.exp()
        else:
            count, factor, rest = 3, 1.5, x[:, :3]
        return parts[0] * count * factor + parts[1], rest


class BranchOnSize(nn.Module):
    def forward(self, x: Tensor):
        if x.size(0) % 2 == 1:
            x = torch.cat([x, x[:1]])
        return x.sin() if x.size(0) > 2 else x.cos()


class WriteInBranch(nn.Module):
    def forward(self, x: Tensor):
        y = x + 1
        if bool(x.sum() > 0):
            y[0] *= 2
        return y


class WhileLarge(nn.Module):
    def __init__(self):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(4) / 2)

    def forward(self, x: Tensor):
        turns, total = 0, torch.zeros_like(x)
        while bool(x.abs().sum() > 0.1):
            x = x * self.decay if bool(x.sum() > 0) else x * 0.5
            total += x
            turns += 1
        return x, total, turns


class LoopWithBreak(nn.Module):
    def forward(self, x: Tensor):
        for step in range(20):
            x = x * 1.5 + step
            if bool(x.abs().max() > 50):
                break
        return x


class ReturnFromLoop(nn.Module):
    def forward(self, x: Tensor):
        for row in range(x.size(0)):
            if bool(x[row].sum() > 0):
                return x[row] * 2
        return x[0]


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(4, 3)

    def forward(self, x: Tensor):
        hidden, outputs, sums = torch.zeros(1, 3), [], torch.zeros(x.size(0))
        for step in range(x.size(0)):
            hidden = self.cell(x[step].unsqueeze(0), hidden)
            outputs.append(hidden)
            sums[step] = hidden.sum()
        return torch.stack(outputs, 1), torch.cat(outputs), sums


class NestedLoops(nn.Module):
    def forward(self, x: Tensor):
        total = x[0]
        for row in range(1, x.size(0)):
            for _ in range(row):
                total = total.sin() + x[row]
        return total


class CountsCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.average = 0.0
        self.last = (torch.zeros(4), torch.ones(4))
        self.debug = torch.zeros(0)

    def forward(self, x: Tensor):
        self.calls += 1
        self.debug = x
        older, newer = self.last
        if self.calls > 1:
            self.average += float(x.mean())
        self.last = (newer, x.sum(0) + older)
        return x * self.calls + self.average, older


class WritesBufferInBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x: Tensor):
        if bool(x.sum() > 0):
            self.total += x.sum(0)
        return x + self.total


MODELS = [
    *(Containers, Objects, Sizes, InPlace, EarlyReturn, SeveralValues, BranchOnSize, WriteInBranch, WhileLarge),
    *(LoopWithBreak, ReturnFromLoop, Recurrence, NestedLoops, CountsCalls, WritesBufferInBranch),
]
OTHERS = [(X.abs(),), (-X.abs(),), (-9 * X.abs(),), (rand(5, 4) + 0.5,), (rand(1, 4),), (rand(10, 4) / 100,)]


@LIFTING_JOBS
@pytest.mark.parametrize("model", MODELS)
def test_lifted_code_matches_on_inputs_that_the_job_never_saw(model, job):
    run_job(job, model().eval(), "script", X, free=BATCH, unseen=OTHERS)


@pytest.mark.parametrize("model", MODELS)
def test_the_same_code_freezes(model):
    run_job("freeze", model().eval(), "script", X, free=BATCH, unseen=OTHERS)


class TracedSizes(nn.Module):
    def forward(self, x: Tensor):
        rows = x.shape[0]
        doubled = torch.cat([x, x]).view(rows * 2 // 2, -1)
        return doubled / rows + torch.arange(rows - 1 + 1)[:, None], x.new_ones(rows % 3 + 1)


@LIFTING_JOBS
def test_traced_size_arithmetic_stays_symbolic(job):
    run_job(job, TracedSizes(), "trace", X, free=BATCH, unseen=OTHERS)


def test_convert_keeps_names_ties_and_hierarchy():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Sequential(nn.Linear(4, 9, bias=False))).eval()
    model[1][0].weight = model[0].weight

    run_job("convert", model, "script", torch.tensor([[1, 5]]))

    program = torch.export.load("model.pt2")
    assert list(program.state_dict) == ["0.weight", "1.0.weight"]
    assert program.state_dict["0.weight"].data_ptr() == program.state_dict["1.0.weight"].data_ptr()
    [linear] = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    assert list(linear.meta["nn_module_stack"].values())[-2:] == [
        ("1", "torch.nn.modules.container.Sequential"),
        ("1.0", "torch.nn.modules.linear.Linear"),
    ]


def test_outputs_are_named_for_keys_and_fields():
    run_job("onnx", Containers(), "script", X)

    names = [output.name for output in onnx.load("model.onnx").graph.output]
    assert names == ["output_0.first", "output_0.rest", "output_0.both", "output_1.low", "output_1.high", "output_2"]


class Scalars(nn.Module):
    def forward(self, x: Tensor, times: int, scale: float = 2.0, flip: bool = False):
        for _ in range(times):
            x = x.sin() * scale
        return -x if flip else x


def test_scalar_inputs_stay_variable_in_onnx():
    run_job("onnx", Scalars(), "script", X, 2, 1.5, False, unseen=[(X, 0, 1.0, True), (X, 5, -0.5, False)])


def test_an_integer_input_stays_variable_in_a_converted_program():
    run_job("convert", Scalars(), "script", X, 2, unseen=[(X, 0), (X, 5)])


class PicksAxis(nn.Module):
    def forward(self, x: Tensor, axis: int):
        return x.softmax(axis)


@LIFTING_JOBS
def test_a_scalar_that_must_be_fixed_makes_the_file_reject_other_values(job):
    report = run_job(job, PicksAxis(), "script", X, 1)

    assert any("'axis' is fixed to 1" in warning for warning in report.warnings)
    with pytest.raises(Exception, match=r"axis"):
        load(report.output.path)(X, 0)


class NestedInputs(nn.Module):
    def forward(
        self, x: Tensor, state: tuple[Tensor, Tensor], mask: Optional[Tensor] = None, extra: Optional[Tensor] = None
    ):
        y = x + state[0] * state[1]
        return y if extra is None else y + extra


@LIFTING_JOBS
def test_nested_and_skipped_arguments(job):
    save(NestedInputs(), "script", [])
    specs = ["x:2,4", "state.0:2,4", "state.1:4", "extra:4"]

    report = (freezecli.convert if job == "convert" else freezecli.export_onnx)("model.pt", inputs=specs)

    written = load(report.output.path)
    actual = written(X, (X, X[0]), extra=X[1]) if job == "convert" else written(X, (X, X[0]), X[1])
    assert_close(actual, X + X * X[0] + X[1])


class CreatesState(nn.Module):
    previous: Optional[Tensor]

    def __init__(self):
        super().__init__()
        self.previous = None
        self.warm = False

    def forward(self, x: Tensor):
        previous = self.previous
        y = x.cos() if previous is None else x + previous
        y = y * 2 if self.warm else y
        self.previous = y
        self.warm = True
        return y


@LIFTING_JOBS
def test_state_that_the_first_call_creates(job):
    run_job(job, CreatesState(), "script", X, unseen=[(-X,)])


class GainsAnAxis(nn.Module):
    def __init__(self):
        super().__init__()
        self.cache = torch.zeros(0, 4)

    def forward(self, x: Tensor):
        self.cache = self.cache.unsqueeze(0)
        return self.cache.sum() + x


class ArmsDisagree(nn.Module):
    def forward(self, x: Tensor):
        return x.sum() if bool(x.sum() > 0) else x


class FixesItsBatch(nn.Module):
    def forward(self, x: Tensor):
        return x + torch.ones(2, 4)


class WritesToEither(nn.Module):
    def forward(self, x: Tensor):
        first, second = x + 1, x + 2
        chosen = first if bool(x.sum() > 0) else second
        chosen.mul_(2)
        return first + second


@LIFTING_JOBS
@pytest.mark.parametrize(
    ("model", "free", "message"),
    [
        (GainsAnAxis, None, "state in '0.cache'"),
        (ArmsDisagree, None, r"float32\[\] in one arm .* module '0', at `return x.sum\(\) if"),
        (FixesItsBatch, BATCH, "axis 'batch' cannot stay free: `add` fixes it to 2, in module '0'"),
        (WritesToEither, None, "in-place write that reaches it on some paths only"),
    ],
)
def test_what_cannot_be_lifted_is_refused_with_its_place(model, free, message, job):
    with pytest.raises(UnsupportedError, match=message):
        run_job(job, nn.Sequential(model()), "script", X, free=free)


class GrowsInLoop(nn.Module):
    def forward(self, x: Tensor):
        while bool(x.abs().sum() < 30):
            x = torch.cat([x, x * 1.5], 1)
        return x


@LIFTING_JOBS
def test_a_loop_value_may_grow(job):
    run_job(job, GrowsInLoop(), "script", X, unseen=[(X / 10,), (X * 100,)])


@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.convert, freezecli.export_onnx])
def test_arms_that_no_input_reached_are_reported(job):
    model = WriteInBranch().eval()
    save(model, "script", [])

    one = job("model.pt", **input_options(model, [(X.abs(),)]))
    both = job("model.pt", **input_options(model, [(X.abs(),), (-X.abs(),)]))

    assert one.verification.unreached_branches == ["the false arm in the top module, at `if bool(x.sum() > 0):`"]
    assert any("no input reached the false arm" in warning for warning in one.warnings)
    assert len(both.verification.reached_branches) == 2
    assert not both.warnings


def test_a_converted_program_exports_with_its_control_flow():
    model = WhileLarge().eval()
    run_job("convert", model, "script", X, free=BATCH)

    report = freezecli.export_onnx("model.pt2")

    assert report.after.operators["Loop"] == report.after.operators["If"] == 1
    assert_behaves_like(model, "model.onnx", OTHERS)


@pytest.mark.parametrize("job", [freezecli.freeze, freezecli.export_onnx, freezecli.convert])
@pytest.mark.parametrize("name", ["decoder_scripted.pt", "decoder_traced.pt", "decoder_frozen.pt", "decoder.pt2"])
def test_files_saved_on_a_gpu_work_without_one(name, job, request):
    folder = request.config.rootpath / "tests/data/saved_on_cuda"
    if job is freezecli.convert and name.endswith(".pt2"):
        pytest.skip("already an exported program")
    suffix = {freezecli.export_onnx: ".onnx", freezecli.convert: ".pt2"}.get(job, (folder / name).suffix)

    job(folder / name, f"out{suffix}")

    ids = torch.from_numpy(numpy.load(folder / "decoder_inputs.npz")["ids"])
    assert_close(load(f"out{suffix}")(ids), torch.from_numpy(numpy.load(folder / "decoder_expected.npy")))
