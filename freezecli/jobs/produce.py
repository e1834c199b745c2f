"""A job from start to finish: find inputs, run the steps, stage, verify, publish."""

import copy
import dataclasses
from collections.abc import Callable
from pathlib import Path

from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.digests import stamp_of
from freezecli.base.errors import UnsupportedError, UsageError, VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.names import did_you_mean, listing, matching
from freezecli.base.ownership import is_part_of
from freezecli.base.staging import publish, staged
from freezecli.core.model import Inputs
from freezecli.core.safeguards import SafeguardsNeeded
from freezecli.core.steps import Context, Written
from freezecli.jobs.checks.baseline import check_gates_have_a_baseline, review
from freezecli.jobs.checks.equivalence import ROUNDING_CAN_REACH, is_needed_to_verify, verify_output
from freezecli.jobs.checks.gates import check_output, check_verified
from freezecli.jobs.describing import module_records
from freezecli.jobs.job import Job, run_steps
from freezecli.jobs.tuning.search import tune
from freezecli.recipe.pass_table import PRECISION_PASS
from freezecli.report.data import FileRecord, Report, Signature
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, why_no_inputs, with_fewer_free_axes
from freezecli.verify.inputs.samples import Trial

Progress = Callable[[str], None]
Stamp = tuple[int, ...]


def produce(job: Job, stamp: Stamp, output: Path, report: Report, progress: Progress) -> None:
    """Run one job and publish its output. `stamp` is the model file's from before it was loaded."""
    source = job.source
    refuse_overwriting([output, *companions(output, job.output_format)], [*source.files, *job.recipe.input_files])
    _check_settings(job, report)
    check_gates_have_a_baseline(job)
    source.check_mode(report.warn)
    report.modules = module_records(source, None)
    assert report.source is not None
    report.source.companions = [FileRecord.of(path, path.suffix[1:]) for path in source.files[1:]]
    report.before = source.summary()
    report.before.bytes = report.source.total_bytes
    progress("finding inputs")
    inputs = _find_inputs(job)
    job.reclaim_memory()
    *attempts, last = with_fewer_free_axes(inputs) if inputs and job.records_on_inputs else [inputs]
    for attempt in attempts:
        earlier = copy.deepcopy(report)
        try:
            return _attempt(job, attempt, stamp, output, report, progress)
        except (UnsupportedError, VerificationError) as error:
            if isinstance(error, VerificationError) and not _may_be_due_to_free_axes(report):
                raise
            vars(report).update(vars(earlier))
            report.warn(f"some axes that seemed free were fixed: {error.message}")
    return _attempt(job, last, stamp, output, report, progress)


def _check_settings(job: Job, report: Report) -> None:
    if job.recipe.tune and not job.may_tune:
        report.warn("tune: not applied, since only `freeze` and `export-onnx` tune")
    if job.idle_passes:
        report.warn(f"{listing(job.idle_passes)}: not applied, since this kind of file is tuned in other ways")
    if job.recipe.rename and job.output_format is not Format.ONNX:
        report.warn("rename: not applied, since only ONNX files name their inputs and outputs")
    if job.recipe.quantize and not job.quantizes:
        report.warn("quantize: not applied, since only ONNX files are quantized")
    if job.recipe.method and not job.records_on_inputs:
        report.warn("method: not applied, since `freeze` keeps `forward` and whatever --preserve names")
    for warning in job.warnings:
        report.warn(warning)
    if not (job.dtype or job.quantizes):
        return
    paths = [path for path in job.source.module_classes() if path]
    for pattern in job.recipe.keep_float32:
        if not matching(pattern, paths):
            hint = f"{did_you_mean(pattern, paths)}`freezecli inspect {job.source.path}` lists them all."
            raise UsageError(f"{job.source.path} has no module '{pattern}' to keep in float32", hint)


