"""Verify a job's staged file, and put the evidence in the report."""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from freezecli.base.errors import VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, module_label
from freezecli.core.model import Inputs, Runner
from freezecli.core.safeguards import Safeguard, SafeguardsNeeded
from freezecli.core.steps import Context, Draft, Step, Written
from freezecli.jobs.checks.gradients import compare_gradients
from freezecli.jobs.describing import observed_signature
from freezecli.jobs.job import Job, run_steps
from freezecli.passes.precision import advice_on_overflow
from freezecli.recipe.pass_table import PRECISION_PASS
from freezecli.report.data import Blame, OutputRecord, Report, Signature
from freezecli.verify.blame import errors_in_step, find_blame
from freezecli.verify.calling import repeatable
from freezecli.verify.compare import Tolerance
from freezecli.verify.evidence import Evidence
from freezecli.verify.inputs.resolve import flags_to_add, why_no_inputs
from freezecli.verify.inputs.samples import Trial, methods_that_suit
from freezecli.verify.plan import Call, plan_calls
from freezecli.verify.probes.explore import Scope
from freezecli.verify.scouting import can_scout
from freezecli.verify.verifier import Verifier

# As a multiple of what the tolerance allows.
ROUNDING_CAN_REACH = 10


def verifier_for(job: Job, inputs: Inputs, written: Written) -> Verifier:
    fed = methods_that_suit(job.source, job.methods, inputs.samples[0])
    plan = plan_calls(inputs, {method: job.source.signature(method) or [] for method in fed}, written.editable)
    plan.unreached_methods += [method for method in job.methods if method not in fed]
    conditions = [each.sizes for each in written.conditions if each.sizes is not None]
    scope = Scope(
        conditions,
        written.turning_points,
        is_for_half_precision=tolerance_for(job).is_widened,
        # Another tool's file has no forms of ours to keep onnxruntime's kernels from an empty tensor.
        tries_empty_axes=can_scout() or job.source.format is not Format.ONNX,
        without_noise=job.source.hints(job.methods[0]).without_noise,
    )
    formats = (job.source.format, job.output_format)
    return Verifier(job.source.reference, plan, formats, scope, reclaim_memory=job.reclaim_memory)


def tolerance_for(job: Job) -> Tolerance:
    return Tolerance(job.recipe.rtol, job.recipe.atol, getattr(torch, job.dtype) if job.dtype else None)


def is_needed_to_verify(job: Job, draft: Draft) -> bool:
    return job.recipe.verify and (_may_hide_overflow(job) or draft.has_branches())


def _may_hide_overflow(job: Job) -> bool:
    """On a CPU, onnxruntime computes most float16 operators in float32, which hides overflow that a GPU would show."""
    return job.output_format is Format.ONNX and job.dtype == "float16"


def verify_output(job: Job, context: Context, written: Written, in_torch: Draft | None) -> Signature | None:
    """Raise unless the file passes. `in_torch` is the draft before any translation, if it is needed.

    Returns the signature as the calls showed it, if there are inputs.
    """
    report = context.report
    if not job.recipe.verify:
        report.verification.reason = "--no-verify was given"
        return None if context.inputs is None else observed_signature(context.inputs, [])
    if context.inputs is None:
        written.open()
        reason = why_no_inputs(job.source, Trial.of(job.source, job.methods))
        report.verification.reason = f"{reason}. {flags_to_add(job.source.signature(job.methods[0]) or [])}"
        return None
    verifier, tolerance, steps = verifier_for(job, context.inputs, written), tolerance_for(job), job.steps()
    replay = dataclasses.replace(context, report=Report("replay"), is_replay=True)

    def can_add(safeguard: Safeguard) -> bool:
        return isinstance(safeguard, job.safeguard_kinds) and safeguard not in context.safeguards

    excluded = _excluded_calls(job, replay, verifier, written, can_add)

    def check(load: Callable[[], Runner], tolerance: Tolerance) -> Evidence:
        evidence = verifier.check(load, tolerance, leave_out=excluded, can_add=can_add)
        if evidence.safeguards and evidence.failed_call is None:
            raise SafeguardsNeeded(evidence.safeguards)
        return evidence

    evidence = check(written.open, tolerance)
    if evidence.passed and in_torch and _may_hide_overflow(job):
        strictly_half = verifier.check(in_torch.runner, tolerance, leave_out=[*excluded, *evidence.rejected])
        if not strictly_half.passed:
            evidence = strictly_half
    without_cast = []
    if evidence.passed and tolerance.is_widened:
        # A tolerance that allows for half precision would also let a faulty pass through.
        steps, tolerance = _without_cast(steps), tolerance.without_cast()
        job.reclaim_memory()
        excluded += evidence.rejected  # a draft may lack checks that its file has
        uncast = check(run_steps(steps, replay)[-1].runner, tolerance)
        without_cast = uncast.outputs
        if not uncast.passed:
            evidence = uncast
    verification = verifier.conclude(evidence, job.dtype)
    verification.operators = report.verification.operators
    report.verification = verification
    verification.outputs_without_cast = without_cast
    for warning in [*evidence.warnings, *verifier.limits(evidence)]:
        report.warn(warning)
    if evidence.failed_call and verification.worst:
        job.reclaim_memory()
        verification.blame, report.layer_errors = find_blame(steps, replay, verifier, evidence.failed_call, tolerance)
        raise _failure(verification.worst, verification.blame, job.dtype)
    _verify_gradients(job, context, written)
    if in_torch and in_torch.has_branches():
        # A probe is no substitute for a real input that takes an arm.
        _record_branches(in_torch, [call for call in evidence.answered if call.must_be_answered], report)
    if job.dtype and any(path.suffix.lower() == ".html" for path in job.recipe.report):
        report.layer_errors = errors_in_step(PRECISION_PASS, job.steps(), replay, verifier.plan.calls[0])
    return observed_signature(context.inputs, verifier.answers_to(job.methods[0]))


