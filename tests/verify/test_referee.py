"""Rounding is not a fault, and a fault is not rounding."""

from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli import VerificationError
from freezecli.report import files
from freezecli.report.data import OperatorCheck
from freezecli.verify.reruns import Reruns
from freezecli.verify.watching.shaking import Shaking
from tests.support import KINDS, Function, X, cli, input_options, load, rand, run_job, save

SIGNAL = rand(16, 256) + 100


class Variance(nn.Module):
    """A difference of two large numbers, with a dtype in its calls."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        x = x.to(torch.float32)
        return ((x * x).mean(1) - x.mean(1) ** 2) * self.gain


def export(kind, **options):
    given = {} if kind == "export" else input_options(Variance(), [(SIGNAL,)])
    return freezecli.export_onnx(save(Variance(), kind, [SIGNAL]), **given, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_as_close_to_float64_as_its_source_passes(kind):
    report = export(kind, report=["report.md"])

    [ruling] = report.verification.referee
    assert report.verification.status == "passed" and ruling.source_error > 1e-4
    assert "source in float64" in Path("report.md").read_text()
    torch.testing.assert_close(load("model.onnx")(SIGNAL)[0], SIGNAL.var(1, correction=0), rtol=0, atol=1e-2)


class Layers(nn.Module):
    """Layers that check their operands' dtypes, or that may draw numbers, and state, before the variance."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(16, 16, 1), nn.BatchNorm1d(16), nn.PReLU(), nn.Dropout(), nn.LayerNorm(256)
        )
        self.recurrent = nn.LSTM(256, 256)
        self.register_buffer("total", torch.zeros(256))

    def forward(self, x):
        self.total.add_(x[0] / 1000)
        x = self.recurrent(self.front(x[None] - 100))[0][0] + self.total + x
        return (x * x).mean(1) - x.mean(1) ** 2


@pytest.mark.parametrize("kind", KINDS)
def test_stock_layers_and_state_run_in_float64(kind):
    model = Layers().eval()
    given = {} if kind == "export" else input_options(model, [(SIGNAL,)])

    assert freezecli.export_onnx(save(model, kind, [SIGNAL]), **given).verification.referee


def one_percent_more(module):
    next(module.parameters()).data.mul_(1.01)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_changed_by_one_percent_still_fails(kind):
    with pytest.raises(VerificationError, match="call 1 on input 1"):
        export(kind, passes=[f"{__name__}:one_percent_more"])


def test_a_tolerance_that_the_user_gave_is_final():
    with pytest.raises(VerificationError, match="call 1 on input 1"):
        export("export", atol=1e-4)


@pytest.mark.parametrize("tolerance", [{"atol": 0.5}, {"atol": 0.5, "rtol": 0.5}])
def test_a_tolerance_for_half_precision_does_not_loosen_the_uncast_job(tolerance):
    path = save(nn.Linear(4, 4), "export", [X])

    with pytest.raises(VerificationError, match="one_percent_more"):
        freezecli.freeze(path, dtype="float16", passes=[f"{__name__}:one_percent_more"], **tolerance)


class Distances(nn.Module):
    def forward(self, x):
        squares = (x * x).sum(1)
        return squares[:, None] + squares - 2 * x @ x.t()


def test_an_output_that_is_all_zero_at_one_size():
    run_job("onnx", Distances(), "export", rand(3, 50), free={0: "batch"})


def test_the_views_show_conditions_probes_and_the_operator_check():
    report = freezecli.freeze(save(nn.Linear(4, 2), "trace", [X]))
    report.output.conditions = ["batch is even"]
    report.verification.operators = OperatorCheck(2, 30)

    text = files.markdown(report)

    assert "batch is even" in text and "2 operator calls checked alone, in 30 runs" in text
    assert "probes: sizes" in cli("freeze", "model.pt").stdout


def test_a_looser_tolerance_keeps_the_referee():
    assert export("export", atol=1.1e-4).verification.referee


def fail(*_):
    raise RuntimeError("a fault in the referee")


def wrong_on_large_values(module):
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.clamp.default:
            node.update_arg(2, 50.0)


@pytest.mark.parametrize("kind", ["trace", "export"])
@pytest.mark.parametrize("broken", [(Shaking, "run"), (Shaking, "_moved"), (Shaking, "_steps"), (Reruns, "_call")])
def test_a_referee_that_raises_is_no_pass(kind, broken, monkeypatch):
    monkeypatch.setattr(*broken, fail)
    path = save(Function(lambda x: x.clamp(-1e9, 1e9).sigmoid() + x.clamp(-1e9, 1e9)), kind, [X])

    with pytest.raises(VerificationError, match="values times 100"):
        freezecli.export_onnx(path, passes=[f"{__name__}:wrong_on_large_values"])


def test_a_referee_without_memory_is_no_pass(monkeypatch):
    def exhaust(*_):
        raise MemoryError

    monkeypatch.setattr(Shaking, "disturb", exhaust)
    path = save(Function(lambda x: x.clamp(-1e9, 1e9)), "export", [X])

    with pytest.raises(freezecli.FreezeError, match="memory"):
        freezecli.export_onnx(path, passes=[f"{__name__}:wrong_on_large_values"])
    assert not Path("model.onnx").exists()


def rare_scores(*after):
    layer = nn.Linear(8, 200)
    layer.weight.data *= 3
    layer.bias.data.fill_(-11)
    return nn.Sequential(layer, nn.Sigmoid(), *after).eval()


def test_small_scores_may_have_the_error_of_the_runtimes_sigmoid():
    model, x = rare_scores(), rand(4, 8)

    report = freezecli.export_onnx(save(model, "export", [x]))

    assert report.verification.status == "passed" and report.after.operators["Sigmoid"] == 1
    torch.testing.assert_close(load("model.onnx")(x)[0], model(x).detach(), rtol=1e-4, atol=2.4e-7)


def test_a_fault_in_small_scores_still_fails():
    path = save(rare_scores(), "export", [rand(4, 8)])

    with pytest.raises(VerificationError, match="one_percent_more"):
        freezecli.export_onnx(path, passes=[f"{__name__}:one_percent_more"])


@pytest.mark.parametrize("magnify", [torch.log, lambda scores: scores / scores.sum(1, keepdim=True)])
def test_a_model_that_magnifies_small_scores_gets_an_exact_sigmoid(magnify):
    report = run_job("onnx", rare_scores(Function(magnify)), "export", rand(4, 8), unseen=[(rand(4, 8, seed=2),)])

    assert "Sigmoid" not in report.after.operators
