"""Empty axes, NaN and infinity: a file answers as its source does, or checks a listed condition."""

import math
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.nn import functional

import freezecli
from freezecli.formats.onnx.operators import layers, table
from freezecli.formats.onnx.translating import lowering
from tests.support import (
    JOBS,
    Function,
    Net,
    assert_close,
    functions_in,
    load,
    rand,
    run_job,
    save,
    trained,
)

BOXES = rand(3, 4)
NO_BOXES = rand(0, 4)
PICTURE = rand(2, 3, 8, 8)


def spoilt(tensor, value=math.nan):
    tensor = tensor.clone()
    tensor[(0,) * (tensor.dim() - 1) + (1,)] = value
    return tensor


class ReturnsEarly(nn.Module):
    def forward(self, boxes: Tensor) -> Tensor:
        if len(boxes) == 0:
            return torch.full((4,), -1.0)
        return boxes.amax(0)


class CountsAtLeastOne(nn.Module):
    def forward(self, boxes: Tensor) -> Tensor:
        return boxes.sum(0) / max(boxes.size(0), 1)


class AsksForElements(nn.Module):
    def forward(self, boxes: Tensor) -> Tensor:
        return boxes.sum(0) + 1 if boxes.numel() else boxes.sum(0) - 1


@pytest.mark.parametrize("job", ["onnx", "convert"])
@pytest.mark.parametrize("model", [ReturnsEarly, CountsAtLeastOne, AsksForElements])
def test_a_scripted_test_for_an_empty_axis_keeps_both_outcomes(job, model):
    report = run_job(job, model(), "script", BOXES, free={0: "count"}, unseen=[(NO_BOXES,), (rand(1, 4),)])

    assert report.verification.probes["empty"] == 1
    assert not [text for text in report.output.conditions if "count" in text]


def reductions(x):
    flags = x > 0
    numbers = (x.mean(0), x.var(0), x.sum(0), x.prod(0), x.logsumexp(0), x.norm(dim=0), x.mean(), x.t() @ x)
    return (*numbers, flags.any(0), flags.all(0), flags.any(), flags.all(), flags.any(1), x.amax(1), x.sum(-1))


def test_reductions_of_nothing_are_torchs():
    report = run_job("onnx", Function(reductions), "export", BOXES, free={0: "count"}, unseen=[(NO_BOXES,)])

    assert (report.output.conditions, report.warnings) == ([], [])


def losses_and_windows(x):
    losses = (functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss)
    results = [loss(x, x.cos(), reduction=reduction) for loss in losses for reduction in ("mean", "sum")]
    windows = functional.unfold(x, (2, 3), dilation=(2, 1), padding=(1, 0), stride=(1, 2))
    return *results, windows, functional.fold(functional.unfold(x, 2), 8, 2)


def losses_of_classes(x):
    scores = x.mean((2, 3))
    weight = torch.tensor([1.0, 2.0, 0.5])
    return (
        functional.cross_entropy(scores, scores.argmin(1)),
        functional.cross_entropy(x, x.argmin(1), weight, ignore_index=1),
        functional.nll_loss(scores, scores.argmin(1), weight, reduction="sum"),
        functional.nll_loss(x, x.argmin(1), ignore_index=0, reduction="none"),
    )


@pytest.mark.parametrize("function", [losses_and_windows, losses_of_classes])
def test_losses_and_windows_of_an_empty_batch_are_torchs(function):
    model = Function(function)

    report = run_job("onnx", model, "export", PICTURE, free={0: "batch"}, unseen=[(rand(0, 3, 8, 8),)])

    assert (report.output.conditions, report.warnings) == ([], [])


def test_windows_of_a_free_batch_follow_free_sides():
    model = nn.Unfold((2, 3), dilation=(2, 1), padding=(1, 0), stride=(1, 2))
    unseen = [(rand(*shape),) for shape in [(0, 3, 8, 8), (1, 3, 1, 3), (3, 3, 11, 4)]]

    report = run_job("onnx", model.eval(), "script", PICTURE, free={0: "batch", 2: "height", 3: "width"}, unseen=unseen)

    assert not report.warnings


@pytest.mark.parametrize("kind", ["script", "export"])
def test_an_ordinary_model_gains_no_condition_and_keeps_its_mean(kind):
    free = {0: "batch", 2: "height", 3: "width"}

    report = run_job("onnx", trained(Net(1)), kind, PICTURE, free=free, unseen=[(rand(0, 3, 4, 4),)])

    assert (report.output.conditions, report.warnings) == ([], [])
    assert "ReduceMean" in report.after.operators


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 4, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 4, batch_first=True)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x):
        y, (_, memory) = self.lstm(x.roll(1, 0))
        y = self.gru(y)[0]
        return torch.einsum("bld,bmd->blm", y, y), self.norm(y.transpose(1, 2)), memory