def _excluded_calls(
    job: Job, replay: Context, verifier: Verifier, written: Written, can_add: Callable[[Safeguard], bool]
) -> list[Call]:
    """With --no-checks: the calls that the file would reject if it had its checks. It need not answer those rightly."""
    if not (job.recipe.no_checks and written.conditions):
        return []
    with tempfile.TemporaryDirectory(dir=replay.scratch) as folder:
        draft = run_steps(job.with_checks().steps(), replay)[-1]
        checked = draft.write(Path(folder, "checked"), replay.report.warn)
        del draft
        return verifier.check(checked.open, tolerance_for(job), can_add=can_add).rejected


def _verify_gradients(job: Job, context: Context, written: Written) -> None:
    evidence = compare_gradients(job, context, written, tolerance_for(job))
    if evidence is None:
        return
    verification = context.report.verification
    verification.gradients = evidence.outputs
    if not evidence.passed:
        verification.status = "failed"
        verification.outputs += evidence.outputs
        worst = max(evidence.outputs, key=lambda record: record.severity)
        raise _failure(worst, Blame("the handling of `detach` and `no_grad`"), None)


def _without_cast(steps: Sequence[Step]) -> list[Step]:
    """The steps up to the last pass, but for the cast."""
    last = max(index for index, step in enumerate(steps) if step.is_pass or step.name == "add_safeguards")
    return [step for step in steps[: last + 1] if step.name != PRECISION_PASS]


def _record_branches(draft: Draft, calls: Sequence[Call], report: Report) -> None:
    with repeatable(0):
        arms = draft.observe([(call.method, call.sample) for call in calls], outputs=False).arms
    report.verification.reached_branches = [arm for arm, reached in arms.items() if reached]
    report.verification.unreached_branches = missed = [arm for arm, reached in arms.items() if not reached]
    if missed:
        report.warn(f"no input reached {listing(missed, 1)}; add an --input-file that does")


def _failure(worst: OutputRecord, blame: Blame, dtype: str | None) -> VerificationError:
    tolerance = f"rtol {worst.rtol:g}, atol {worst.atol:g}"
    figures = worst.mismatch or f"error {worst.error:.2e}, where the tolerance ({tolerance}) allows {worst.allowed:.2e}"
    where = "" if blame.module is None else f", first in {module_label(blame.module)}"
    return VerificationError(
        f"result '{worst.name}' differs from the source in {worst.call}: {figures}",
        f"It goes wrong in {blame.step}{where}.\n{_advice(worst, blame, dtype)}",
    )


def _advice(worst: OutputRecord, blame: Blame, dtype: str | None) -> str:
    if blame.name == PRECISION_PASS and blame.overflow:
        return f"Its values overflow {dtype}. {advice_on_overflow(blame.module)}"
    if blame.name == PRECISION_PASS:
        return f"{dtype} rounds too coarsely there. Add --keep-float32 for it or, if that is acceptable, raise --atol."
    if blame.is_pass:
        return "Mend that pass or leave it out of the recipe's `passes`."
    if worst.severity < ROUNDING_CAN_REACH:
        return "Rounding alone can do that much in a deep model. If it is acceptable, raise --atol."
    return "Check that the inputs are realistic. If they are, this is a fault in freezecli: please report it."
