"""The charts of one job. In each, what matters most comes first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from freezecli.base.names import counted
from freezecli.report import phrases
from freezecli.report.content.blocks import Bar, Chart, Tone
from freezecli.report.content.evidence import NOTICEABLE_SLOWDOWN, slowdown_of
from freezecli.report.data import LayerError, Report

# A layer's bar is logarithmic, over this many powers of ten up to the largest.
DECADES = 4
MIDDLE = 50.0
# The speed chart reaches at least from half to twice, so that noise looks as small as it is.
LEAST_REACH = 2.0
SMALLEST_RATIO = 1e-3


def output_errors(job: Report) -> Chart:
    bars = []
    for output in sorted(job.verification.outputs, key=lambda output: -output.severity):
        tone: Tone | None = "bad" if output.severity > 1 else None
        bars.append(Bar(output.name, phrases.error_of(output), 100 * min(output.severity, 1), tone=tone))
    subject = "the file"
    if job.quantization and not job.verification.dtype:
        subject = "the file before quantizing"
    note = f"{subject} against the source, in {counted(job.verification.calls, 'call')}"
    return Chart("Error of each output", note, "a full bar is the limit", bars)


def layer_errors(job: Report) -> Chart:
    marks = _marks(job)
    largest = max(map(_own_error, job.layer_errors), default=0.0)
    blamed = _blamed(job)

    def importance(layer: LayerError) -> tuple[bool, bool, float]:
        return layer.module in blamed, layer.module in marks, _own_error(layer)

    bars = []
    for layer in sorted(job.layer_errors, key=importance, reverse=True):
        own = _own_error(layer)
        if not own and layer.module not in marks:
            continue
        tone: Tone | None = None
        if layer.module in marks:
            tone = "bad" if layer.module in blamed else "unsure"
        length = max(100 * (1 + math.log10(own / largest) / DECADES), 0) if own else 0
        name = layer.module or "the top module"
        bars.append(Bar(name, f"{own:.1e}", length, tone=tone, mark=marks.get(layer.module, "")))
    return Chart("Error by layer", _meaning_of_layer_errors(job), "logarithmic", bars)


def _own_error(layer: LayerError) -> float:
    return layer.error if layer.own_error is None else layer.own_error


def _blamed(job: Report) -> list[str]:
    blame = job.verification.blame
    if blame and blame.module is not None:
        return [blame.module]
    return job.quantization.blamed if job.quantization else []


def _marks(job: Report) -> dict[str, str]:
    marks = {}
    if job.quantization:
        marks = {layer.module or layer.weight: f"widened to {layer.form}" for layer in job.quantization.wider}
    return marks | dict.fromkeys(_blamed(job), "blamed")


def _meaning_of_layer_errors(job: Report) -> str:
    if job.verification.blame:
        return f"what each adds to the relative error, against the model before {job.verification.blame.step}"
    if job.quantization and job.quantization.layers:
        return "each layer alone in its narrowest form, relative to its result in float"
    return "what each adds to the relative error, against the model before the cast"


@dataclass(frozen=True)
class _Race:
    label: str
    text: str
    speedup: float
    interval: Sequence[float]


def speedups(job: Report) -> Chart:
    races = _races(job)
    ratios = [ratio for race in races for ratio in (race.speedup, *race.interval)]
    reach = max(abs(math.log(max(ratio, SMALLEST_RATIO))) for ratio in [LEAST_REACH, *ratios])

    def place(ratio: float) -> float:
        return MIDDLE * (1 + math.log(max(ratio, SMALLEST_RATIO)) / reach)

    bars = []
    for race in races:
        start, end = sorted([MIDDLE, place(race.speedup)])
        interval = None
        tone: Tone | None = None
        if race.interval:
            low, high = race.interval
            interval = (place(low), place(high))
            if high < 1 or low > 1:
                tone = "good" if low > 1 else "bad"
        bars.append(Bar(race.label, race.text, end, start, interval, tone))
    scale = "slower to the left of the line, faster to the right; a whisker is the noise"
    return Chart("Speed", "each row is a race of its own", scale, bars, axis=MIDDLE)


def _races(job: Report) -> list[_Race]:
    races = []

    def add(label: str, other: str, speedup: float | None, interval: Sequence[float] | None) -> None:
        if speedup and interval:
            races.append(_Race(label, phrases.speed(speedup, interval, other), speedup, interval))

    if latency := job.latency:
        add("against the source", "the source", latency.speedup, latency.interval)
        add("against the baseline", "the baseline", latency.baseline_speedup, latency.baseline_interval)
    if job.quantization and (slowdown := slowdown_of(job.quantization)):
        races.append(_Race("against the float file", _quantized_speed(slowdown), 1 / slowdown, ()))
    if job.tuning:
        for candidate in job.tuning.candidates:
            decision = "kept" if candidate.kept else "dropped"
            add(f"{' + '.join(candidate.passes)} ({decision})", "without", candidate.speedup, candidate.interval)
    return races


def _quantized_speed(slowdown: float) -> str:
    relation = "about as fast as"
    if slowdown > NOTICEABLE_SLOWDOWN:
        relation = "slower than"
    elif slowdown < 1 / NOTICEABLE_SLOWDOWN:
        relation = "faster than"
    return f"{1 / slowdown:.2f}x, {relation} the float file"


def step_times(job: Report) -> Chart:
    longest = max((step.seconds for step in job.steps), default=0.0)
    bars = []
    for step in job.steps:
        if step.seconds:
            bars.append(Bar(step.name, f"{phrases.rounded(step.seconds)} s", 100 * step.seconds / longest))
    return Chart("Time of each step", "in the order in which they ran", "a full bar is the longest", bars)