def test_kernels_that_cannot_take_an_empty_batch_are_kept_from_it():
    free = {0: "batch", 1: "length"}

    report = run_job("onnx", trained(Layers()), "trace", rand(3, 5, 4), free=free, unseen=[(rand(0, 2, 4),)])

    assert report.output.conditions == ["no NaN or infinity reaches gru, lstm from x"] and report.warnings == []


def test_a_kernel_that_would_end_the_process_on_an_empty_axis_gets_a_check(monkeypatch):
    monkeypatch.setattr(lowering, "fill_empty_batches", lambda _: None)

    report = run_job("onnx", trained(Layers()), "trace", rand(3, 5, 4), free={0: "batch"})

    assert "batch > 0" in report.output.conditions


class DisagreesWhenEmpty(nn.Module):
    def forward(self, boxes: Tensor) -> Tensor:
        return boxes.sum() if len(boxes) == 0 else boxes.sum(0)


@pytest.mark.parametrize("job", ["onnx", "convert"])
def test_an_empty_arm_that_cannot_be_recorded_becomes_a_condition(job):
    report = run_job(job, DisagreesWhenEmpty(), "script", BOXES, free={0: "count"})

    assert "count > 0" in report.output.conditions
    with pytest.raises(Exception, match="> 0"):
        load(report.output.path)(NO_BOXES)


CODE = """
import torch

class Net(torch.nn.Module):
    def forward(self, boxes):
        return torch.ones(4) if boxes.shape[0] == 0 else boxes.sum(0)
"""


@pytest.mark.parametrize("job", ["onnx", "freeze"])
def test_captured_code_that_tests_for_an_empty_axis_rejects_it(job):
    Path("net.py").write_text(CODE)

    report = JOBS[job]("net.py:Net", inputs=["boxes:count=3,4"])

    assert "count > 0" in report.output.conditions and not report.warnings
    assert_close(load(report.output.path)(BOXES), BOXES.sum(0))
    with pytest.raises(Exception, match="> 0"):
        load(report.output.path)(NO_BOXES)


def pooling():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2)).eval()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_check_of_the_input_keeps_nan_from_every_pooling(value):
    report = run_job("onnx", pooling(), "export", PICTURE, unseen=[(PICTURE * 1e30,)])

    assert report.output.conditions == ["no NaN or infinity reaches max_pool2d from input"]
    assert (report.after.operators["ReduceSum"], report.after.operators["MaxPool"]) == (1, 2)
    with pytest.raises(Exception, match="requires no NaN or infinity reaches max_pool2d"):
        load(report.output.path)(spoilt(PICTURE, value))


def test_a_model_that_looks_for_nan_is_answered():
    model = nn.Sequential(pooling(), Function(torch.nan_to_num))

    report = run_job("onnx", model, "export", PICTURE, unseen=[(spoilt(PICTURE),)])

    assert report.output.conditions == []


def test_nan_that_the_model_makes_itself_is_checked_where_it_arises():
    model = nn.Sequential(Function(torch.log), pooling())

    report = run_job("onnx", model, "export", PICTURE.abs())

    with pytest.raises(Exception, match="requires no NaN or infinity"):
        load(report.output.path)(PICTURE)


def test_an_infinity_that_the_model_bounds_is_accepted():
    model = nn.Sequential(nn.Tanh(), pooling())

    report = run_job("onnx", model, "export", PICTURE, unseen=[(spoilt(PICTURE, math.inf),)])

    with pytest.raises(Exception, match="requires no NaN reaches"):
        load(report.output.path)(spoilt(PICTURE))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4)

    def forward(self, ids):
        return self.lstm(self.table(ids))[0]


def test_a_model_of_integers_needs_no_check_for_nan():
    report = run_job("onnx", Recurrent().eval(), "script", torch.tensor([[1, 2], [3, 4]]))

    assert report.output.conditions == []


def test_the_check_of_an_input_splits_no_function():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 1), nn.MaxPool2d(2)) for _ in range(2))).eval()

    assert len(functions_in(run_job("onnx", model, "export", PICTURE, functions=["0", "1"]))) == 1


def zero_for_nan(module):
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.clone.default:
            node.target = torch.ops.aten.nan_to_num.default


@pytest.mark.parametrize("job", ["onnx", "freeze"])
def test_a_difference_that_only_the_nan_probe_shows_becomes_a_checked_condition(job):
    report = run_job(job, nn.Sequential(Function(torch.clone)), "export", BOXES, passes=[f"{__name__}:zero_for_nan"])

    assert report.output.conditions == ["input holds no NaN"]
    with pytest.raises(Exception, match="input holds no NaN"):
        load(report.output.path)(spoilt(BOXES))


TUNED = ["channels_last", "fuse_conv_activation"]


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU6()).eval()


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_tuned_kernels_that_drop_nan_have_a_check(kind):
    report = run_job("freeze", convolutions(), kind, PICTURE, passes=TUNED)

    assert any("_convolution_pointwise" in name for name in report.after.operators)
    assert "no NaN or infinity reaches the fused convolutions from input" in report.output.conditions
    with pytest.raises(Exception, match="no NaN or infinity"):
        load(report.output.path)(spoilt(PICTURE))


