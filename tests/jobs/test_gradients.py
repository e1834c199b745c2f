"""A frozen model keeps its gradient with respect to its inputs."""

import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import VerificationError
from freezecli.formats.exported.passes import removal
from tests.support import X, assert_close, load, rand, run_job, save, trained


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)


class StraightThrough(Layered):
    def forward(self, x: Tensor):
        y = self.first(x)
        return y + (y.round() - y).detach(), self.second(x.detach()) * x


class Teacher(Layered):
    def forward(self, x: Tensor):
        with torch.no_grad():
            target = self.norm(self.first(x))
        return self.second(x) * target


class NormWithoutGradient(Layered):
    def forward(self, x: Tensor):
        y = self.first(x)
        with torch.no_grad():
            y = self.norm(y)
        return y * x


class ClampedInPlace(Layered):
    def forward(self, x: Tensor):
        y = self.first(x)
        with torch.no_grad():
            y.clamp_(-0.2, 0.2)
        return y * x


def gradient(model, x):
    x = x.clone().requires_grad_()
    results = model(x)
    return torch.autograd.grad(sum(each.sum() for each in results), x)[0]


@pytest.mark.parametrize("kind", ["script", "export"])
@pytest.mark.parametrize("cls", [StraightThrough, Teacher, NormWithoutGradient, ClampedInPlace])
def test_detach_and_no_grad_still_shape_the_gradient(cls, kind):
    model, other = trained(cls()), rand(2, 4, seed=2)

    report = run_job("freeze", model, kind, X)

    assert [each.name for each in report.verification.gradients] == ["gradient for x"]
    assert_close(gradient(load(report.output.path), other), gradient(model, other))
    assert cls is not Teacher or "batch_norm" not in report.after.operators


def test_layers_in_different_grad_modes_are_not_merged():
    model = trained(Teacher())

    report = run_job("freeze", model, "script", X, passes=["merge_linears"])

    assert_close(gradient(load(report.output.path), X), gradient(model, X))


def test_a_lost_gradient_fails_verification(monkeypatch):
    monkeypatch.setattr(removal, "carrying_gradients", lambda _: set())

    with pytest.raises(VerificationError, match="'gradient for x' differs"):
        run_job("freeze", StraightThrough().eval(), "export", X)


class DetachedWeight(Layered):
    def forward(self, x: Tensor):
        return x @ self.first.weight.detach()


def test_a_detach_that_shapes_nothing_is_removed():
    assert "detach" not in run_job("freeze", DetachedWeight().eval(), "export", X).after.operators


class Forces(Layered):
    def __init__(self, marks_its_input):
        super().__init__()
        self.marks_its_input = marks_its_input

    def forward(self, positions: Tensor):
        if self.marks_its_input:
            positions = positions.detach().requires_grad_(True)
        energy = self.second(self.norm(self.first(positions)).tanh()).sum()
        slope = torch.autograd.grad([energy], [positions])[0]
        if slope is None:
            slope = torch.zeros_like(positions)
        return energy, -slope


@pytest.mark.parametrize("marks_its_input", [True, False])
def test_a_forward_that_differentiates_is_frozen_and_verified(marks_its_input):
    model, other = trained(Forces(marks_its_input)), rand(5, 4, seed=2).requires_grad_()

    report = freezecli.freeze(save(model, "script", []))

    assert (report.verification.status, report.after.parameters) == ("passed", 0)
    assert_close([each.detach() for each in load(report.output.path)(other)], [each.detach() for each in model(other)])
