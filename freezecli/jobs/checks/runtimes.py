"""Hold an ONNX file to its source in each runtime that `--runtime` names, and mend it where one is wrong."""

import functools
from collections.abc import Callable

from torch import fx

from freezecli.base.counting import with_progress
from freezecli.base.errors import VerificationError
from freezecli.base.names import listing
from freezecli.core.findings import Finding
from freezecli.core.safeguards import OtherForm, OtherRoute, Safeguard
from freezecli.formats.exported.graph.nodes import module_path, operator_name
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.jobs.checks.porting import Port
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.porting.mending import Mender, as_fault
from freezecli.jobs.porting.operators import CallsReport, check_calls, own_calls
from freezecli.jobs.porting.trials import trials_in
from freezecli.jobs.verifying import tolerance_for
from freezecli.verify.evidence import Evidence
from freezecli.verify.plan import Call, Kind

# A runtime may reject these, as the file itself may.
MAY_BE_REJECTED = (Kind.EMPTY, Kind.NAN)


def check_runtimes(staged: Staged) -> Finding:
    draft = staged.draft
    assert isinstance(draft, OnnxDraft)
    with trials_in(staged.job.recipe.further_runtimes, staged.context.scratch) as all_trials:
        mender = Mender(all_trials, staged.context.safeguards, draft.lowering)
        ports = [Port(staged, trials, mender) for trials in all_trials]
        errors = [port.settled(functools.partial(_check, port)) for port in ports]
    # What one runtime needs may change what another finds.
    if mender.needs:
        return Finding.needs(mender.needs)
    for port in ports:
        port.record.swaps = _swaps_for(port)
    error = next(filter(None, errors), None)
    return Finding.failed(error) if error else Finding.passed()


def _check(port: Port) -> VerificationError | None:
    staged = port.staged
    if error := port.hold_to_objections():
        return error
    if not port.trials.can_run:
        return None
    if staged.verifier is None or staged.evidence is None:
        port.record.reason = "--no-verify was given"
        return None
    port.record.version = port.trials.child.version
    needs_before = len(port.mender.needs)
    if port.mender.lowering is not None and (error := _check_operators(port)):
        return error
    if error := _check_calls(port, may_add_checks=len(port.mender.needs) == needs_before):
        return error
    if staged.job.narrows and staged.context.inputs and staged.context.inputs.real and not port.mender.needs:
        return port.hold_to_gates(staged.context.inputs.real)
    return None


def _check_operators(port: Port) -> VerificationError | None:
    mender = port.mender
    assert mender.lowering is not None
    label = f"verifying each operator in {port.trials.name}: call"
    calls = iter(with_progress(own_calls(mender.lowering), label, port.staged.context.progress))
    report = CallsReport()
    port.record.operators = report.record
    while wrong := check_calls(port.trials, mender.lowering, calls, mender.forms, report).wrong:
        if not mender.mend_call(port.trials, wrong.call, wrong.model):
            return port.blame(as_fault(port.trials, report), *_origin_of(wrong.call))
    for safeguard in report.safeguards:
        mender.mend_special(port.trials, safeguard)
    if report.inexact:
        operators = listing(sorted(report.inexact))
        port.staged.report.warn(f"in {port.trials.name}, integers beyond 2^24 are not exact in {operators}")
    return None


def _origin_of(call: fx.Node) -> tuple[str, str]:
    return module_path(call), operator_name(call)


def _check_calls(port: Port, *, may_add_checks: bool) -> VerificationError | None:
    """The same calls and probes as in onnxruntime. Checks of single operators that are to come may serve them too."""
    staged = port.staged
    name = port.trials.name
    assert staged.verifier is not None and staged.evidence is not None
    staged.context.progress(f"verifying in {name}")
    rejected = staged.evidence.rejected
    tolerance = tolerance_for(staged.job)
    load = functools.partial(port.runner, rejected)
    evidence = staged.verifier.check(load, tolerance, leave_out=staged.calls_left_out, can_add=_can_add(staged))
    port.record.calls = len(evidence.answered)
    port.record.worst = max(evidence.outputs, key=lambda output: output.rank, default=None)
    if evidence.failed_call is not None:
        return _mend_or_blame(port, evidence, evidence.failed_call)
    if may_add_checks:
        for safeguard in evidence.safeguards:
            port.mender.need(safeguard)
    own_rejections = [call for call in evidence.rejected if call not in rejected]
    if unexpected := [call for call in own_rejections if call.kind not in MAY_BE_REJECTED]:
        port.mend(unexpected[0].sample, None)
    if own_rejections := [call for call in own_rejections if call.kind is not Kind.NAN]:
        calls = listing([call.label for call in own_rejections], 1)
        staged.report.warn(f"{name} rejects {calls}, which the source and onnxruntime accept")
    port.record.reason = evidence.why_no_proof()
    port.record.status = "not_run" if port.record.reason else "passed"
    return None


def _mend_or_blame(port: Port, evidence: Evidence, call: Call) -> VerificationError:
    """The error counts only if the mender has found nothing to run the job again with."""
    staged = port.staged
    name = port.trials.name
    assert staged.evidence is not None and port.record.worst is not None
    if call in staged.evidence.rejected:
        return VerificationError(
            f"{name} answers {call.label} wrongly, which the file rejects in onnxruntime",
            f"Nothing raises in {name}, so a file rejects an input there by NaN in its float outputs. Return one "
            "that is never empty. Or add --no-checks, and keep to the listed conditions yourself.",
        )
    if fault := port.mend(call.sample, tolerance_for(staged.job)):
        return port.blame(fault)
    worst = port.record.worst
    figures = worst.mismatch or f"error {worst.error:.2e}, where the tolerance allows {worst.allowed:.2e}"
    return VerificationError(
        f"in {name}, result '{worst.name}' differs from the source in {worst.call}: {figures}",
        "No part of the graph shows it alone. Try fixed sizes in --input or another --opset. If it is rounding, and "
        "acceptable, raise --atol.",
    )


def _can_add(staged: Staged) -> Callable[[Safeguard], bool]:
    kinds = staged.job.safeguard_kinds
    return lambda safeguard: isinstance(safeguard, kinds) and safeguard not in staged.context.safeguards


def _swaps_for(port: Port) -> list[str]:
    swaps = [swap for swap in port.staged.context.safeguards if isinstance(swap, OtherForm | OtherRoute)]
    return [swap.text for swap in swaps if swap.runtime == port.trials.name]
