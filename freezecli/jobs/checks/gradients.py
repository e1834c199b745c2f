"""Hold a written torch file to its source's gradients, where the model shapes them."""

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.core.findings import Finding
from freezecli.core.model import Runner
from freezecli.jobs.checks.mismatches import mismatch_error
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.job import Job
from freezecli.jobs.verifying import tolerance_for
from freezecli.recipe.pass_table import BUILT_IN_PASSES, Level
from freezecli.report.data import Blame
from freezecli.verify.calling import make_call
from freezecli.verify.gradients import GRADIENT_OPERATORS, GradientRunner, GradModeRunner, OwnBackward, is_float_tensor
from freezecli.verify.plan import Call, Plan
from freezecli.verify.verifier import Verifier

CONTROL_FLOW = {"cond", "while_loop"}


def check_gradients(staged: Staged) -> Finding | None:
    job = staged.job
    inputs = staged.context.inputs
    if inputs is None or not _promises_gradients(job) or not _shapes_its_gradient(staged):
        return None
    sample = inputs.samples[0]
    if not staged.written.parameters and not any(map(is_float_tensor, sample.values())):
        return None
    plan = Plan(inputs, [Call(job.methods[0], sample, "a call that is differentiated")])
    try:
        verifier = Verifier(lambda: _differentiating(job.source.reference(), staged), plan, [job.source.engine])
    except UsageError as error:  # the source itself cannot be differentiated
        if isinstance(error.__cause__, OwnBackward):
            staged.report.warn(f"gradients were not compared: no file holds the `backward` of {error.__cause__}")
        return None
    job.reclaim_memory()
    evidence = verifier.check(lambda: _differentiating(staged.open(), staged), tolerance_for(job))
    if not evidence.passed and (limit := _limit_of_programs(staged, plan)):
        staged.report.warn(limit)
        return None
    verification = staged.report.verification
    verification.gradients = evidence.outputs
    if evidence.passed:
        return Finding.passed()
    verification.outputs += evidence.outputs
    worst = max(evidence.outputs, key=lambda record: record.severity)
    return Finding.failed(mismatch_error(worst, Blame("the handling of `detach` and `no_grad`")))


def _differentiating(runner: Runner, staged: Staged) -> GradientRunner:
    return GradientRunner(runner, staged.job.source.device, staged.written.parameters)


def _promises_gradients(job: Job) -> bool:
    """Casts, fused kernels and users' passes promise only results."""
    has_only_exact_passes = all(wanted.name in BUILT_IN_PASSES for wanted in job.recipe.passes)
    return has_only_exact_passes and not job.dtype


def _shapes_its_gradient(staged: Staged) -> bool:
    """A captured `no_grad` is no operator in the source, and shows as a `detach` in the file."""
    assert staged.report.before is not None
    return not GRADIENT_OPERATORS.isdisjoint([*staged.report.before.operators, *staged.written.summary.operators])


def _limit_of_programs(staged: Staged, plan: Plan) -> str | None:
    """Why no exported program could have this model's gradients."""
    if Level.PROGRAM not in staged.job.levels:
        return None
    if not CONTROL_FLOW.isdisjoint(staged.written.summary.operators):
        objection = _why_not_differentiable(_differentiating(staged.open(), staged), plan.calls[0])
        if objection:
            return f"torch cannot differentiate the file: {objection}"
    if _depends_on_grad_mode(staged.job, plan):
        return "the model computes something else in grad mode; the file is for inference"
    return None


def _why_not_differentiable(runner: GradientRunner, call: Call) -> str | None:
    """torch's `cond` and `while_loop` have no backward pass for some bodies. The file then raises, and is not wrong."""
    try:
        make_call(runner, call)
    except Exception as error:  # torch traces the bodies, which fails with errors of many classes
        if is_out_of_memory(error):
            raise
        return cause_of(error)
    return None


def _depends_on_grad_mode(job: Job, plan: Plan) -> bool:
    source = job.source
    verifier = Verifier(source.reference, plan, [source.engine])
    return not verifier.check(lambda: GradModeRunner(source.reference(), source.device), tolerance_for(job)).passed
