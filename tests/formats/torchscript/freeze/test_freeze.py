"""Freezing what only TorchScript has: methods, plain attributes, helper objects, forks, interfaces and hooks."""

import enum
from typing import NamedTuple, Optional

import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import UnsupportedError, UsageError
from tests.support import (
    IMAGE,
    Net,
    X,
    assert_behaves_like,
    assert_close,
    fates,
    interface,
    load,
    reasons,
    run_job,
    save,
    script,
    trained,
)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(4))
        self.gain = 2.0
        self.steps = 0

    @torch.jit.export
    def step(self, x: Tensor, by: float = 0.5, mask: Optional[Tensor] = None) -> Tensor:
        self.cache.add_(x.sum(0) * by)
        return self.cache * self.gain

    @torch.jit.export
    def count(self) -> int:
        self.steps += 1
        return self.steps

    def forward(self, x: Tensor):
        return x + self.cache * self.gain + self.steps


class TwoDecoders(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 10.0
        self.decoder = Decoder()
        self.other = Decoder()

    @torch.jit.export
    def reset(self):
        self.gain = 1.0

    def forward(self, x: Tensor):
        return self.decoder(x) + self.other(x) * self.gain


def test_a_method_that_is_not_preserved_goes_and_its_writes_do_not_count():
    report = run_job("freeze", TwoDecoders().eval(), "script", X)

    assert set(fates(report).values()) == {"folded"}
    assert not hasattr(load(report.output.path), "reset")


def test_preserved_methods_keep_what_they_write_in_their_own_instance_only():
    model = TwoDecoders().eval()

    report = run_job("freeze", model, "script", X, preserve=["decoder.step", "reset"])

    frozen = load(report.output.path)
    assert list(frozen.state_dict()) == ["decoder.cache"]
    assert reasons(report)["decoder.cache"] == "written in place by `add_` in `decoder.step`"
    assert reasons(report)["gain"] == "assigned in `reset`"
    assert [fates(report)[name] for name in ("other.cache", "decoder.gain")] == ["folded", "folded"]
    for each in (model, frozen):
        each.reset()
        each.decoder.step(X)
        each.decoder.step(X, by=3.0)
    assert_behaves_like(model, frozen, [(X,)])


def test_a_preserved_submodule_keeps_all_its_attributes_and_methods():
    model = TwoDecoders().eval()

    frozen = load(run_job("freeze", model, "script", X, preserve=["decoder"]).output.path)

    for each in (model, frozen):
        each.decoder.gain = 7.0
        each.decoder.step(X)
        assert each.decoder.count() == 1
    assert_behaves_like(model, frozen, [(X,)])
    assert not hasattr(frozen, "other")


def test_one_of_two_equal_scalars_can_be_preserved():
    model = TwoDecoders().eval()
    model.decoder.cache += 1
    model.other.cache += 1

    frozen = load(run_job("freeze", model, "script", X, preserve=["other.gain"]).output.path)

    model.other.gain = frozen.other.gain = 5.0
    assert_behaves_like(model, frozen, [(X,)])


class NoForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 2)

    @torch.jit.export
    def encode(self, x: Tensor):
        return self.linear(x)

    @torch.jit.export
    def decode(self, code: Tensor):
        return code @ self.linear.weight


def test_a_model_without_forward_needs_its_methods_named():
    model = NoForward().eval()
    save(model, "script", [])

    with pytest.raises(UsageError, match=r"--preserve: (encode, decode|decode, encode)"):
        freezecli.freeze("model.pt")
    report = freezecli.freeze("model.pt", preserve=["*code"], inputs=["x:2,4"])

    assert report.verification.status == "passed"
    assert report.verification.unreached_methods == ["decode"]
    assert_close(load(report.output.path).decode(X[:, :2]), model.decode(X[:, :2]))


@script
class Tally:
    def __init__(self):
        self.count = 0
        self.scale = torch.ones(4) * 2

    def bump(self):
        self.count += 1


class Limits(NamedTuple):
    low: float
    high: Tensor


class Mode(enum.Enum):
    UP = 1
    DOWN = -1


class Holdings(nn.Module):
    limits: Limits
    history: list[Tensor]
    maybe: Optional[Tensor]

    def __init__(self):
        super().__init__()
        self.tally, self.idle = Tally(), Tally()
        self.history = []
        self.maybe = torch.randn(4)
        self.limits = Limits(-1.0, torch.ones(4, requires_grad=True))
        self.tables = {"rows": [torch.randn(4, requires_grad=True), torch.randn(4)]}
        self.written = {"rows": [torch.zeros(4)]}
        self.mode = Mode.DOWN
        self.negative_zero = -0.0

    def forward(self, x: Tensor):
        self.tally.bump()
        self.history.append(x)
        self.written["rows"][0].add_(1)
        maybe = self.maybe
        y = x * self.tally.count * len(self.history) * self.idle.scale + (x if maybe is None else maybe)
        y = torch.minimum(y, self.limits.high) * self.limits.low + self.written["rows"][0]
        return y + self.tables["rows"][int(x.sum() > 0)] * self.mode.value, 1 / (x * self.negative_zero), 1 / (x * 0.0)


