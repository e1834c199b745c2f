"""A written torch file keeps its source's gradients."""

import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import VerificationError
from freezecli.formats.exported.passes import removal
from freezecli.jobs import programs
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


class Nested(Layered):
    def forward(self, x: Tensor):
        with torch.no_grad():
            peak = self.first(x).abs().max()
            with torch.no_grad():
                mean = x.mean()
            same, spread = x.float(), x.std()
        return self.second(same) / peak * mean * spread


class SwitchesByHand(Layered):
    def forward(self, x: Tensor):
        before = torch.is_grad_enabled()
        torch.set_grad_enabled(False)
        target = self.first(x)
        filled = torch.zeros_like(x)
        torch.set_grad_enabled(before)
        filled[:, :2] = self.second(x)[:, :2]
        with torch.no_grad():
            peak = filled.max()
        return filled * target * peak


class InBranchAndLoop(Layered):
    def forward(self, x: Tensor):
        if x.abs().sum() > 0:
            with torch.no_grad():
                peak = x.abs().max()
            x = self.first(x) / peak
        for _ in range(1 + int(x.abs().sum() > 0)):
            with torch.no_grad():
                shift = self.second(x)
            x = x * shift
        return x


class Decorated(Layered):
    """It also counts, in a region that has no result."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    @torch.no_grad()
    def scale(self, x):
        with torch.enable_grad():
            kept = self.first(x)
        return kept.std(), kept

    def forward(self, x):
        with torch.no_grad():
            self.calls += 1
        with torch.inference_mode():
            shift = x.mean()
        with torch.set_grad_enabled(self.training):
            target = self.second(x)
        scale, kept = self.scale(x)
        return (kept + shift) * scale * target + self.calls


class OtherPathInGradMode(Teacher):
    def forward(self, x: Tensor):
        with torch.no_grad():
            peak = x.max()
        if torch.is_grad_enabled():
            x = x * 2
        return x / peak


def all_gradients(model, x):
    leaves = {"x": x.clone()} | dict(model.named_parameters())
    for leaf in leaves.values():
        leaf.requires_grad_()
    total = model(leaves["x"]).square().sum()
    return torch.autograd.grad(total, [leaves[name] for name in sorted(leaves)], materialize_grads=True)


def captured(job, model):
    torch.save(model.state_dict(), "weights.pth")
    return job(f"{__name__}:{type(model).__name__}", weights="weights.pth", inputs=["x:batch=2,4"], output="out.pt2")


@pytest.mark.parametrize("cls", [Teacher, ClampedInPlace, Nested, SwitchesByHand, InBranchAndLoop])
def test_convert_keeps_no_grad_for_inputs_and_parameters(cls):
    model, other = trained(cls()), rand(2, 4, seed=2)

    report = run_job("convert", model, "script", X)

    assert [record.name for record in report.verification.gradients] == [
        "gradient for x",
        "gradient for the parameters",
    ]
    assert_close(all_gradients(load(report.output.path), other), all_gradients(model, other))


@pytest.mark.parametrize("cls", [Nested, SwitchesByHand, Decorated])
def test_captured_code_keeps_every_kind_of_switch(cls):
    model, other = trained(cls()), rand(3, 4, seed=2)

    report = captured(freezecli.convert, model)

    assert report.verification.gradients
    assert_close(all_gradients(load(report.output.path), other), all_gradients(model, other))


def test_frozen_code_is_still_folded_inside_no_grad():
    model = trained(Teacher())

    report = captured(freezecli.freeze, model)

    assert "batch_norm" not in report.after.operators
    assert_close(gradient(load(report.output.path), X), gradient(model, X))


def test_a_lost_no_grad_fails_the_verification_of_convert(monkeypatch):
    monkeypatch.setattr(programs, "stop_gradients", lambda _: None)

    with pytest.raises(VerificationError, match=r"'gradient for .*' differs"):
        run_job("convert", trained(Teacher()), "script", X)


def test_a_model_that_asks_for_the_grad_mode_is_written_for_inference():
    model = trained(OtherPathInGradMode())

    for report in (run_job("convert", model, "script", X), captured(freezecli.freeze, model)):
        assert_close(load(report.output.path)(X), X / X.max())
        assert any("grad mode" in warning for warning in report.warnings)


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: -gradient)


class OwnBackward(Teacher):
    def forward(self, x):
        return Reversal.apply(super().forward(x))


def test_a_backward_in_python_is_named_and_not_compared():
    report = captured(freezecli.freeze, trained(OwnBackward()))

    assert any("`backward` of Reversal" in warning for warning in report.warnings)


class SecondOrder(Layered):
    def forward(self, x: Tensor):
        energy = (self.first(x).tanh() * x.detach()).sum()
        slope = torch.autograd.grad([energy], [x], create_graph=True)[0]
        assert slope is not None
        return slope


def test_a_recorded_backward_pass_can_be_differentiated_again():
    model = trained(SecondOrder())

    report = freezecli.convert(save(model, "script", []), inputs=["x:2,4"])

    assert report.verification.gradients
    assert_close(all_gradients(load(report.output.path), X), all_gradients(model, X))
