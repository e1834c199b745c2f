"""`--bench`: time the staged file beside its source and its baseline. Only a gate makes a finding of that."""

from collections.abc import Callable

from freezecli.base.errors import VerificationError, is_out_of_memory
from freezecli.core.findings import Finding
from freezecli.core.model import Sample, Source
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.comparing.outputs import with_own_names
from freezecli.jobs.tuning import timing
from freezecli.recipe.runtime_table import ONNXRUNTIME
from freezecli.report.data import Latency


def check_speed(staged: Staged) -> Finding | None:
    latency = _time(staged)
    staged.report.latency = latency
    for record in staged.report.runtimes:
        if record.name == ONNXRUNTIME:
            record.milliseconds = latency.output_milliseconds
    limit = staged.job.recipe.gates.max_slowdown
    if limit is None:
        return None
    return _judge(latency, limit)


def _time(staged: Staged) -> Latency:
    job = staged.job
    assert staged.context.inputs is not None
    method = job.methods[0]
    sample = staged.context.inputs.samples[0]
    own = staged.open().prepare(method, sample)
    race = timing.race(job.source.reference().prepare(method, staged.for_source(sample)), own, job.source.device)
    latency = Latency(
        timing.milliseconds(race.before), timing.milliseconds(race.after), race.shown_speedup, race.shown_interval
    )
    if staged.baseline is None:
        return latency
    earlier = _call_if_accepted(staged.baseline, method, sample)
    if earlier is None:
        staged.report.warn("the baseline was not timed, since it rejects the inputs")
        return latency
    race = timing.race(earlier, own, job.source.device)
    latency.baseline_milliseconds = timing.milliseconds(race.before)
    latency.baseline_speedup = race.shown_speedup
    latency.baseline_interval = race.shown_interval
    return latency


def _call_if_accepted(baseline: Source, method: str, sample: Sample) -> Callable[[], object] | None:
    call = baseline.runner().prepare(method, with_own_names(sample, baseline.signature(method) or []))
    try:
        call()
    except Exception as error:  # a file rejects an input with whatever its runtime raises
        if is_out_of_memory(error):
            raise
        return None
    return call


def _judge(latency: Latency, limit: float) -> Finding:
    """Against the baseline if it was timed. Only a slowdown beyond the noise fails."""
    if latency.baseline_interval is None:
        other = "its source"
        _, best_speedup = latency.interval
    else:
        other = "the baseline"
        _, best_speedup = latency.baseline_interval
    if best_speedup * limit >= 1:
        return Finding.passed()
    slowdown = 1 / max(best_speedup, 1e-3)
    message = f"gate max_slowdown failed: the output takes at least {slowdown:.2f} times as long as {other}"
    return Finding.failed(VerificationError(message, f"The limit is {limit:g}. Try --tune, or raise it."))
