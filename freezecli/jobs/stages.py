"""Run a job's steps, write its file, and check it. Quantizing and --preprocess are further stages of that shape."""

import copy
import dataclasses
from pathlib import Path

from freezecli.base.file_formats import Format
from freezecli.core.steps import Context, Draft
from freezecli.jobs.checks.equivalence import needs_draft_in_torch
from freezecli.jobs.checks.running import SafeguardsNeeded, run_checks
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.checks.table import Subject
from freezecli.jobs.describing import module_records, onnxruntime_record
from freezecli.jobs.job import Job, run_steps
from freezecli.jobs.preprocessing import write_preprocessing
from freezecli.recipe.pass_table import PRECISION_PASS


def write_checked(job: Job, context: Context, path: Path, output: Path) -> Staged:
    """Write the file that is to become `output` to `path`. Raises if a check fails."""
    earlier = copy.deepcopy(context.report)
    while True:
        try:
            return _run_stages(job, context, path, output)
        except SafeguardsNeeded as needed:
            context = dataclasses.replace(context, safeguards=[*context.safeguards, *needed.safeguards])
            context.report.restore(earlier)


def _run_stages(job: Job, context: Context, path: Path, output: Path) -> Staged:
    if job.recipe.preprocess:
        normalized_path = context.scratch / ".normalized" / path.name
        normalized_path.parent.mkdir(exist_ok=True)
        staged = write_preprocessing(_verified(job, context, normalized_path, output), path)
        _describe(staged)
    else:
        staged = _verified(job, context, path, output)
    run_checks(Subject.FINAL, staged)
    return staged


def _verified(job: Job, context: Context, path: Path, output: Path) -> Staged:
    if job.quantizes:
        return _quantized(job, context, path, output)
    staged = _finish(job, context, _drafts(job, context), path, output)
    if job.recipe.preprocess:
        staged.finished = staged.draft
    _check_unquantized(staged)
    return staged


def _quantized(job: Job, context: Context, path: Path, output: Path) -> Staged:
    from freezecli.jobs.quantizing.stage import copy_of, write_quantized  # only this job needs ONNX's libraries

    *earlier_drafts, draft = _drafts(job, context)
    float_path = context.scratch / ".unquantized" / path.name
    float_path.parent.mkdir(exist_ok=True)
    unquantized = _finish(job, context, [*earlier_drafts, copy_of(draft)], float_path, output)
    del earlier_drafts
    _check_unquantized(unquantized)
    return write_quantized(draft, unquantized, path, _check_quantized)


def _check_unquantized(staged: Staged) -> None:
    try:
        run_checks(Subject.UNQUANTIZED, staged)
    finally:
        if staged.job.output_format is Format.ONNX:
            staged.report.runtimes.insert(0, onnxruntime_record(staged.report.verification))


def _check_quantized(staged: Staged) -> None:
    _describe(staged)
    run_checks(Subject.QUANTIZED, staged)


def _drafts(job: Job, context: Context) -> list[Draft]:
    report = context.report
    drafts = run_steps(job.main_steps(), context, context.progress)
    if any(record.name == PRECISION_PASS and not record.nodes_changed for record in report.passes):
        report.warn(f"--dtype {job.dtype} changed nothing: no convolution or matrix product is in another dtype")
    return drafts


def _finish(job: Job, context: Context, drafts: list[Draft], path: Path, output: Path) -> Staged:
    """`drafts` are the last of each level."""
    draft = run_steps(job.finishing_steps(), context, context.progress, start=drafts[-1])[-1]
    context.progress(f"writing {output}")
    staged = Staged(job, context, draft.write(path), output, draft)
    if needs_draft_in_torch(job, drafts[0]):
        staged.draft_in_torch = drafts[0]
    _describe(staged)
    return staged


def _describe(staged: Staged) -> None:
    report = staged.report
    report.after = staged.written.summary
    report.after.bytes = staged.total_bytes
    report.modules = module_records(staged.job.source, staged.written.weight_bytes)
