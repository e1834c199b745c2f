"""The verdict follows from the findings of the checks, and from nothing else."""

import json
from pathlib import Path

import pytest
from torch import nn

import freezecli
from freezecli.core.findings import Finding
from freezecli.jobs import produce
from freezecli.jobs.checks import gradients
from tests.support import X, save


def findings(report):
    return {check.name: check.status for check in report.verification.checks}


@pytest.fixture
def model():
    return save(nn.Linear(4, 2), "export", [X])


def test_each_check_has_its_finding_and_its_time(model):
    report = freezecli.export_onnx(model, gates={"max_size": "1MB"})

    assert findings(report) == {"operators": "passed", "equivalence": "passed", "max_size": "passed"}
    assert [step.name for step in report.steps][-3:] == ["check_operators", "check_equivalence", "check_max_size"]
    assert report.verification.status == "passed"


def test_a_gate_that_holds_does_not_verify_a_file(model):
    report = freezecli.freeze(model, verify=False, gates={"max_size": "1MB"})

    assert findings(report) == {"equivalence": "not_run", "max_size": "passed"}
    assert (report.verification.status, report.verification.reason) == ("skipped", "--no-verify was given")


def test_a_failed_gate_is_the_verdict_in_every_report(model):
    with pytest.raises(freezecli.VerificationError):
        freezecli.freeze(model, gates={"max_size": 10}, report=["report.json", "report.md", "report.html"])

    assert json.loads(Path("report.json").read_text())["verification"]["status"] == "failed"
    for name in ("report.md", "report.html"):
        text = Path(name).read_text(encoding="utf-8")
        assert "FAILED" in text
        assert "VERIFIED" not in text


def test_a_check_that_could_not_run_is_no_pass(model, monkeypatch):
    monkeypatch.setattr(gradients, "check_gradients", lambda _: Finding.not_run("the moon is full"))

    report = freezecli.freeze(model)

    assert findings(report) == {"equivalence": "passed", "gradients": "not_run"}
    assert (report.verification.status, report.verification.reason) == ("skipped", "the moon is full")


def test_a_check_that_raises_is_no_pass(model, monkeypatch):
    monkeypatch.setattr(gradients, "check_gradients", lambda _: 1 // 0)

    with pytest.raises(freezecli.FreezeError) as raised:
        freezecli.freeze(model)

    assert findings(raised.value.report)["gradients"] == "not_run"
    assert raised.value.report.verification.status != "passed"
    assert not Path("model.frozen.pt2").exists()


def test_a_file_that_was_not_published_is_not_verified(model, monkeypatch):
    def refuse(*_):
        raise freezecli.UsageError("the disk is full")

    monkeypatch.setattr(produce, "publish", refuse)

    with pytest.raises(freezecli.UsageError) as raised:
        freezecli.freeze(model)

    verification = raised.value.report.verification
    assert (verification.status, verification.reason) == ("skipped", "nothing was written")


def test_quantizing_goes_on_from_the_verified_draft(model):
    report = freezecli.export_onnx(save(nn.Linear(64, 64), "export", [X.repeat(32, 16)]), quantize="int8", verify=False)

    assert [step.name for step in report.steps].count("translate") == 1
