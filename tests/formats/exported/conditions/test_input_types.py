"""A .pt2 is right on inputs of other dtypes and ranks than recorded, or rejects them and says so."""

import pytest
import torch
from torch import nn

import freezecli
from tests.support import IMAGE, Function, Net, X, assert_behaves_like, load, rand, run_job, trained

BYTES = torch.tensor([[0, 64, 128, 255]] * 2, dtype=torch.uint8)
# It passes torch's own checks of X's sizes.
CUBE = rand(2, 4, 4)
REJECTION = (AssertionError, RuntimeError)


class Centres(nn.Module):
    def forward(self, x):
        return (x.float() - 128) / 128


class CastsLater(nn.Module):
    def forward(self, x):
        return (x + 1).float() * 200


class CastsAfterLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).float() * 2


@pytest.mark.parametrize(
    ("cls", "condition"),
    [(Centres, "x.dtype == float32"), (CastsLater, "the inputs' dtypes make `add` in the top module float32")],
)
def test_a_frozen_program_keeps_and_lists_its_check_of_a_dtype(cls, condition):
    output = run_job("freeze", cls(), "export", X).output

    assert output.conditions == [condition]
    with pytest.raises(REJECTION, match="dtype"):
        load(output.path)(BYTES)


def test_a_cast_that_no_input_can_need_goes_with_its_check():
    report = run_job("freeze", CastsAfterLayer(), "export", X)

    assert report.output.conditions == []
    assert list(report.after.operators) == ["linear"]


def test_a_source_without_a_check_keeps_its_cast_and_takes_any_dtype():
    converted = run_job("convert", Centres(), "script", X).output
    captured = freezecli.freeze(f"{__name__}:Centres", inputs=["x:2,4"], output="captured.pt2").output
    scripted = run_job("freeze", Centres(), "script", X).output

    for output in (converted, freezecli.freeze(converted.path).output, captured, scripted):
        assert output.conditions == []
        assert_behaves_like(Centres(), output.path, [(BYTES,), (X.double(),)])


def linear_and_norm():
    return trained(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))


def test_a_fold_that_needs_a_rank_has_the_file_check_it():
    report = run_job("freeze", linear_and_norm(), "export", X, free={0: "batch"}, unseen=[(rand(5, 4),)])

    assert report.output.conditions == ["input.dim() == 2"]
    assert "batch_norm" not in report.after.operators
    with pytest.raises(REJECTION):
        load(report.output.path)(CUBE)
    assert freezecli.freeze(report.output.path, output="again.pt2").output.conditions == ["input.dim() == 2"]
    assert freezecli.export_onnx(report.output.path).output.conditions == []


@pytest.mark.parametrize("kind", ["script", "trace"])
def test_frozen_torchscript_is_right_at_another_rank(kind):
    run_job("freeze", linear_and_norm(), kind, X, unseen=[(CUBE,)])


@pytest.mark.parametrize(
    ("model", "free"),
    [(Net(1), {3: "width"}), (nn.Sequential(nn.Flatten(), nn.Linear(108, 4), nn.BatchNorm1d(4)), None)],
)
def test_a_fold_adds_no_condition_where_the_rank_cannot_differ(model, free):
    report = run_job("freeze", trained(model), "export", IMAGE, free=free)

    assert "batch_norm" not in report.after.operators
    assert report.output.conditions == []


def test_a_converted_layer_takes_any_rank():
    assert run_job("convert", nn.Linear(4, 4), "script", X, unseen=[(CUBE,)]).output.conditions == []


def test_a_product_of_inputs_in_half_precision_checks_their_dtype():
    program = torch.export.export(Function(lambda x: x @ x.T), (X,))
    torch.export.save(program, "model.pt2")

    output = freezecli.freeze("model.pt2", dtype="bfloat16").output

    assert output.conditions
    with pytest.raises(REJECTION, match="dtype"):
        load(output.path)(X.double())
