"""The verifier holds a candidate to the names and containers of the results, and to a reference that torch loads."""

import collections
import zipfile
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest
import torch
from torch import Tensor, nn

import freezecli
from freezecli import VerificationError
from freezecli.core.model import TORCH, TORCHSCRIPT, Inputs
from freezecli.core.results import Results
from freezecli.formats.exported.files import _torch
from freezecli.formats.exported.files.archive import Archive
from freezecli.report.phrases import error_of
from freezecli.runtimes import torch as torch_runtime
from freezecli.verify.compare import Tolerance, compare
from freezecli.verify.evidence import Evidence
from freezecli.verify.plan import Call, Plan
from freezecli.verify.verifier import Verifier
from tests.support import X, cli, run_job, save

Pair = collections.namedtuple("Pair", "low high")


class Returning:
    def __init__(self, result):
        self.result = result

    def call(self, method, sample):
        return Results.of(self.result)


def passes(expected, actual, engines=(TORCHSCRIPT, TORCHSCRIPT)):
    plan = Plan(Inputs([{}], {}, "given"), [Call("forward", {}, "a call")])
    return Verifier(lambda: Returning(expected), plan, engines).check(lambda: Returning(actual), Tolerance()).passed


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (X, (X,)),
        ({"a": X}, {"b": X}),
        ({"a": X, "b": X}, {"b": X, "a": X}),
        ((X, (X, X)), ((X, X), X)),
        ((X, None), (X,)),
        (Pair(X, X), (X, X)),
    ],
)
def test_equal_values_in_another_form_fail(expected, actual):
    assert passes(expected, expected)
    assert not passes(expected, actual)


def test_only_another_format_may_return_a_plain_tuple_for_a_named_one():
    assert passes(Pair(X, X), (X, X), (TORCHSCRIPT, TORCH))


class Span(NamedTuple):
    low: Tensor
    high: Tensor


class Spans(nn.Module):
    def forward(self, x: Tensor):
        return {"spans": [Span(x - 1, x + 1)]}


@pytest.mark.parametrize("job", ["freeze", "convert", "onnx"])
def test_named_tuples_inside_other_containers(job):
    run_job(job, Spans(), "script", X)

    if job == "onnx":
        assert [each.name for each in onnx.load("model.onnx").graph.output] == ["spans_0.low", "spans_0.high"]


def test_diff_only_warns_of_other_names():
    run_job("onnx", nn.Tanh(), "export", X)
    model = onnx.load("model.onnx")
    model.graph.output[0].name = model.graph.node[-1].output[0] = "tanh"
    onnx.save(model, "renamed.onnx")

    done = cli("diff", "model.pt2", "renamed.onnx")

    assert done.exit_code == 0
    assert "named 'tanh' in the place of 'output'" in done.stdout


def test_a_fault_in_our_loader_cannot_hide_itself(monkeypatch):
    flat = Archive._flat
    monkeypatch.setattr(Archive, "_flat", lambda *arguments: flat(*arguments) * 2)

    with pytest.raises(VerificationError, match="reading the program"):
        freezecli.freeze(save(nn.Linear(4, 2), "export", [X]))


@pytest.mark.parametrize("entry", ["data/aotinductor/model/code.so", "data/constants/opaque_obj_0", "models/other.txt"])
def test_torch_is_not_given_a_file_with_entries_that_it_might_run(entry, monkeypatch):
    path = save(nn.Linear(4, 2), "export", [X])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(f"model/{entry}", b"")
    loaded = []
    for module in (_torch, torch_runtime):
        monkeypatch.setattr(
            module, "load_with_torch", lambda file: loaded.append(Path(file.name)) or torch.export.load(file)
        )

    assert freezecli.freeze(path).verification.status == "passed"
    assert [each.name for each in loaded] == ["model.frozen.pt2"]


def test_an_exact_file_is_reported_by_a_call_that_had_numbers_to_compare():
    nothing, numbers = torch.zeros(0), torch.ones(3)
    evidence = Evidence()

    for result in (nothing, numbers, nothing):
        evidence.add(compare("output", result, result, Tolerance(), "a call"), Call("forward", {}, "a call"))

    assert [error_of(record) for record in evidence.outputs] == ["worst error 0.0e+00 of 2.0e-04 allowed"]


def test_equal_integers_have_no_tolerance_to_show():
    counts = torch.arange(3)

    assert error_of(compare("output", counts, counts, Tolerance(), "a call")) == "exactly equal"
