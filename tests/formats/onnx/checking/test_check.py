"""The check of each operator call finds wrong forms that no run of the whole model shows."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import freezecli
from freezecli import VerificationError
from freezecli.formats.onnx.operators import table
from tests.formats.onnx.operators.test_operators import FLOATS, INTEGERS, POSITIVE, attention
from tests.support import Function, X, rand, run_job, save, trained

CAUSAL = torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
# The form to take away, so that the library's is used, and a model in which its fault cannot show.
HIDDEN_FAULTS = {
    "log1p": (lambda x: (x.sigmoid() + 1).log1p(), FLOATS),
    "log2": (lambda x: (x.sigmoid() + 2).log2(), FLOATS),
    "log_sigmoid": (lambda x: nn.functional.logsigmoid(x.tanh()), FLOATS),
    "atan2": (lambda x: torch.atan2(x.sigmoid() + 1, x.cos()), FLOATS),
    "remainder": (lambda x: (x.sigmoid() + 1) % 6.2831, POSITIVE),
    "sum.dim_IntList": (lambda x: (x % 10).sum(0), INTEGERS),
    "div.Tensor_mode": (lambda x: (x % 10).div(3, rounding_mode="trunc"), INTEGERS),
    "any.default": (lambda x: (x[x == x] > 0).any(), FLOATS),
    "scaled_dot_product_attention": (lambda x: attention(x, CAUSAL), rand(1, 2, 4, 8)),
}


@pytest.fixture
def replace_forms(monkeypatch):
    """Take an operator's forms away, and give it this one instead, if any."""

    def replace(name, form=None):
        others = {
            family: {key: each for key, each in forms.items() if key != name} for family, forms in table.TABLES.items()
        }
        monkeypatch.setattr(table, "TABLES", others | {"faulty": {name: form}})
        table._forms_of.cache_clear()

    yield replace
    table._forms_of.cache_clear()


@pytest.mark.parametrize("name", HIDDEN_FAULTS)
def test_a_wrong_form_is_named_with_its_module_and_operands(name, replace_forms):
    function, example = HIDDEN_FAULTS[name]
    replace_forms(name)
    path = save(nn.Sequential(nn.Identity(), Function(function)), "export", [example])
    operator = re.escape(name.partition(".")[0])

    with pytest.raises(
        VerificationError, match=rf"`aten::{operator}` in module '1' is wrong in ONNX on .*\["
    ) as caught:
        freezecli.export_onnx(path)

    verification = caught.value.report.verification
    assert (verification.status, verification.blame.module) == ("failed", "1")
    assert not Path("model.onnx").exists()


def test_a_form_that_is_wrong_at_other_sizes_only(replace_forms):
    replace_forms("flip", lambda x, axes: x.index_select(1, (5 - torch.arange(x.size(1))) % x.size(1)))

    with pytest.raises(VerificationError, match=r"`aten::flip` .* is wrong in ONNX"):
        run_job("onnx", Function(lambda x: x.flip(1)), "export", rand(2, 6), free={1: "length"})


def test_a_difference_that_only_nan_shows_is_a_condition(replace_forms):
    replace_forms("amax")

    report = run_job("onnx", Function(lambda x: x.amax(1)), "export", X)

    assert any(text.startswith("no NaN reaches amax") for text in report.output.conditions)


def test_a_call_that_passed_is_remembered_until_its_nodes_change(replace_forms, monkeypatch):
    monkeypatch.setenv("FREEZECLI_CACHE_DIR", "cache")
    function, example = HIDDEN_FAULTS["log1p"]
    path = save(Function(function), "export", [example])

    first = freezecli.export_onnx(path).verification.operators
    [cache] = Path("cache").iterdir()
    cache.write_bytes(b"\xff" + cache.read_bytes() + b"a line cut sh")
    second = freezecli.export_onnx(path).verification.operators

    assert (first.remembered, second.remembered, second.runs) == (0, first.calls, first.runs)
    replace_forms("log1p")
    for _ in range(2):
        with pytest.raises(VerificationError, match=r"log1p` .* is wrong in ONNX"):
            freezecli.export_onnx(path)


def test_a_finding_is_never_remembered_as_a_pass(replace_forms):
    replace_forms("amax")
    path = save(Function(lambda x: x.amax(1)), "export", [X])

    first, second = (freezecli.export_onnx(path).output for _ in range(2))

    assert first.conditions and (second.conditions, second.sha256) == (first.conditions, first.sha256)


def test_a_cache_that_cannot_be_used_stops_nothing(monkeypatch):
    path = save(nn.Tanh(), "export", [X])
    monkeypatch.setenv("FREEZECLI_CACHE_DIR", str(path))

    assert freezecli.export_onnx(path).verification.operators.calls == 1


def test_repeated_and_large_calls_are_checked_once_and_small():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(3))).eval()

    record = run_job("onnx", model, "export", rand(1, 2048)).verification.operators

    assert (record.calls, record.unchecked) == (1, [])


@pytest.mark.parametrize("is_cast", [False, True])
def test_overflow_of_float16_on_made_up_operands_fails_no_right_file(is_cast):
    model, x = trained(nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(7), nn.GELU(), nn.LayerNorm(32))), rand(2, 7, 16)
    path = save(model, "export", [x]) if is_cast else save(model.half(), "export", [x.half()])

    report = freezecli.export_onnx(path, dtype="float16" if is_cast else None)

    assert report.verification.status == "passed"


def test_the_check_changes_nothing_in_the_file():
    path = save(Function(lambda x: x.log1p().amax(1)), "export", [X.abs()], free={1: "length"})

    checked, unchecked = freezecli.export_onnx(path), freezecli.export_onnx(path, verify=False)

    assert checked.output.sha256 == unchecked.output.sha256
    assert unchecked.verification.operators is None
