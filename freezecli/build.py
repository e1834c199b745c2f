"""A job from start to finish: load, passes, stage, verify, publish."""

import copy
from collections.abc import Callable
from pathlib import Path

from freezecli.destination import companions, refuse_overwriting
from freezecli.errors import UnsupportedError, UsageError, VerificationError
from freezecli.formats import Format
from freezecli.inputs.resolve import flags_to_add, resolve_inputs, with_fewer_free_axes
from freezecli.inputs.samples import Trial
from freezecli.jobs.base import Job
from freezecli.jobs.choose import new_job
from freezecli.jobs.verification import ROUNDING_CAN_REACH, verify_output
from freezecli.model import Inputs
from freezecli.pipeline import run_passes
from freezecli.recipe.schema import Recipe
from freezecli.report.data import FileRecord, Report
from freezecli.staging import publish, staged

Progress = Callable[[str], None]


def build(model: Path, source_format: Format, output: Path, recipe: Recipe, report: Report, progress: Progress) -> None:
    progress(f"loading {model}")
    job = new_job(report.command, model, source_format, recipe)
    refuse_overwriting([output, *companions(output, job.output_format)], [*job.source_files(), *recipe.input_files])
    job.source.check_mode(report.warn)
    report.before = job.source.summary()
    report.before.bytes = sum(path.stat().st_size for path in job.source_files())

    progress("finding inputs")
    inputs = _find_inputs(job)
    *attempts, last = with_fewer_free_axes(inputs) if inputs and job.needs_inputs else [inputs]
    for attempt in attempts:
        earlier = copy.deepcopy(report)
        try:
            return _produce(job, attempt, output, report, progress)
        except (UnsupportedError, VerificationError) as error:
            if not _may_be_due_to_free_axes(error, report):
                raise
            vars(report).update(vars(earlier))
            report.warn(f"some axes that seemed free were fixed: {error.message}")
    return _produce(job, last, output, report, progress)


def _produce(job: Job, inputs: Inputs | None, output: Path, report: Report, progress: Progress) -> None:
    progress(job.first_step)
    draft = job.draft(inputs, report)
    if draft:
        progress("running passes")
        run_passes(draft, job.recipe, report)
    with staged(output) as stage:
        progress(f"writing {output}")
        report.after = job.write(stage, report)
        files = [stage, *(path for path in companions(stage, job.output_format) if path.exists())]
        report.after.bytes = sum(path.stat().st_size for path in files)

        progress("verifying")
        verify_output(job, draft, inputs, stage, report)

        records = [FileRecord.of(path, job.output_format if path is stage else path.suffix[1:]) for path in files]
        publish(stage, output, companions(output, job.output_format))
    for record in records:
        record.path = str(output.with_name(Path(record.path).name))
    report.output = records[0]
    report.output.companions = records[1:]
    report.status = "written"


def _find_inputs(job: Job) -> Inputs | None:
    if not (job.needs_inputs or job.recipe.verify):
        return None
    if job.source.signature(job.methods()[0]) is None:
        raise UsageError(f"{job.source.path} has no `forward` method", "Only `freezecli freeze` takes other methods.")
    trial = Trial.of(job.source, job.methods())
    inputs = resolve_inputs(job.source, job.recipe, trial)
    if inputs is None and job.needs_inputs:
        message = f"{job.source.path} records no inputs that it accepts, and none could be guessed"
        raise UsageError(message, flags_to_add(trial.signatures["forward"]))
    return inputs


def _may_be_due_to_free_axes(error: Exception, report: Report) -> bool:
    if isinstance(error, UnsupportedError):
        return True
    worst, blame = report.verification.worst, report.verification.blame
    is_a_passes_fault = blame is not None and blame.step.startswith("pass")
    return worst is not None and worst.severity > ROUNDING_CAN_REACH and not is_a_passes_fault
