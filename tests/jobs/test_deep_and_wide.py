"""Models that are nested deep, or have many inputs."""

import pytest
import torch
from torch import nn

import freezecli
from freezecli.base import limits
from freezecli.base.guard import room_for_nesting
from freezecli.verify.inputs.guess import MOST_MISSES, probe_free_axes
from tests.support import X, assert_behaves_like, rand, save


class Shell(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + 1


def nested(depth):
    model = nn.Linear(4, 4)
    for _ in range(depth):
        model = Shell(model)
    return model.eval()


def test_a_model_deeper_than_python_usually_recurses():
    model = nested(200)
    with room_for_nesting():
        path = save(model, "script", [])

    report = freezecli.export_onnx(path)

    with room_for_nesting():
        assert_behaves_like(model, report.output.path, [(rand(3, 4),)])


@pytest.mark.parametrize("kind", ["script", "export"])
def test_a_deeper_one_is_refused(kind, monkeypatch):
    monkeypatch.setattr(limits, "MODULE_NESTING", 4)

    with pytest.raises(freezecli.UnsupportedError, match=r"under 'inner\.inner\.inner' are nested more than 4 deep"):
        freezecli.freeze(save(nested(5), kind, [X]))


def test_functions_nested_deeper_than_onnx_allows_are_refused(monkeypatch):
    monkeypatch.setattr(limits, "FUNCTION_NESTING", 3)

    with pytest.raises(freezecli.UnsupportedError, match="selected modules are nested more than 3 deep"):
        freezecli.export_onnx(save(nested(5), "trace", [X]), functions=["Shell"])


class Rule:
    """Accepts the samples for which a function of their lengths holds, and counts them."""

    def __init__(self, holds):
        self.holds, self.calls = holds, 0

    def accepts(self, sample):
        self.calls += 1
        return self.holds([len(value) for value in sample.values()])


COLUMNS = {f"column{index}": torch.ones(2) for index in range(100)}


def test_many_inputs_of_one_length_are_not_tried_one_by_one():
    rule = Rule(lambda lengths: len(set(lengths)) == 1)

    free_axes = probe_free_axes(COLUMNS, rule)

    assert free_axes.keys() == COLUMNS.keys() and len({axes[0] for axes in free_axes.values()}) == 1
    assert rule.calls == MOST_MISSES + 1


def test_a_free_axis_after_many_fixed_ones_is_found():
    assert list(probe_free_axes(COLUMNS, Rule(lambda lengths: set(lengths[:-1]) == {2}))) == ["column99"]
