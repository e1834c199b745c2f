import pytest
import torch

from freezecli.core import results
from freezecli.verify import calling
from freezecli.verify.inputs.samples import Trial
from freezecli.verify.plan import Call, Kind
from freezecli.verify.recording import Recorder
from freezecli.verify.watching import guard

SAMPLE = {"x": torch.ones(3)}
PROBE = Call("forward", SAMPLE, "a probe", kind=Kind.VALUES)


class Runner:
    def __init__(self, function):
        self.function = function

    def call(self, method, sample):
        return results.Results.of(self.function(sample["x"]))


def doubled(x):
    return x * 2


def fail(*_):
    raise KeyError("a fault")


def test_what_the_model_raises_is_a_rejection():
    assert not Recorder(Runner(fail)).attempt(PROBE)
    assert Trial(Runner(fail), {"forward": []}).objection(SAMPLE) == "'a fault'"


@pytest.mark.parametrize("budget", [guard.Budget(0, 100), guard.Budget(1, 100), guard.Budget(100, 1)])
def test_a_call_that_the_guard_stops_is_rejected(budget):
    recorder = Recorder(Runner(doubled))
    recorder.budget = budget

    assert not recorder.attempt(PROBE)


@pytest.mark.parametrize("broken", [(calling, "_generator_state"), (results, "_structure"), (guard, "tensors_in")])
def test_a_fault_of_ours_is_no_rejection(broken, monkeypatch):
    recorder = Recorder(Runner(doubled))
    recorder.budget = guard.Budget(100, 100)
    monkeypatch.setattr(*broken, fail)

    with pytest.raises(KeyError, match="a fault"):
        recorder.attempt(PROBE)


def test_a_fault_of_ours_is_neither_state_nor_an_objection(monkeypatch):
    recorder = Recorder(Runner(doubled))
    recorder.make(Call("forward", SAMPLE, "the given input"))
    monkeypatch.setattr(results, "_structure", fail)

    with pytest.raises(KeyError, match="a fault"):
        recorder.shows_state()
    with pytest.raises(KeyError, match="a fault"):
        Trial(Runner(doubled), {"forward": []}).objection(SAMPLE)
