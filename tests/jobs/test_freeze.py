"""Freezing, for both formats: what stays live, what is folded, and what the report says about it."""

import copy
import zipfile

import pytest
import torch
from torch import Tensor, nn

import freezecli
from tests.support import (
    IMAGE,
    Net,
    X,
    assert_behaves_like,
    fates,
    load,
    load_script,
    rand,
    reasons,
    run_job,
    save,
    trained,
)

pytestmark = pytest.mark.parametrize("kind", ["script", "export"])


def assert_edits_carry_over(model, report, names, *inputs):
    """Editing a preserved tensor changes the results as it does in the source."""
    model, frozen = copy.deepcopy(model), load(report.output.path)
    for name in names:
        for each in (model, frozen):
            each.state_dict()[name].mul_(3.0)
    assert_behaves_like(model, frozen, [inputs] * 2)


def test_without_preserve_nothing_is_left_to_edit(kind):
    report = run_job("freeze", trained(Net()), kind, IMAGE)

    frozen = load(report.output.path)
    assert not frozen.state_dict()
    assert not frozen(IMAGE).requires_grad
    assert report.after.operators == {"conv2d": 4, "relu": 3, "add": 3, "mean": 1, "linear": 1}
    assert fates(report)["blocks.0.norm.running_mean"] == "folded"
    assert fates(report)["blocks.0.norm.num_batches_tracked"] == "removed"


@pytest.mark.parametrize(
    ("pattern", "names", "norms_left"),
    [
        ("blocks.1.conv.weight", ["blocks.1.conv.weight"], 1),
        ("blocks.2.norm.running_var", ["blocks.2.norm.running_var"], 1),
        ("blocks.*.conv.bias", [f"blocks.{index}.conv.bias" for index in range(3)], 3),
        ("fc", ["fc.weight", "fc.bias"], 0),
    ],
)
def test_exactly_what_is_preserved_stays_live(kind, pattern, names, norms_left):
    model = trained(Net())

    report = run_job("freeze", model, kind, IMAGE, preserve=[pattern])

    assert list(load(report.output.path).state_dict()) == names
    assert not load(report.output.path)(IMAGE).requires_grad
    assert report.after.operators.get("batch_norm", 0) == norms_left
    assert reasons(report)[names[0]] == f"--preserve {pattern}"
    assert_edits_carry_over(model, report, names, IMAGE)


def test_preserve_parameters_keeps_the_whole_state_dict(kind):
    model = trained(Net())

    report = run_job("freeze", model, kind, IMAGE, preserve_parameters=True)

    assert load(report.output.path).state_dict().keys() == model.state_dict().keys()
    assert "dropout" not in report.after.operators


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 64, bias=False)
        self.norm = nn.BatchNorm1d(64)
        self.second = nn.Linear(64, 64, bias=False)
        self.second.weight = self.first.weight

    def forward(self, x: Tensor):
        return self.second(self.norm(self.first(x))) @ self.first.weight.t().contiguous() * 2


@pytest.mark.parametrize("name", ["first.weight", "second.weight"])
def test_nothing_is_folded_through_a_tied_alias(kind, name):
    model = trained(Tied())

    report = run_job("freeze", model, kind, rand(2, 64), preserve=[name])

    assert list(load(report.output.path).state_dict()) == [name]
    assert sorted(fates(report)[each] for each in ("first.weight", "second.weight")) == ["kept", "preserved"]
    assert_edits_carry_over(model, report, [name], rand(2, 64))


def stored_bytes(path):
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist() if entry.filename[-1].isdigit())


def test_a_tied_weight_is_stored_once(kind):
    report = run_job("freeze", trained(Tied()), kind, rand(2, 64))

    assert stored_bytes(report.output.path) < 1.2 * 64 * 64 * 4


class ConstantWork(nn.Module):
    def __init__(self):
        super().__init__()
        self.direction = nn.Parameter(torch.randn(500, 4))
        self.row = nn.Parameter(torch.randn(1, 500))

    def forward(self, x: Tensor):
        weight = self.direction / self.direction.square().sum(1, keepdim=True).sqrt()
        return (x @ weight.t()) @ self.row.expand(500, 500).exp()


