"""What a reviewer asks first of a file, in a few lines each."""

import collections
import re

from rich.filesize import decimal

from freezecli.base.names import counted, listing
from freezecli.report import phrases
from freezecli.report.content.alerts import has_same_signature
from freezecli.report.content.blocks import Answer
from freezecli.report.content.evidence import figures, slowdown_of
from freezecli.report.data import Fate, Report, Signature, WeightChange, Weights

FATES: tuple[Fate, ...] = ("preserved", "kept", "folded", "removed")
MOST_NAMES = 3


def answers_of(job: Report) -> list[Answer]:
    signature = (job.output and job.output.signature) or Signature()
    answers = [
        Answer("inputs", phrases.without_repeats(map(phrases.tensor_text, signature.inputs))),
        Answer("outputs", phrases.without_repeats(map(phrases.tensor_text, signature.outputs))),
        Answer("conditions", _conditions(job), most=3),
        Answer("weights", _weights(job)),
        Answer("made with", _made_with(job)),
        Answer("functions", _functions(job)),
        Answer("baseline", _baseline(job)),
        Answer("speed", _speed(job)),
        Answer("quantized", _quantization(job)),
        Answer("left wider", _left_wider(job)),
        Answer("in float", _left_in_float(job), most=2),
        Answer("attributes", _fates(job)),
        Answer("preserved", _preserved(job)),
        Answer("kept", _kept(job), most=2),
    ]
    return [answer for answer in answers if answer.lines]


def _conditions(job: Report) -> list[str]:
    """Axes that must agree are no news, and go last."""
    if job.output is None:
        return []
    texts = phrases.without_repeats(job.output.conditions)
    return sorted(texts, key=lambda text: bool(re.match(r"\S+\.shape\[\d+\] == ", text)))


def _weights(job: Report) -> list[str]:
    record = job.weights
    if record is None or job.part is not None:
        return []
    if record.kind == "random":
        return ["as the model's code makes them, by --weights random"]
    place = str(record.path) if record.key == "." else f"'{record.key}' in {record.path}"
    if record.kind == "module":
        return [f"the pickled module {place}"]
    return [place]


def _made_with(job: Report) -> list[str]:
    if job.output is None or job.part is not None:
        return []
    names = ["freezecli", "torch"]
    opset = ""
    if job.output.opset:
        names += ["onnx", "onnxruntime", "onnxruntime-gpu"]
        opset = f"opset {job.output.opset}; "
    return [opset + ", ".join(f"{name} {job.versions[name]}" for name in names if name in job.versions)]


def _functions(job: Report) -> list[str]:
    return [
        f"{function.name}: {counted(function.calls, 'call')} ({function.variant_reason or function.domain})"
        for function in job.functions
    ]


def _baseline(job: Report) -> list[str]:
    difference = job.baseline
    if difference is None:
        return []
    old = difference.a.summary
    new = difference.b.summary
    signature = "the same signature" if has_same_signature(difference) else "another signature"
    sizes = f"{decimal(old.bytes)} -> {decimal(new.bytes)}, {old.nodes:,} -> {new.nodes:,} nodes"
    lines = [f"{difference.a.file.path}: {signature}; {sizes}", f"weights: {_weight_counts(difference.weights)}"]
    if difference.outputs.status != "failed":  # that is an alert
        lines.append(f"outputs {phrases.SAMENESS[difference.outputs.status]}: {figures(difference.outputs)}")
    return lines


def _weight_counts(weights: Weights) -> str:
    counts = {"equal": weights.equal, "gone": len(weights.only_in_a), "new": len(weights.only_in_b)}
    parts = [f"{count} {state}" for state, count in counts.items() if count]
    changed = f"{len(weights.changed)} changed"
    if weights.changed:
        changed += ": " + listing([_with_its_change(change) for change in weights.changed], MOST_NAMES)
    return "; ".join([changed, *parts])


def _with_its_change(change: WeightChange) -> str:
    if change.relative_change is None:
        return f"{change.name} ({change.note})" if change.note else change.name
    return f"{change.name} ({phrases.percent(change.relative_change)})"


def _speed(job: Report) -> list[str]:
    """Each ratio is of one race. Times from two races say nothing about each other, so there is only one."""
    latency = job.latency
    if latency is None:
        return []
    against_source = phrases.speed(latency.speedup, latency.interval, "the source")
    lines = [f"{phrases.rounded(latency.output_milliseconds)} ms a call: {against_source}"]
    if latency.baseline_speedup and latency.baseline_interval:
        lines.append(phrases.speed(latency.baseline_speedup, latency.baseline_interval, "the baseline"))
    return lines


def _quantization(job: Report) -> list[str]:
    record = job.quantization
    if record is None or not (record.bytes and record.float_bytes):
        return []
    size = f"{record.bytes / record.float_bytes:.2f} of the float file's size"
    if slowdown := slowdown_of(record):
        times = f"{phrases.rounded(record.float_milliseconds or 0)} -> {phrases.rounded(record.milliseconds or 0)} ms"
        size += f"; {times}, {1 / slowdown:.2f}x"
        if record.timed_on:
            size += f", for {record.timed_on}"
    lines = [size, "; ".join(f"{counted(count, 'layer')} {form}" for form, count in record.layers.items())]
    if record.probes:
        lines.append(f"also run in {counted(record.probes, 'call')} at other sizes or with padding")
    return lines


def _left_wider(job: Report) -> list[str]:
    if job.quantization is None or not job.quantization.wider:
        return []
    worst_first = sorted(job.quantization.wider, key=lambda layer: -layer.harm)
    return [listing([layer.module or layer.weight for layer in worst_first], MOST_NAMES)]


def _left_in_float(job: Report) -> list[str]:
    if job.quantization is None:
        return []
    rows = phrases.with_layers_joined((left.weight, left.reason) for left in job.quantization.left_in_float)
    return [": ".join(row) for row in rows]


def _fates(job: Report) -> list[str]:
    counts = collections.Counter(attribute.fate for attribute in job.attributes)
    if not counts:
        return []
    return [", ".join(f"{counts[fate]} {fate}" for fate in FATES if counts[fate])]


def _preserved(job: Report) -> list[str]:
    names = [attribute.name for attribute in job.attributes if attribute.fate == "preserved"]
    if not names:
        return []
    return [listing(names, MOST_NAMES)]


def _kept(job: Report) -> list[str]:
    kept = [(attribute.name, attribute.reason) for attribute in job.attributes if attribute.fate == "kept"]
    return [": ".join(row) for row in phrases.with_layers_joined(kept)]
