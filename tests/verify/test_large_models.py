"""A large model is spared the calls that show nothing new, and still loses no fault."""

import os
from unittest import mock

import pytest
import sympy
import torch
from torch import nn

from freezecli.core.model import ONNXRUNTIME, TORCH, Inputs
from freezecli.verify import scouting, shelf
from freezecli.verify.compare import Tolerance
from freezecli.verify.plan import plan_calls
from freezecli.verify.probes import prober, sizes
from freezecli.verify.probes.explore import Scope
from freezecli.verify.verifier import Verifier
from freezecli.verify.watching import float64
from tests.support import rand
from tests.verify.probes.test_probes import Eager, refuse

BATCH, LENGTH = sympy.symbols("batch length")
ROWS = rand(2, 640)


@pytest.fixture(autouse=True)
def every_call_is_dear(monkeypatch):
    monkeypatch.setattr(prober, "CHEAP_WORK", 0)
    monkeypatch.setattr(shelf, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(shelf, "SMALLEST_FILE_BYTES", 1024)


@pytest.fixture
def verify(tmp_path):
    def run(source, file, *samples, **scope):
        inputs = Inputs([{"x": x} for x in samples or [ROWS]], {"x": {0: BATCH, 1: LENGTH}}, "given")
        plan = plan_calls(inputs, {"forward": []}, ())
        engines = (TORCH, ONNXRUNTIME)
        verifier = Verifier(lambda: Eager(source), plan, engines, Scope(is_large=True, **scope), scratch=tmp_path)
        return verifier.conclude(verifier.check(lambda: Eager(file), Tolerance()), None)

    return run


def same(_, x):
    return x * 2


def wrong_if(test):
    return lambda _, x: x * 3 + 1 if test(x) else x * 2


def test_few_calls_are_made_at_full_size_and_no_file_is_left(verify, tmp_path):
    shapes = []

    def file(_, x):
        shapes.append(tuple(x.shape))
        return x * 2

    verification = verify(same, file, ROWS, ROWS.cos())

    assert (verification.status, verification.small_sizes) == ("passed", {"length": 64})
    assert shapes.count((2, 640)) == 2 and verification.probes["large"] == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_heavy", [False, True])
@pytest.mark.parametrize(
    "test",
    [
        lambda x: len(x) == 1,
        lambda x: len(x) > 2,
        lambda x: x.shape[1] > 1000,
        lambda x: x.numel() and not x.any(),
        lambda x: x.abs().gt(1000).any(),
        lambda x: x.isnan().any(),
    ],
)
def test_a_fault_that_only_a_probe_shows(verify, test, is_heavy, monkeypatch):
    if is_heavy:
        monkeypatch.setattr(sizes, "HEAVY_WORK", 0)

    assert verify(same, wrong_if(test)).status == "failed"


@pytest.mark.parametrize(
    ("scope", "too_short"),
    [
        ({"turning_points": [LENGTH > 500]}, lambda x: x * 2),
        ({"conditions": [LENGTH > 500]}, lambda x: refuse()),
        ({}, lambda x: refuse()),
    ],
    ids=["another branch", "a condition", "unannounced"],
)
def test_values_are_probed_at_sizes_where_the_file_takes_its_usual_course(verify, scope, too_short):
    def file(_, x):
        if x.shape[1] <= 500:
            return too_short(x)
        return x * (2 + bool(x.abs().gt(1000).any()))

    assert verify(same, file, **scope).worst.call == "a call on values times 10000"


@pytest.mark.skipif(not scouting.can_scout(), reason="needs fork")
@pytest.mark.parametrize("needs_copy", [False, True])
def test_the_process_is_copied_only_for_a_kernel_that_may_not_survive_an_empty_tensor(verify, needs_copy, monkeypatch):
    fork = mock.Mock(wraps=os.fork)
    monkeypatch.setattr(os, "fork", fork)

    def model(_, x):
        if needs_copy and not x.numel():
            x.sort()
            os.abort()
        return (x * 2).view(*x.shape, -1)

    assert verify(model, model, may_have_state=False).status == "passed"
    assert fork.called == needs_copy


def counting(period):
    def model(state, x):
        state["calls"] = state.get("calls", 0) + 1
        return x * 2 + (state["calls"] % period == 0)

    return model


@pytest.mark.parametrize("period", [2, 3])
def test_state_counts_on_either_side(verify, period):
    assert verify(counting(period), counting(period)).status == "passed"
    assert verify(counting(period), same).worst.call == f"call {period} on input 1"
    assert verify(same, counting(period)).status == "failed"


def noisy(offset):
    """Loses digits in every twentieth column, in a way that depends on the offset."""

    def model(_, x):
        offsets = torch.where(torch.arange(x.shape[1]) % 20 == 0, offset, 0.0)
        return (x + offsets) - offsets

    return model


def test_one_run_in_float64_settles_the_rounding_of_like_calls(verify):
    verification = verify(noisy(5000.0), noisy(3000.0))

    assert verification.status == "passed" and len(verification.referee) == 1
    assert "call 1 on the second size" in verification.by_precedent


def test_a_heavy_model_is_run_in_float64_on_one_row_though_only_other_values_round_badly(verify, monkeypatch):
    monkeypatch.setattr(sizes, "HEAVY_WORK", 0)
    exact_in_both = ROWS.flatten().argsort().view_as(ROWS) / 256

    def source(state, x):
        return refuse() if x.lt(0).any() else noisy(50000.0)(state, x)

    verification = verify(source, noisy(30000.0), exact_in_both)

    assert verification.status == "passed"
    assert [record.call for record in verification.referee] == ["a call on other values, at batch=1, length=64"]
    assert "call 1 on the second size" in verification.by_precedent


def test_a_heavy_model_that_takes_no_other_values_is_still_probed_on_one_row(verify, monkeypatch):
    monkeypatch.setattr(sizes, "HEAVY_WORK", 0)

    def source(_, x):
        return x * 2 if torch.isin(x, ROWS).all() else refuse()

    assert verify(source, same).small_sizes == {"length": 64, "batch": 1}


@pytest.mark.parametrize("fault", [lambda x: x * 1.0005, lambda x: x + 0.01 * (x == x.max())], ids=["wide", "deep"])
def test_the_rounding_of_another_call_hides_no_fault(verify, fault):
    def file(state, x):
        return noisy(3000.0)(state, fault(x) if len(x) == 7 else x)

    verification = verify(noisy(5000.0), file, ROWS, rand(7, 640))

    assert (verification.status, verification.worst.call) == ("failed", "call 1 on input 2")


def test_a_large_matrix_is_widened_in_blocks(monkeypatch):
    monkeypatch.setattr(float64, "BLOCK_ELEMENTS", 16)
    layer = nn.Linear(4, 600).requires_grad_(False)
    x = rand(2, 3, 4)

    with torch._C._AutoDispatchBelowAutograd(), float64.Float64():
        result = layer(x)

    torch.testing.assert_close(result, layer.double()(x.double()), rtol=1e-13, atol=1e-13)
