"""`--baseline` and `--bench`: the staged file beside an earlier artifact, and timed beside its source."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from freezecli.base.errors import FreezeError, UsageError, VerificationError
from freezecli.base.file_formats import detect_format
from freezecli.core.model import Source
from freezecli.core.steps import Context, Written
from freezecli.jobs.choose import load_source
from freezecli.jobs.comparing.files import compare_sources
from freezecli.jobs.comparing.outputs import with_own_names
from freezecli.jobs.job import Job
from freezecli.jobs.tuning import timing
from freezecli.recipe.schema import Gates
from freezecli.report.data import Difference, Latency, Report


def review(job: Job, context: Context, written: Written, stage: Path, output: Path) -> None:
    """Raises if a gate fails. Without one, a baseline that cannot be used is only a warning."""
    recipe, report, baseline = job.recipe, context.report, None
    if recipe.baseline:
        try:
            baseline = load_source(recipe.baseline, detect_format(recipe.baseline), recipe)
            own = load_source(stage, job.output_format, recipe)
            report.baseline = compare_sources(baseline, own, recipe, context.progress, context.inputs)
        except FreezeError as error:
            if _needs_baseline(recipe.gates) or recipe.gates.max_slowdown:
                raise
            baseline = None
            report.warn(f"not compared with the baseline: {error.message}")
        else:
            for each in (report.baseline.b.file, *report.baseline.b.file.companions):
                each.path = str(output.with_name(Path(each.path).name))
            _check_difference(recipe.gates, report.baseline)
    if recipe.bench or recipe.gates.max_slowdown:
        context.progress("timing")
        _time(job, context, written, baseline)
        _check_speed(recipe.gates, report)


def _needs_baseline(gates: Gates) -> bool:
    return gates.same_signature or gates.max_size_ratio is not None


def check_gates_have_a_baseline(job: Job) -> None:
    if _needs_baseline(job.recipe.gates) and not job.recipe.baseline:
        raise UsageError("the gates same_signature and max_size_ratio need a baseline", "Add --baseline FILE.")


def _check_difference(gates: Gates, difference: Difference) -> None:
    old, new = ([*side.inputs, "->", *side.results] for side in (difference.a, difference.b))
    if gates.same_signature and old != new:
        message = f"gate same_signature failed: it was {' '.join(old)}, and is {' '.join(new)}"
        raise VerificationError(message, "If that is meant, give a new baseline.")
    ratio = difference.b.summary.bytes / difference.a.summary.bytes
    if gates.max_size_ratio is not None and ratio > gates.max_size_ratio:
        message = f"gate max_size_ratio failed: the output is {ratio:.3f} times the baseline's size"
        raise VerificationError(message, f"The limit is {gates.max_size_ratio:g}. Raise it, or give a new baseline.")


def _time(job: Job, context: Context, written: Written, baseline: Source | None) -> None:
    assert context.inputs is not None
    method, sample, device = job.methods[0], context.inputs.samples[0], job.source.device
    own = _prepared(written.open(), method, sample)
    race = timing.race(_prepared(job.source.reference(), method, sample), own, device)
    context.report.latency = latency = Latency(_milliseconds(race.before), _milliseconds(race.after), *_gain(race))
    if baseline is None:
        return
    earlier = _prepared(baseline.runner(), method, with_own_names(sample, baseline.signature(method) or []))
    try:
        earlier()
    except Exception:
        context.report.warn("the baseline was not timed, since it rejects the inputs")
        return
    race = timing.race(earlier, own, device)
    latency.baseline_milliseconds = _milliseconds(race.before)
    latency.baseline_speedup, latency.baseline_interval = _gain(race)


def _prepared(runner: Any, method: str, sample: dict[str, Any]) -> Callable[[], Any]:
    call: Callable[[], Any] = runner.prepare(method, sample)
    return call


def _milliseconds(seconds: Any) -> float:
    return round(1000 * float(statistics.median(seconds)), 4)


def _gain(race: timing.Race) -> tuple[float, list[float]]:
    return round(race.speedup, 3), [round(each, 3) for each in race.interval]


def _check_speed(gates: Gates, report: Report) -> None:
    """Against the baseline if it was timed. Only a slowdown beyond the noise fails."""
    assert report.latency is not None
    other, interval = "the baseline", report.latency.baseline_interval
    if interval is None:
        other, interval = "its source", report.latency.interval
    if gates.max_slowdown and interval[1] * gates.max_slowdown < 1:
        slowdown = 1 / max(interval[1], 1e-3)
        message = f"gate max_slowdown failed: the output takes at least {slowdown:.2f} times as long as {other}"
        raise VerificationError(message, f"The limit is {gates.max_slowdown:g}. Try --tune, or raise it.")