def _find_inputs(job: Job) -> Inputs | None:
    is_required = (
        job.records_on_inputs or job.tunes or job.quantizes or job.recipe.bench or bool(job.recipe.gates.max_slowdown)
    )
    if not (is_required or job.recipe.verify):
        return None
    arguments = job.source.signature(job.methods[0])
    if arguments is None:
        raise UsageError(f"{job.source.path} has no `forward` method", "Name the one to write with --method.")
    trial = Trial.of(job.source, job.methods, may_skip_running=not (job.recipe.verify or job.tunes))
    inputs = resolve_inputs(job.source, job.recipe, trial)
    if inputs is None and is_required:
        raise UsageError(f"cannot run {job.source.path}: {why_no_inputs(job.source, trial)}", flags_to_add(arguments))
    return inputs


def _attempt(job: Job, inputs: Inputs | None, stamp: Stamp, output: Path, report: Report, progress: Progress) -> None:
    with staged(output) as stage:
        context = Context(job.source, job.recipe, inputs, report, scratch=stage.parent, progress=progress)
        if job.tunes:
            tuned, report.tuning = tune(job.with_checks(), context, stage, progress)
            job = tuned.with_checks(not job.recipe.no_checks)
        earlier = copy.deepcopy(report)
        while True:
            try:
                written, observed = _write_and_verify(job, context, stage, output)
                break
            except SafeguardsNeeded as needed:
                context = dataclasses.replace(context, safeguards=[*context.safeguards, *needed.safeguards])
                vars(report).update(vars(copy.deepcopy(earlier)))
        if job.quantizes:
            from freezecli.jobs.quantizing.stage import write_quantized  # only this job needs ONNX's libraries

            written = write_quantized(job, context, stage, written)
        others = [path for path in companions(stage, job.output_format) if path.exists()]
        report.after = written.summary
        report.after.bytes = sum(path.stat().st_size for path in [stage, *others])
        check_output(job.recipe.gates, report.after, report.warn)
        check_verified(job.recipe.gates, report.verification)
        report.modules = module_records(job.source, written.weight_bytes)
        review(job, context, written, stage, output)
        if stamp_of(job.source.files[0]) != stamp:
            # Weights are read from the file as needed, so the output and its reference may both mix two models.
            raise UsageError(f"{job.source.path} changed while it was being read", "Run again once it is complete.")
        progress(f"publishing {output}")
        record = FileRecord.of(stage, job.output_format)
        record.companions = [FileRecord.of(path, path.suffix[1:]) for path in others]
        record.conditions = [condition.text for condition in written.conditions]
        record.opset, record.signature = written.opset, written.signature or observed
        publish(stage, output, companions(output, job.output_format), lambda path: is_part_of(path, output))
    for path in companions(output, job.output_format):
        if path.exists() and path.name not in [each.name for each in others]:
            report.warn(f"{path} is no part of this output, and was left as it is")
    for each in [record, *record.companions]:
        each.path = str(output.with_name(Path(each.path).name))
    report.output, report.status = record, "written"


def _write_and_verify(job: Job, context: Context, stage: Path, output: Path) -> tuple[Written, Signature | None]:
    report = context.report
    drafts = run_steps(job.steps(), context, context.progress)
    if any(each.name == PRECISION_PASS and not each.nodes_changed for each in report.passes):
        report.warn(f"--dtype {job.dtype} changed nothing: no convolution or matrix product is in another dtype")
    context.progress(f"writing {output}")
    written = drafts[-1].write(stage, report.warn)
    in_torch = drafts[0] if is_needed_to_verify(job, drafts[0]) else None
    del drafts
    job.reclaim_memory()
    report.after = written.summary
    context.progress("verifying the file without quantization" if job.quantizes else "verifying")
    return written, verify_output(job, context, written, in_torch)


def _may_be_due_to_free_axes(report: Report) -> bool:
    worst, blame = report.verification.worst, report.verification.blame
    if blame and blame.is_pass:
        return False
    return worst is not None and worst.severity > ROUNDING_CAN_REACH