def test_a_model_that_looks_for_nan_keeps_kernels_that_see_it():
    model = nn.Sequential(convolutions(), Function(lambda x: x.nan_to_num(7.0)))

    run_job("freeze", model, "export", PICTURE, passes=TUNED, unseen=[(spoilt(PICTURE),)])


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.pooling = pooling()

    def forward(self, x: Tensor) -> Tensor:
        assert x.size(0) % 2 == 0
        return self.pooling(x)


def test_no_checks_lists_the_conditions_of_an_onnx_file_and_leaves_them_out():
    checked = run_job("onnx", Halves(), "script", PICTURE, free={0: "batch"}, functions=["pooling"])

    report = run_job("onnx", Halves(), "script", PICTURE, free={0: "batch"}, functions=["pooling"], no_checks=True)

    assert len(checked.output.conditions) == 2 and report.output.conditions == checked.output.conditions
    assert set(report.after.operators) == {"Conv", "Relu", "MaxPool"}
    assert load(report.output.path)(spoilt(rand(3, 3, 8, 8)))[0].shape == (3, 4, 2, 2)


def test_no_checks_lists_the_conditions_of_a_program_and_leaves_them_out():
    report = run_job("convert", Halves(), "script", PICTURE, free={0: "batch"}, no_checks=True)

    assert any("a multiple of 2" in text for text in report.output.conditions)
    assert load(report.output.path)(rand(3, 3, 8, 8)).shape == (3, 4, 2, 2)


@pytest.mark.parametrize("kind", ["trace", "export"])
def test_no_checks_leaves_out_the_check_of_tuned_kernels(kind):
    report = run_job("freeze", convolutions(), kind, PICTURE, passes=TUNED, no_checks=True)

    assert any("NaN" in text for text in report.output.conditions) and "sum" not in report.after.operators
    assert load(report.output.path)(spoilt(PICTURE)).shape == (2, 4, 4, 4)


def test_no_checks_still_finds_a_fault():
    path = save(pooling(), "export", [PICTURE])

    with pytest.raises(freezecli.VerificationError):
        freezecli.export_onnx(path, no_checks=True, passes=["tests.verify.test_referee:one_percent_more"])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, x, mask):
        heads = self.project(x).unflatten(-1, (2, 4)).transpose(1, 2)
        return x + functional.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)


class AttentionStack(nn.Module):
    def __init__(self, has_mask):
        super().__init__()
        self.layers = nn.ModuleList(Attending() for _ in range(3))
        self.gate = nn.GLU()
        self.has_mask = has_mask

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask if self.has_mask else None)
        return self.gate(x)


@pytest.mark.parametrize("has_mask", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_check_of_the_inputs_serves_a_whole_stack_of_attention(has_mask):
    model = AttentionStack(has_mask).eval()
    x, mask = rand(2, 5, 8), torch.zeros(5, 5)
    hiding = hiding_mask()

    report = run_job("onnx", model, "export", x, mask, unseen=[(x, hiding)], functions=["Attending"])

    [function] = functions_in(report).values()
    assert not [node for node in function.node if node.name.startswith("requires")]
    with pytest.raises(Exception, match="requires no NaN or infinity"):
        load(report.output.path)(x / 0, mask)
    if has_mask:
        with pytest.raises(Exception, match="requires no NaN or infinity"):
            load(report.output.path)(x, -hiding)


class Crossing(nn.Module):
    def forward(self, x, mask):
        x = functional.scaled_dot_product_attention(x, x, x, mask)
        return functional.scaled_dot_product_attention(x, x, x)


def hiding_mask():
    return torch.zeros(5, 5).masked_fill(torch.ones(5, 5).triu().bool(), -torch.inf)


def test_a_check_of_attentions_operands_lets_a_mask_hide_with_infinity():
    x = rand(2, 2, 5, 4)

    report = run_job("onnx", Crossing(), "export", x, hiding_mask())

    assert any("scaled_dot_product_attention" in condition for condition in report.output.conditions)
    file = load(report.output.path)
    assert_close(file(x, hiding_mask()), Crossing()(x, hiding_mask()))
    with pytest.raises(Exception, match="requires no NaN or infinity"):
        file(x / 0, hiding_mask())


@pytest.mark.slow
def test_a_form_of_attention_that_is_wrong_on_such_a_mask_rejects_it(monkeypatch):
    def gives_nan_for_a_blind_row(query, key, value, attn_mask=None, *_, **__):
        scores = query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5
        return (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value

    monkeypatch.setitem(layers.FORMS, "scaled_dot_product_attention", gives_nan_for_a_blind_row)
    monkeypatch.setattr(table, "_forms_of", table._forms_of.__wrapped__)
    x = rand(2, 2, 5, 4)

    report = run_job("onnx", Crossing(), "export", x, torch.zeros(5, 5))

    with pytest.raises(Exception, match="requires no NaN or infinity"):
        load(report.output.path)(x, hiding_mask())