def test_constant_work_is_folded_unless_the_file_would_grow(kind):
    report = run_job("freeze", ConstantWork().eval(), kind, X, passes=["fold_constants", "remove_dead_code"])

    assert not {"sqrt", "div", "t"} & report.after.operators.keys()
    assert {"expand", "exp"} <= report.after.operators.keys()
    assert stored_bytes(report.output.path) <= stored_bytes(report.source.path)


def test_max_growth_allows_larger_constants(kind):
    report = run_job("freeze", ConstantWork().eval(), kind, X, passes=[{"fold_constants": {"max_growth": 10**7}}])

    assert "exp" not in report.after.operators


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(3, 4))
        self.register_buffer("gain", torch.randn(4))

    def forward(self, x: Tensor):
        self.rows[1].add_(x.sum(0))
        return x * self.gain + self.rows.sum(0)


def test_a_buffer_written_through_a_view_is_kept_with_the_reason(kind):
    model = nn.Sequential()
    model.add_module("memory", Memory())

    report = run_job("freeze", model.eval(), kind, X)

    assert list(load(report.output.path).state_dict()) == ["memory.rows"]
    assert reasons(report)["memory.rows"] == "written in place by `add_` in `memory.forward`"
    assert fates(report)["memory.gain"] == "folded"


class Overlapping(nn.Module):
    def __init__(self):
        super().__init__()
        whole = torch.randn(3, 4)
        self.register_buffer("written", whole[:2])
        self.register_buffer("overlapping", whole[1])
        self.register_buffer("apart", whole[2])

    def forward(self, x: Tensor):
        self.written.add_(x)
        return x * self.overlapping + self.apart


def test_a_view_that_overlaps_written_memory_is_kept(kind):
    report = run_job("freeze", Overlapping().eval(), kind, X)

    assert [fates(report)[name] for name in ("written", "overlapping", "apart")] == ["kept", "kept", "folded"]
    assert reasons(report)["overlapping"] == "shares memory with `written`"


class ReturnsConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 4))

    def forward(self, x: Tensor):
        scratch = self.weight * 3
        scratch.add_(x)
        return self.weight, self.weight.t(), self.weight * 2, [self.weight.exp()[0]], x + self.weight, scratch


def test_a_caller_that_overwrites_results_changes_no_later_call(kind):
    model = ReturnsConstants().eval()
    frozen = load(run_job("freeze", model, kind, X).output.path)

    for _ in range(4):
        for result in torch.utils._pytree.tree_leaves(frozen(X)):
            result.zero_()

    assert_behaves_like(model, frozen, [(X,)])


def test_freezing_a_frozen_file_is_harmless(kind):
    model = trained(Net())
    once = run_job("freeze", model, kind, IMAGE, preserve=["fc.weight"])

    twice = freezecli.freeze(once.output.path, inputs=["image:2,3,6,6"], preserve=["fc.weight"])

    assert twice.after.operators == once.after.operators
    assert_edits_carry_over(model, twice, ["fc.weight"], IMAGE)


def test_extra_files_carry_over_and_source_paths_do_not(kind):
    path = save(trained(Net()), kind, [IMAGE], extra_files={"labels.txt": "cat\ndog"})

    output = freezecli.freeze(path).output.path

    extra = {"labels.txt": ""}
    torch.export.load(output, extra_files=extra) if kind == "export" else load_script(output, _extra_files=extra)
    assert extra["labels.txt"] in ("cat\ndog", b"cat\ndog")
    for file, holds_paths in ((path, True), (output, False)):
        with zipfile.ZipFile(file) as archive:
            assert any(b"support.py" in archive.read(name) for name in archive.namelist()) == holds_paths


class Noisy(nn.Module):
    def forward(self, x: Tensor):
        return nn.functional.dropout(x, 0.5, training=True) + torch.rand(4)


def test_randomness_by_design_stays_and_is_reported(kind):
    report = freezecli.freeze(save(Noisy().eval(), kind, [X]), inputs=["x:2,4"])

    frozen = load(report.output.path)
    assert not torch.equal(frozen(X * 0), frozen(X * 0))
    assert report.after.operators["dropout"] == 1
    assert any("random by design" in warning for warning in report.warnings)
