"""Hold the ONNX form of each distinct operator call to torch's kernel."""

import dataclasses

from freezecli.core.findings import Finding
from freezecli.formats.onnx.checking.check import Checker, WrongForm
from freezecli.formats.onnx.checking.passed import PassedCalls
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.jobs.checks.staged import Staged
from freezecli.report.data import Blame


def check_operators(staged: Staged) -> Finding:
    draft = staged.draft
    assert isinstance(draft, OnnxDraft) and draft.lowering is not None
    checker = Checker(draft.lowering, PassedCalls())
    verification = staged.report.verification
    verification.operators = checker.record
    try:
        checker.check_all(staged.context.progress)
    except WrongForm as error:
        verification.blame = Blame("translation to ONNX", error.module, name="translate")
        return Finding.failed(error)
    missing = [safeguard for safeguard in checker.safeguards if safeguard not in staged.context.safeguards]
    if missing:
        return Finding.needs(missing)
    # The file's own kernels raise on these, so they need no further node.
    conditions = [*staged.written.conditions, *checker.conditions()]
    staged.written = dataclasses.replace(staged.written, conditions=conditions)
    return Finding.passed()
