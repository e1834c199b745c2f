"""Verify a job's staged file, and put the evidence in the report."""

from pathlib import Path

from freezecli.errors import VerificationError
from freezecli.formats import Format
from freezecli.inputs.resolve import flags_to_add
from freezecli.inputs.samples import Trial, describe
from freezecli.jobs.base import Job
from freezecli.model import Draft, Inputs
from freezecli.names import listing, module_label
from freezecli.report.data import Blame, OutputRecord, Report
from freezecli.verify.blame import blame_pipeline
from freezecli.verify.check import Reference, all_pass, differences, record_reference, repeatable
from freezecli.verify.compare import Tolerance
from freezecli.verify.plan import Plan, plan_calls

# As a multiple of what the tolerance allows.
ROUNDING_CAN_REACH = 10


def verify_output(job: Job, draft: Draft | None, inputs: Inputs | None, stage: Path, report: Report) -> None:
    verification = report.verification
    if not job.recipe.verify:
        verification.reason = "--no-verify was given"
        return
    if inputs is None:
        job.open(stage, report)
        verification.reason = f"there are no inputs. {flags_to_add(job.source.signature(job.methods()[0]) or [])}"
        return
    plan = plan_calls(inputs, Trial.of(job.source, job.methods()), job.editable(report))
    reference = record_reference(job.source, plan.calls, shares_generator=job.output_format is not Format.ONNX)
    tolerance = Tolerance(job.recipe.rtol, job.recipe.atol)
    verification.outputs = differences(job.open(stage, report), reference, tolerance, report.warn)
    _record_evidence(inputs, plan, reference, report)
    worst = verification.worst
    if worst is None:
        verification.reason = "the model is random by design" if reference.unchecked else "the model returns nothing"
    elif all_pass(verification.outputs):
        verification.status = "passed"
        _record_branches(draft, plan, report)
    else:
        verification.status = "failed"
        verification.blame = _blame(job, draft, inputs, stage, reference, tolerance)
        raise _failure(worst, verification.blame)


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
    job: Job, draft: Draft | None, inputs: Inputs, stage: Path, reference: Reference, tolerance: Tolerance
) -> Blame:
    def new_draft() -> Draft:
        fresh = job.draft(inputs, Report("replay"))
        assert fresh is not None
        return fresh

    in_pipeline = draft and blame_pipeline(new_draft, job.first_step, job.recipe, reference, tolerance)
    return in_pipeline or job.blame_writing(stage, reference, tolerance)


def _failure(worst: OutputRecord, blame: Blame) -> VerificationError:
    tolerance = f"rtol {worst.rtol:g}, atol {worst.atol:g}"
    figures = worst.mismatch or f"error {worst.error:.2e}, where the tolerance ({tolerance}) allows {worst.allowed:.2e}"
    where = "" if blame.module is None else f", first in {module_label(blame.module)}"
    if blame.step.startswith("pass"):
        advice = "Mend that pass or leave it out of the recipe's `passes`."
    elif worst.severity < ROUNDING_CAN_REACH:
        advice = "Rounding alone can do that much in a deep model. If it is acceptable, raise --atol."
    else:
        advice = "Check that the inputs are realistic. If they are, this is a fault in freezecli: please report it."
    return VerificationError(
        f"result '{worst.name}' differs from the source in {worst.call}: {figures}",
        f"It goes wrong in {blame.step}{where}.\n{advice}",
    )
