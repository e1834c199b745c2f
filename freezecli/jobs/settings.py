"""Check, before any work is done, that a recipe's settings fit the job."""

from collections.abc import Iterator

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import did_you_mean, listing, matching
from freezecli.jobs.checks.own_metric import load_metric
from freezecli.jobs.job import Job
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report


def check_settings(job: Job, report: Report) -> None:
    for warning in [*_settings_without_effect(job), *job.warnings]:
        report.warn(warning)
    if job.dtype or job.quantizes:
        _check_kept_modules(job)
    check_metric(job.recipe)
    gates = job.recipe.gates
    needs_baseline = gates.same_signature or gates.max_size_ratio is not None
    if needs_baseline and not job.recipe.baseline:
        raise UsageError("the gates same_signature and max_size_ratio need a baseline", "Add --baseline FILE.")


def check_metric(recipe: Recipe) -> None:
    if recipe.gates.max_metric_drop is not None and not recipe.metric:
        raise UsageError("the gate max_metric_drop needs a metric", "Add `metric: package.module:function`.")
    if recipe.metric:
        load_metric(recipe)


def _settings_without_effect(job: Job) -> Iterator[str]:
    recipe = job.recipe
    if recipe.tune and not job.may_tune:
        yield "tune: not applied, since only `freeze` and `export-onnx` tune"
    if job.idle_passes:
        yield f"{listing(job.idle_passes)}: not applied, since this kind of file is tuned in other ways"
    if recipe.rename and job.output_format is not Format.ONNX:
        yield "rename: not applied, since only ONNX files name their inputs and outputs"
    if recipe.further_runtimes and job.output_format is not Format.ONNX:
        yield "runtime: not applied, since only ONNX files run there"
    if recipe.quantize and not job.quantizes:
        yield "quantize: not applied, since only ONNX files are quantized"
    if recipe.method and not job.records_on_inputs:
        yield "method: not applied, since `freeze` keeps `forward` and whatever --preserve names"


def _check_kept_modules(job: Job) -> None:
    source = job.source
    paths = [path for path in source.module_classes() if path]
    for pattern in job.recipe.keep_float32:
        if not matching(pattern, paths):
            hint = f"{did_you_mean(pattern, paths)}`freezecli inspect {source.path}` lists them all."
            raise UsageError(f"{source.path} has no module '{pattern}' to keep in float32", hint)
