"""A job from start to finish: load, passes, stage, verify, publish."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.digests import stamp_of
from freezecli.base.errors import UnsupportedError, UsageError, VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.staging import publish, staged
from freezecli.core.model import Inputs
from freezecli.jobs.base import Job
from freezecli.jobs.choose import new_job, shared_source
from freezecli.jobs.gates import check_output, check_verified
from freezecli.jobs.tuning.search import tune
from freezecli.jobs.verification import ROUNDING_CAN_REACH, verify_output
from freezecli.recipe.schema import Recipe
from freezecli.report.data import FileRecord, Report
from freezecli.verify.inputs.resolve import with_fewer_free_axes

Progress = Callable[[str], None]


def build(
    model: Path,
    source_format: Format,
    output: Path,
    recipe: Recipe,
    report: Report,
    progress: Progress,
    sources: dict[Any, Any],
) -> None:
    """`sources` holds the models that earlier jobs of this command have loaded."""
    progress(f"loading {model}")
    stamp = stamp_of(model)
    job = new_job(report.command, shared_source(model, source_format, recipe, sources), recipe)
    refuse_overwriting([output, *companions(output, job.output_format)], [*job.source_files(), *recipe.input_files])
    job.check_settings(report.warn)
    job.source.check_mode(report.warn)
    assert report.source is not None
    report.source.companions = [FileRecord.of(path, path.suffix[1:]) for path in job.source_files()[1:]]
    report.before = job.source.summary()
    report.before.bytes = report.source.total_bytes
    progress("finding inputs")
    inputs = job.find_inputs()
    *attempts, last = with_fewer_free_axes(inputs) if inputs and job.keeps_axes_free else [inputs]
    for attempt in attempts:
        earlier = copy.deepcopy(report)
        try:
            return _produce(job, attempt, stamp, output, report, progress)
        except (UnsupportedError, VerificationError) as error:
            if not _may_be_due_to_free_axes(error, report):
                raise
            vars(report).update(vars(earlier))
            report.warn(f"some axes that seemed free were fixed: {error.message}")
    return _produce(job, last, stamp, output, report, progress)


def _produce(
    job: Job, inputs: Inputs | None, stamp: tuple[int, ...], output: Path, report: Report, progress: Progress
) -> None:
    with staged(output) as stage:
        if job.tunes and inputs:
            report.tuning = tune(job, inputs, stage, progress)
        job.prepare(inputs, report, progress)
        progress(f"writing {output}")
        report.after = job.write(stage, report)
        files = [stage, *(path for path in companions(stage, job.output_format) if path.exists())]
        report.after.bytes = sum(path.stat().st_size for path in files)
        check_output(job.recipe.gates, report.after, report.warn)
        progress("verifying")
        verify_output(job, inputs, stage, report)
        check_verified(job.recipe.gates, report.verification)
        if stamp_of(job.source.path) != stamp:
            # Weights are read from the file as needed, so the output and its reference may both mix two models.
            raise UsageError(f"{job.source.path} changed while it was being read", "Run again once it is complete.")
        progress(f"publishing {output}")
        records = [FileRecord.of(path, job.output_format if path is stage else path.suffix[1:]) for path in files]
        publish(stage, output, companions(output, job.output_format))
    for record in records:
        record.path = str(output.with_name(Path(record.path).name))
    report.output = records[0]
    report.output.companions = records[1:]
    report.status = "written"


def _may_be_due_to_free_axes(error: Exception, report: Report) -> bool:
    if isinstance(error, UnsupportedError):
        return True
    worst, blame = report.verification.worst, report.verification.blame
    is_a_passes_fault = blame is not None and blame.step.startswith("pass")
    return worst is not None and worst.severity > ROUNDING_CAN_REACH and not is_a_passes_fault
