"""Hold a written torch file to its source's gradients, where the model shapes them."""

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.file_formats import Format
from freezecli.core.model import Runner
from freezecli.core.steps import Context, Written
from freezecli.jobs.job import Job
from freezecli.recipe.pass_table import BUILT_IN_PASSES
from freezecli.verify.calling import make_call
from freezecli.verify.compare import Tolerance
from freezecli.verify.evidence import Evidence
from freezecli.verify.gradients import GRADIENT_OPERATORS, GradientRunner, GradModeRunner, OwnBackward, is_float_tensor
from freezecli.verify.plan import Call, Plan
from freezecli.verify.verifier import Verifier

CONTROL_FLOW = {"cond", "while_loop"}


def compare_gradients(job: Job, context: Context, written: Written, tolerance: Tolerance) -> Evidence | None:
    """None if there is nothing to compare."""
    assert context.inputs is not None
    sample = context.inputs.samples[0]
    has_something_to_vary = written.parameters or any(map(is_float_tensor, sample.values()))
    if not (has_something_to_vary and _promises_gradients(job) and _shapes_its_gradient(context, written)):
        return None
    source = job.source
    call = Call(job.methods[0], sample, "a call that is differentiated")
    plan = Plan(context.inputs, [call])

    def differentiating(runner: Runner) -> GradientRunner:
        return GradientRunner(runner, source.device, written.parameters)

    try:
        verifier = Verifier(lambda: differentiating(source.reference()), plan, [source.format])
    except UsageError as error:  # the source itself cannot be differentiated
        if isinstance(error.__cause__, OwnBackward):
            context.report.warn(f"gradients were not compared: no file holds the `backward` of {error.__cause__}")
        return None
    job.reclaim_memory()
    evidence = verifier.check(lambda: differentiating(written.open()), tolerance)
    if evidence.passed or job.output_format is Format.TORCHSCRIPT:
        return evidence
    has_control_flow = not CONTROL_FLOW.isdisjoint(written.summary.operators)
    if has_control_flow and (objection := _why_not_differentiable(differentiating(written.open()), call)):
        context.report.warn(f"torch cannot differentiate the file: {objection}")
        return None
    if _depends_on_grad_mode(job, plan, tolerance):
        context.report.warn("the model computes something else in grad mode; the file is for inference")
        return None
    return evidence


def _promises_gradients(job: Job) -> bool:
    """Casts, fused kernels and users' passes promise only results."""
    has_only_exact_passes = all(wanted.name in BUILT_IN_PASSES for wanted in job.recipe.passes)
    return job.output_format is not Format.ONNX and not job.dtype and has_only_exact_passes


def _shapes_its_gradient(context: Context, written: Written) -> bool:
    """A captured `no_grad` is no operator in the source, and shows as a `detach` in the file."""
    assert context.report.before is not None
    return not GRADIENT_OPERATORS.isdisjoint([*context.report.before.operators, *written.summary.operators])


def _why_not_differentiable(runner: GradientRunner, call: Call) -> str | None:
    """torch's `cond` and `while_loop` have no backward pass for some bodies. The file then raises, and is not wrong."""
    try:
        make_call(runner, call)
    except Exception as error:  # torch traces the bodies, which fails with errors of many classes
        if is_out_of_memory(error):
            raise
        return cause_of(error)
    return None


def _depends_on_grad_mode(job: Job, plan: Plan, tolerance: Tolerance) -> bool:
    source = job.source
    verifier = Verifier(source.reference, plan, [source.format])
    return not verifier.check(lambda: GradModeRunner(source.reference(), source.device), tolerance).passed
