"""A job from start to finish: find inputs, write and check the file, and publish it."""

import copy
from collections.abc import Callable
from pathlib import Path

from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.digests import stamp_of
from freezecli.base.errors import UnsupportedError, UsageError, VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.ownership import is_part_of
from freezecli.base.staging import publish, staged
from freezecli.core.model import Inputs
from freezecli.core.steps import Context
from freezecli.jobs.checks.mismatches import ROUNDING_CAN_REACH
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.describing import module_records, observed_signature
from freezecli.jobs.feeding import no_real_examples, with_real_examples
from freezecli.jobs.job import Job
from freezecli.jobs.preprocessing import raw_pictures
from freezecli.jobs.settings import check_settings
from freezecli.jobs.stages import write_checked
from freezecli.jobs.tuning.search import tune
from freezecli.report.data import FileRecord, Report
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, why_no_inputs, with_fewer_free_axes
from freezecli.verify.inputs.samples import Trial

PUBLISHING = "publishing"
Progress = Callable[[str], None]
Stamp = tuple[int, ...]
# Is given the file that has passed, while those that it was made from still exist.
Look = Callable[[Staged], None]


def produce(
    job: Job, stamp: Stamp, output: Path, report: Report, progress: Progress, before_publishing: Look = lambda _: None
) -> None:
    """Run one job and publish its output. `stamp` is the model file's from before it was loaded."""
    source = job.source
    refuse_overwriting([output, *companions(output, job.output_format)], [*source.files, *job.recipe.input_files])
    check_settings(job, report)
    source.check_mode(report.warn)
    _describe_source(job, report)
    progress("finding inputs")
    inputs = _find_inputs(job, report)
    job.reclaim_memory()
    if inputs and job.records_on_inputs:
        *attempts, inputs = with_fewer_free_axes(inputs)
    else:
        attempts = []
    for attempt in attempts:
        earlier = copy.deepcopy(report)
        try:
            return _attempt(job, attempt, stamp, output, report, progress, before_publishing)
        except (UnsupportedError, VerificationError) as error:
            if isinstance(error, VerificationError) and not _may_be_due_to_free_axes(report):
                raise
            report.restore(earlier)
            report.warn(f"some axes that seemed free were fixed: {error.message}")
    return _attempt(job, inputs, stamp, output, report, progress, before_publishing)


def _describe_source(job: Job, report: Report) -> None:
    source = job.source
    assert report.source is not None
    report.modules = module_records(source, None)
    report.source.companions = [FileRecord.of(path, path.suffix[1:]) for path in source.files[1:]]
    report.before = source.summary()
    report.before.bytes = report.source.total_bytes


def _find_inputs(job: Job, report: Report) -> Inputs | None:
    recipe = job.recipe
    is_timed = job.tunes or recipe.bench or bool(recipe.gates.max_slowdown)
    is_required = job.records_on_inputs or job.quantizes or is_timed or bool(recipe.data or recipe.preprocess)
    fixes_axes = bool(recipe.inputs) and job.output_format is not Format.TORCHSCRIPT
    if not (is_required or fixes_axes or recipe.verify):
        return None
    arguments = job.source.signature(job.methods[0])
    if arguments is None:
        raise UsageError(f"{job.source.path} has no `forward` method", "Name the one to write with --method.")
    has_own_inputs = bool(recipe.inputs or recipe.input_files or recipe.data)
    has_answered = job.source.hints(job.methods[0]).is_stock and not has_own_inputs
    trial = Trial.of(job.source, job.methods, may_skip_running=has_answered or not (recipe.verify or job.tunes))
    inputs = resolve_inputs(job.source, recipe, trial)
    if inputs is not None:
        raw_pictures(recipe.preprocess, inputs.samples[0])  # a mistake is named before anybody waits
        return with_real_examples(job, inputs, trial, report)
    if job.is_lossy and recipe.verify and not recipe.data:
        raise no_real_examples(job)
    if is_required:
        raise UsageError(f"cannot run {job.source.path}: {why_no_inputs(job.source, trial)}", flags_to_add(arguments))
    return None


def _attempt(
    job: Job,
    inputs: Inputs | None,
    stamp: Stamp,
    output: Path,
    report: Report,
    progress: Progress,
    before_publishing: Look,
) -> None:
    with staged(output) as stage:
        context = Context(job.source, job.recipe, inputs, report, scratch=stage.parent, progress=progress)
        if job.tunes:
            tuned, report.tuning = tune(job.with_checks(), context, stage, progress)
            job = tuned.with_checks(not job.recipe.no_checks)
        checked = write_checked(job, context, stage, output)
        if stamp_of(job.source.files[0]) != stamp:
            # Weights are read from the file as needed, so the output and its reference may both mix two models.
            raise UsageError(f"{job.source.path} changed while it was being read", "Run again once it is complete.")
        before_publishing(checked)
        progress(f"{PUBLISHING} {output}")
        _publish(checked)


def _publish(checked: Staged) -> None:
    output = checked.output
    report = checked.report
    record = _record_of(checked)
    names = [path.name for path in checked.files]
    possible_companions = companions(output, checked.job.output_format)
    publish(checked.written.path, output, possible_companions, lambda path: is_part_of(path, output))
    for path in possible_companions:
        if path.exists() and path.name not in names:
            report.warn(f"{path} is no part of this output, and was left as it is")
    for file in [record, *record.companions]:
        file.path = str(output.with_name(Path(file.path).name))
    report.output = record
    report.status = "written"


def _record_of(checked: Staged) -> FileRecord:
    written = checked.written
    record = FileRecord.of(written.path, checked.job.output_format)
    record.companions = [FileRecord.of(path, path.suffix[1:]) for path in checked.files[1:]]
    record.conditions = [condition.text for condition in written.conditions]
    record.opset = written.opset
    record.signature = written.signature or checked.observed_signature
    if record.signature is None and checked.context.inputs is not None:
        record.signature = observed_signature(checked.context.inputs, [])
    return record


def _may_be_due_to_free_axes(report: Report) -> bool:
    worst = report.verification.worst
    blame = report.verification.blame
    if blame and blame.is_pass:
        return False
    return worst is not None and worst.severity > ROUNDING_CAN_REACH
