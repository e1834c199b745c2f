"""Verify a job's staged file, and put the evidence in the report."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from freezecli.base.errors import VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, module_label
from freezecli.core.model import Draft, Inputs
from freezecli.jobs.base import Job
from freezecli.passes.precision import advice_on_overflow
from freezecli.passes.runner import run_pass
from freezecli.recipe.schema import PRECISION_PASS, PassStep
from freezecli.report.data import Blame, OutputRecord, Report
from freezecli.verify.blame import blame_pipeline
from freezecli.verify.check import Reference, all_pass, differences, record_reference, repeatable
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.resolve import flags_to_add
from freezecli.verify.inputs.samples import Trial, describe
from freezecli.verify.plan import Plan, plan_calls

# As a multiple of what the tolerance allows.
ROUNDING_CAN_REACH = 10


@dataclass(frozen=True)
class Evidence:
    """The calls that an output must answer as the source did."""

    plan: Plan
    reference: Reference
    tolerance: Tolerance


def gather_evidence(job: Job, inputs: Inputs) -> Evidence:
    plan = plan_calls(inputs, Trial.of(job.source, job.methods()), job.editable())
    job.reclaim_memory()
    reference = record_reference(job.source, plan.calls, shares_generator=job.output_format is not Format.ONNX)
    job.reclaim_memory()
    precision = getattr(torch, job.dtype) if job.dtype else None
    return Evidence(plan, reference, Tolerance(job.recipe.rtol, job.recipe.atol, precision))


def verify_output(job: Job, inputs: Inputs | None, stage: Path, report: Report) -> None:
    verification = report.verification
    if not job.recipe.verify:
        verification.reason = "--no-verify was given"
        return
    # On a CPU, onnxruntime computes most float16 operators in float32, which hides overflow that a GPU would show.
    hides_overflow = job.output_format is Format.ONNX and job.dtype == "float16"
    if job.latest and not (hides_overflow or job.latest.has_branches()):
        job.forget_draft()
    if inputs is None:
        job.open(stage, report)
        verification.reason = f"there are no inputs. {flags_to_add(job.source.signature(job.methods()[0]) or [])}"
        return
    evidence = gather_evidence(job, inputs)
    reference, tolerance = evidence.reference, evidence.tolerance
    verification.outputs = differences(job.open(stage, report), reference, tolerance, report.warn)
    if hides_overflow and job.latest and all_pass(verification.outputs):
        in_torch = differences(job.latest.runner(), reference, tolerance)
        verification.outputs = verification.outputs if all_pass(in_torch) else in_torch
    steps = job.steps()
    if tolerance.is_widened and all_pass(verification.outputs):
        # A tolerance that allows for half precision would also let a faulty pass through.
        uncast, strict = [step for step in steps if step.name != PRECISION_PASS], replace(tolerance, precision=None)
        records = _differences_after(uncast, job, inputs, reference, strict)
        verification.outputs_without_cast = records
        if not all_pass(records):
            verification.outputs, steps, tolerance = records, uncast, strict
    verification.dtype = job.dtype
    _record_evidence(inputs, evidence.plan, reference, report)
    worst = verification.worst
    if worst is None:
        verification.reason = "the model is random by design" if reference.unchecked else "the model returns nothing"
    elif all_pass(verification.outputs):
        verification.status = "passed"
        _record_branches(job.latest, evidence.plan, report)
    else:
        verification.status = "failed"
        verification.blame = _blame(job, inputs, steps, stage, reference, tolerance)
        raise _failure(worst, verification.blame, job.dtype)


def _differences_after(
    steps: list[PassStep], job: Job, inputs: Inputs, reference: Reference, tolerance: Tolerance
) -> list[OutputRecord]:
    job.reclaim_memory()
    draft = job.draft(inputs, Report("replay"))
    assert draft is not None
    for step in steps:
        run_pass(draft, step, job.recipe.folder)
    return differences(draft.runner(), reference, tolerance)


def _record_evidence(inputs: Inputs, plan: Plan, reference: Reference, report: Report) -> None:
    verification = report.verification
    verification.inputs_from = inputs.origin
    verification.inputs = describe(inputs.samples[0], inputs.free_axes)
    verification.calls = len(plan.calls)
    verification.second_sizes = plan.second_sizes
    verification.unreached_methods = plan.unreached_methods
    if worst := verification.worst:
        verification.tolerance = {"rtol": worst.rtol, "atol": worst.atol}
    if plan.rigid_axes:
        report.warn(f"not verified at a second size of {listing(plan.rigid_axes)}: the source took none of those tried")
    if plan.unreached_methods:
        report.warn(f"not verified, for want of inputs: {listing(plan.unreached_methods)}")
    if reference.unchecked:
        report.warn(f"random by design, so only shape and dtype were compared: {listing(sorted(reference.unchecked))}")
    elif reference.is_random:
        report.warn("the model is random by design; both files were run with the same seeds")


def _record_branches(draft: Draft | None, plan: Plan, report: Report) -> None:
    if draft is None or not draft.has_branches():
        return
    with repeatable(0):
        arms = draft.observe([(call.method, call.sample) for call in plan.calls], outputs=False).arms
    report.verification.reached_branches = [arm for arm, reached in arms.items() if reached]
    report.verification.unreached_branches = missed = [arm for arm, reached in arms.items() if not reached]
    if missed:
        report.warn(f"no input reached {listing(missed, 1)}; add an --input-file that does")


def _blame(
    job: Job, inputs: Inputs, steps: list[PassStep], stage: Path, reference: Reference, tolerance: Tolerance
) -> Blame:
    job.forget_draft()
    draft = job.latest = job.draft(inputs, Report("replay"))
    in_pipeline = draft and blame_pipeline(draft, job.first_step, steps, job.recipe.folder, reference, tolerance)
    return in_pipeline or job.blame_writing(stage, reference, tolerance)


def _failure(worst: OutputRecord, blame: Blame, dtype: str | None) -> VerificationError:
    tolerance = f"rtol {worst.rtol:g}, atol {worst.atol:g}"
    figures = worst.mismatch or f"error {worst.error:.2e}, where the tolerance ({tolerance}) allows {worst.allowed:.2e}"
    where = "" if blame.module is None else f", first in {module_label(blame.module)}"
    is_precision = blame.step == f"pass '{PRECISION_PASS}'"
    if is_precision and blame.overflow:
        advice = f"Its values overflow {dtype}. {advice_on_overflow(blame.module)}"
    elif is_precision:
        advice = (
            f"{dtype} rounds too coarsely there. Add --keep-float32 for it or, if that is acceptable, raise --atol."
        )
    elif blame.step.startswith("pass"):
        advice = "Mend that pass or leave it out of the recipe's `passes`."
    elif worst.severity < ROUNDING_CAN_REACH:
        advice = "Rounding alone can do that much in a deep model. If it is acceptable, raise --atol."
    else:
        advice = "Check that the inputs are realistic. If they are, this is a fault in freezecli: please report it."
    return VerificationError(
        f"result '{worst.name}' differs from the source in {worst.call}: {figures}",
        f"It goes wrong in {blame.step}{where}.\n{advice}",
    )
