"""Each precondition of folding into a convolution or linear layer, in both formats."""

import pytest
import torch
from torch import Tensor, nn

import freezecli
from tests.support import X, assert_behaves_like, rand, run_job, trained

BOTH_FORMATS = pytest.mark.parametrize("kind", ["script", "export"])
PICTURE = rand(2, 4, 4, 4)


def norm_with(norm, **values):
    norm = trained(norm)
    norm.requires_grad_(False)
    for name, value in values.items():
        getattr(norm, name)[0] = value
    return norm


def chain(layer, norm):
    return nn.Sequential(layer, norm if not norm.training else trained(norm)).eval()


class ReadTwice(nn.Sequential):
    def forward(self, x: Tensor):
        y = self[0](x)
        return self[1](y) + y


class CalledTwice(nn.Sequential):
    def forward(self, x: Tensor):
        return self[1](self[0](self[0](x)))


NORMS = {
    "conv1d": (lambda: chain(nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3)), rand(2, 4, 5), True),
    "conv2d without bias": (lambda: chain(nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d(6)), PICTURE, True),
    "conv3d": (lambda: chain(nn.Conv3d(2, 3, 2), nn.BatchNorm3d(3, affine=False)), rand(1, 2, 3, 3, 3), True),
    "transposed": (lambda: chain(nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6)), PICTURE, True),
    "linear": (lambda: chain(nn.Linear(4, 3), nn.BatchNorm1d(3)), X, True),
    "a dead channel": (lambda: chain(nn.Conv2d(4, 3, 1), norm_with(nn.BatchNorm2d(3), weight=0)), PICTURE, True),
    "linear on another axis": (lambda: chain(nn.Linear(4, 4), nn.BatchNorm1d(4)), rand(2, 4, 4), False),
    "conv on one item": (lambda: chain(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), rand(4, 4), False),
    "batch statistics": (
        lambda: chain(nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3, track_running_stats=False)),
        PICTURE,
        False,
    ),
    "not finite": (lambda: chain(nn.Conv2d(4, 3, 1), norm_with(nn.BatchNorm2d(3), bias=torch.inf)), PICTURE, False),
    "result read twice": (lambda: trained(ReadTwice(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), PICTURE, False),
    "weight used twice": (lambda: trained(CalledTwice(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))), PICTURE, False),
}


@BOTH_FORMATS
@pytest.mark.parametrize("name", NORMS)
def test_batch_norm(name, kind):
    make, example, folds = NORMS[name]

    report = run_job("freeze", make(), kind, example)

    assert ("batch_norm" not in report.after.operators) == folds


@pytest.mark.parametrize(
    ("layer", "example", "other"),
    [(nn.Linear(4, 4), X, rand(2, 4, 4)), (nn.Conv1d(4, 4, 1), rand(2, 4, 4), rand(4, 4))],
)
def test_scripted_code_that_takes_several_ranks_stays_right_for_all(layer, example, other):
    model = chain(layer, nn.BatchNorm1d(4))

    report = run_job("freeze", model, "script", example, unseen=[(other,)])

    assert "batch_norm" not in report.after.operators
    assert not report.verification.unreached_branches


def test_an_open_rank_is_not_folded_if_the_correction_would_lose_precision():
    model = chain(nn.Linear(4, 4), norm_with(nn.BatchNorm1d(4), weight=1e-6, bias=1.0))

    report = run_job("freeze", model, "script", X, unseen=[(rand(2, 4, 4),)])

    assert report.after.operators["batch_norm"] == 1


@BOTH_FORMATS
def test_half_precision_is_not_folded(kind):
    model = chain(nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3)).half()

    assert run_job("freeze", model, kind, PICTURE.half()).after.operators["batch_norm"] == 1


class Arithmetic(nn.Module):
    __constants__ = ("form",)

    def __init__(self, form, operand, layer=None):
        super().__init__()
        self.form = form
        self.layer = layer or nn.Conv2d(4, 4, 1)
        self.operand = operand

    def forward(self, x: Tensor):
        y = self.layer(x)
        if self.form == "all four":
            return torch.add((self.operand * y - self.operand) / self.operand, self.operand, alpha=2)
        if self.form == "from":
            return self.operand - y
        if self.form == "rounded":
            return torch.div(y, self.operand, rounding_mode="floor")
        if self.form == "divided":
            return y / self.operand
        return y * self.operand


ARITHMETIC = {
    "per channel": (lambda: Arithmetic("all four", rand(4, 1, 1)), PICTURE, True),
    "a number": (lambda: Arithmetic("all four", 1.5), PICTURE, True),
    "linear": (lambda: Arithmetic("all four", rand(4), nn.Linear(4, 4, bias=False)), rand(2, 3, 4), True),
    "along another axis": (lambda: Arithmetic("times", rand(4)), PICTURE, False),
    "per position": (lambda: Arithmetic("times", rand(4, 4, 4)), PICTURE, False),
    "adds an axis": (lambda: Arithmetic("times", rand(1, 4, 1, 1)), rand(4, 4, 4), False),
    "widens the dtype": (lambda: Arithmetic("times", rand(4, 1, 1).double()), PICTURE, False),
    "subtracted from": (lambda: Arithmetic("from", rand(4, 1, 1)), PICTURE, False),
    "rounded": (lambda: Arithmetic("rounded", 0.3), PICTURE, False),
    "divided by zero": (lambda: Arithmetic("divided", 0.0), PICTURE, False),
}


@BOTH_FORMATS
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(name, kind):
    make, example, folds = ARITHMETIC[name]

    report = run_job("freeze", make().eval(), kind, example)

    assert (report.after.nodes == 1) == folds


@BOTH_FORMATS
def test_a_preserved_operand_is_not_folded(kind):
    model = Arithmetic("times", nn.Parameter(rand(4, 1, 1))).eval()

    assert run_job("freeze", model, kind, PICTURE, preserve=["operand"]).after.operators["mul"] == 1


def test_a_decomposed_program_folds_too():
    model = chain(nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3))
    torch.export.save(torch.export.export(model, (PICTURE,)).run_decompositions(), "model.pt2")

    report = freezecli.freeze("model.pt2")

    assert report.after.operators == {"convolution": 1}
    assert_behaves_like(model, report.output.path, [(PICTURE,)])