def test_containers_and_helper_objects_are_folded_unless_written():
    report = run_job("freeze", Holdings().eval(), "script", X, unseen=[(-X,)])

    assert {name for name, fate in fates(report).items() if fate == "folded"} == {"idle", "maybe", "limits", "tables"}
    assert reasons(report)["history"] == "written in place by `append` in `forward`"
    assert not load(report.output.path)(X)[0].requires_grad


def test_a_helper_object_can_be_preserved():
    report = run_job("freeze", Holdings().eval(), "script", X, preserve=["idle"])

    assert load(report.output.path)._c.hasattr("idle")


class HiddenWrites(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("forked", "looped", "either", "other", "listed", "initial", "state", "dropped", "read"):
            self.register_buffer(name, torch.randn(4))

    def accumulate(self, x: Tensor):
        self.forked.add_(x[0])
        return x

    def forward(self, x: Tensor):
        torch.jit._wait(torch.jit._fork(self.accumulate, x))
        for row in x:
            self.looped.mul_(row.tanh())
        (self.either if bool(x.sum() > 0) else self.other).add_(1)
        for each in [self.listed, x.clone()]:
            each.sub_(1)
        self.state = self.initial
        self.state.add_(1)
        y = torch.cat([self.read, x[0]])[:4] + torch.dropout(self.dropped, 0.5, False).add_(1)
        y += self.forked + self.looped + self.either + self.other + self.listed + self.initial + self.dropped
        return y


def test_writes_are_found_in_forks_loops_branches_and_aliases():
    report = run_job("freeze", HiddenWrites().eval(), "script", X, unseen=[(-X,)])

    assert [name for name, fate in fates(report).items() if fate != "kept"] == ["read"]


@interface
class Stage(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        pass


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        return x * self.calls


class Slot(nn.Module):
    stage: Stage

    def __init__(self, stage):
        super().__init__()
        self.stage = stage

    def forward(self, x: Tensor) -> Tensor:
        return self.stage.forward(x)


def test_interfaces_are_inlined_per_instance():
    model = nn.Sequential(Slot(Counting()), Slot(Slot(Decoder()))).eval()

    report = run_job("freeze", model, "script", X)

    assert "CallMethod" not in report.after.operators
    assert reasons(report)["0.stage.calls"] == "assigned in `0.stage.forward`"
    with pytest.raises(UnsupportedError, match=r"'0\.stage' is a module interface"):
        freezecli.freeze("model.pt", freeze_interfaces=False)


class Swaps(Slot):
    def __init__(self):
        super().__init__(Counting())
        self.spare = Counting()

    def forward(self, x: Tensor) -> Tensor:
        self.stage = self.spare
        return self.stage.forward(x)


class Indexes(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([Counting(), Counting()])

    def forward(self, x: Tensor):
        stage: Stage = self.stages[int(x.sum() > 0)]
        return stage.forward(x)


class ReturnsModule(Slot):
    def __init__(self):
        super().__init__(Counting())

    @torch.jit.export
    def inner(self):
        return self.stage


@pytest.mark.parametrize(
    ("model", "preserve", "message"),
    [
        (Swaps, [], r"'0\.stage' is replaced at run time, in module '0', at `self\.stage = "),
        (Indexes, [], r"module '0\.stages' is indexed at run time, in module '0', at `.*stages\["),
        (ReturnsModule, ["0.inner"], r"`0\.inner` returns module '0\.stage'"),
    ],
)
def test_modules_that_are_chosen_at_run_time_are_refused(model, preserve, message):
    with pytest.raises(UnsupportedError, match=message):
        run_job("freeze", nn.Sequential(model()).eval(), "script", X, preserve=preserve)


def negate_input(module, inputs: tuple[Tensor]) -> Tensor:
    return -inputs[0]


def with_input(module, inputs: tuple[Tensor], output: Tensor) -> tuple[Tensor, Tensor]:
    return output * 2, inputs[0]


@pytest.mark.parametrize("job", ["freeze", "convert", "onnx"])
def test_hooks_on_the_top_module_and_below_it_stay_in_effect(job):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval()
    model[0].register_forward_pre_hook(negate_input)
    model.register_forward_pre_hook(negate_input)
    model.register_forward_hook(with_input)

    run_job(job, model, "script", X)


def test_a_scripted_model_in_training_mode_is_switched_to_eval_with_a_notice():
    model = trained(Net()).train()

    report = freezecli.freeze(save(model, "script", []))

    assert report.warnings == ["the model was saved in training mode and has been switched to eval"]
    assert not load(report.output.path).state_dict()
    assert_behaves_like(model.eval(), report.output.path, [(IMAGE,)])


class Defaults(nn.Module):
    def forward(
        self,
        x: Tensor,
        low: float = float("-inf"),
        sizes: tuple[int, int] = (4, 2),
        name: str = 'a "b"',
        state: Tensor = torch.zeros(0),  # noqa: B008
    ):
        return x.clamp(min=low).view(sizes) + len(name) + state.numel()


def test_default_arguments_survive():
    run_job("freeze", Defaults().eval(), "script", X, unseen=[(X, 0.0, (8, 1), "", X)])
