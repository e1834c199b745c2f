"""The sentences and rows that the terminal and Markdown views share."""

import collections
import math
import re
from collections.abc import Iterable, Iterator

from rich.filesize import decimal

from freezecli.base.names import counted, listing
from freezecli.report.data import (
    AttributeRecord,
    Candidate,
    Difference,
    Fate,
    OutputRecord,
    Quantization,
    Report,
    RuntimeRecord,
    Signature,
    TensorRecord,
    Verification,
)

FATES: tuple[Fate, ...] = ("preserved", "kept", "folded", "removed")
NOTICEABLE_SLOWDOWN = 1.02
SAMENESS = {"passed": "SAME", "failed": "DIFFERENT", "skipped": "NOT COMPARED"}
VERDICTS = {"passed": "VERIFIED", "failed": "FAILED", "skipped": "NOT VERIFIED"}


def rounded(amount: float) -> str:
    """Three digits, or the whole number where it has more."""
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def headline(report: Report) -> str:
    source = report.source.path if report.source else "no model"
    if report.targets:
        states = collections.Counter(target.status.replace("_", " ") for target in report.targets)
        return f"{report.command}: {', '.join(f'{count} {state}' for state, count in states.items())}"
    if report.output is None:
        return f"{report.command} {source}: nothing written"
    others = [file.path for file in report.output.companions]
    written = " + ".join([report.output.path, *(others if len(others) < 3 else [f"{len(others)} files beside it"])])
    return f"{report.command} {source} -> {written}"


def totals(report: Report) -> list[tuple[str, str, str]]:
    before, after = report.before, report.after
    if before is None or after is None:
        return []
    return [
        ("size", decimal(before.bytes), decimal(after.bytes)),
        ("nodes", f"{before.nodes:,}", f"{after.nodes:,}"),
        ("parameters", f"{before.parameters:,}", f"{after.parameters:,}"),
    ]


def changed_operators(report: Report) -> list[tuple[str, int, int]]:
    """Operators whose counts changed, the largest change first."""
    if report.before is None or report.after is None:
        return []
    before, after = report.before.operators, report.after.operators
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in sorted(before | after)]
    return sorted((row for row in rows if row[1] != row[2]), key=lambda row: -abs(row[1] - row[2]))


def operator_table(report: Report) -> tuple[list[str], list[tuple[str, ...]]]:
    """torch's operators and ONNX's have nothing in common, so a translation shows only the file's own."""
    if report.after and report.source and report.output and report.output.format == "onnx" != report.source.format:
        counts = collections.Counter(report.after.operators).most_common()
        return ["operator", "count"], [(name, f"{count:,}") for name, count in counts]
    return ["operator", "before", "after"], [(name, f"{a:,}", f"{b:,}") for name, a, b in changed_operators(report)]


def signature(report: Report) -> tuple[list[str], list[str]]:
    """The inputs and the outputs."""
    found = (report.output and report.output.signature) or Signature()
    inputs, outputs = (_without_repeats(list(map(_tensor_text, side))) for side in (found.inputs, found.outputs))
    return inputs, outputs


def _tensor_text(tensor: TensorRecord) -> str:
    sizes = (
        "" if tensor.shape is None else f"[{', '.join('?' if size is None else str(size) for size in tensor.shape)}]"
    )
    return f"{tensor.name}: {tensor.dtype}{sizes}"


def weights(report: Report) -> list[str]:
    record = report.weights
    if record is None:
        return []
    if record.kind == "random":
        return ["as the model's code makes them, by --weights random"]
    place = str(record.path) if record.key == "." else f"'{record.key}' in {record.path}"
    return [f"the pickled module {place}" if record.kind == "module" else place]


def made_with(report: Report) -> str:
    opset = report.output.opset if report.output else None
    names = ["freezecli", "torch", *(["onnx", "onnxruntime", "onnxruntime-gpu"] if opset else [])]
    versions = ", ".join(f"{name} {report.versions[name]}" for name in names if name in report.versions)
    return f"opset {opset}; {versions}" if opset else versions


def functions(report: Report) -> list[str]:
    return [
        f"{each.name}: {counted(each.calls, 'call')} ({each.variant_reason or each.domain})"
        for each in report.functions
    ]


def baseline(report: Report) -> list[str]:
    if (difference := report.baseline) is None:
        return []
    old, new, weights = difference.a, difference.b, difference.weights
    is_same = (old.inputs, old.results) == (new.inputs, new.results)
    sizes = f"{decimal(old.summary.bytes)} -> {decimal(new.summary.bytes)}"
    sizes += f", {old.summary.nodes:,} -> {new.summary.nodes:,} nodes"
    changed = listing([each.name for each in weights.changed], 3)
    counts = {"equal": weights.equal, "gone": len(weights.only_in_a), "new": len(weights.only_in_b)}
    parts = [f"{len(weights.changed)} changed" + (f" ({changed})" if changed else "")]
    parts += [f"{count} {state}" for state, count in counts.items() if count]
    return [
        f"{old.file.path}: {'the same signature' if is_same else 'ANOTHER SIGNATURE'}; {sizes}",
        f"weights: {', '.join(parts)}",
        f"outputs {SAMENESS[difference.outputs.status]}: {figures(difference.outputs)}",
    ]


def latency(report: Report) -> list[str]:
    if (own := report.latency) is None:
        return []
    races = [("the source", own.source_milliseconds, own.speedup, own.interval)]
    if own.baseline_milliseconds and own.baseline_speedup and own.baseline_interval:
        races.append(("the baseline", own.baseline_milliseconds, own.baseline_speedup, own.baseline_interval))
    return [
        f"{rounded(own.output_milliseconds)} ms, {other} {rounded(time)} ms: {speedup:.2f}x ({low:.2f} to {high:.2f})"
        for other, time, speedup, (low, high) in races
    ]


def runtimes(records: list[RuntimeRecord]) -> list[str]:
    """A line for each, unless the verdict says it all."""
    if all(record.name == "onnxruntime" for record in records):
        return []
    return [f"{record.name} {record.version}".strip() + f": {_in_runtime(record)}" for record in records]


def _in_runtime(record: RuntimeRecord) -> str:
    if record.status == "passed" and record.worst:
        parts = [_error_of(record.worst)]
    else:
        parts = [f"{record.status.replace('_', ' ')}: {record.reason}"]
    cosines = [output.cosine for output in record.metrics if output.cosine is not None]
    if cosines:
        parts.append(f"lossy: cosine {min(cosines):.4f}")
    if record.milliseconds is not None:
        parts.append(f"{rounded(record.milliseconds)} ms")
    if record.swaps:
        parts.append(f"writes {listing(record.swaps, 3)}")
    if record.name != "onnxruntime" and record.operators and record.operators.unchecked:
        parts.append(f"not checked alone: {listing(record.operators.unchecked, 2)}")
    return "; ".join(parts)


def with_layers_joined(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """One row for those that differ only in the numbers in their first column's path, as `blocks.N.fc (x12)`."""
    groups = collections.defaultdict(list)
    for name, *rest in rows:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "N", name), *rest].append(name)
    return [(f"{key[0]} (x{len(own)})" if len(own) > 1 else own[0], *key[1:]) for key, own in groups.items()]


def cut(lines: list[str], most: int, rest: str) -> list[str]:
    """`rest` says where the others are."""
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most} more; {rest}"]


def attributes_by_fate(report: Report) -> dict[Fate, list[AttributeRecord]]:
    groups = {fate: [record for record in report.attributes if record.fate == fate] for fate in FATES}
    return {fate: records for fate, records in groups.items() if records}


def figures(verification: Verification) -> str:
    """The figures behind the verdict, or the reason where they do not explain it."""
    worst = verification.worst
    if worst and (verification.status == "passed" or worst.severity > 1):
        return f"{_error_of(worst)}, in '{worst.name}'"
    return verification.reason or "the job stopped before verification"


def verdict_lines(report: Report) -> list[str]:
    """The figures behind the verdict, with the runtimes that it does not speak of, and then how it is known."""
    first, *others = _verdict_lines(report)
    not_run = [record.name for record in report.runtimes if record.status == "not_run"]
    if not_run and report.verification.status == "passed":
        first += f"; NOT RUN in {listing(not_run)}"
    return [first, *others]


def _verdict_lines(report: Report) -> list[str]:
    """A lossy file's metric comes first."""
    verification = report.verification
    record = report.quantization
    if record is None or not record.outputs:
        return [figures(verification), *_own_metric(report), *evidence(verification)]
    lines = [_loss(record), f"measured on {record.measured_on}"]
    if record.examples.calibration:
        lines[-1] += f"; {record.examples.calibration} others calibrated"
    lines += _own_metric(report)
    if verification.status != "passed":
        lines.insert(0, figures(verification))
    if exact := verification.worst:
        subject = "element by element" if verification.dtype else "without quantization"
        lines.append(f"{subject}: {_error_of(exact)}, in '{exact.name}'")
    return [*lines, *evidence(verification)]


def _own_metric(report: Report) -> list[str]:
    if report.metric is None:
        return []
    return [f"{report.metric.name}: {report.metric.output:.6g}, and the source has {report.metric.source:.6g}"]


def _loss(record: Quantization) -> str:
    worst = max(record.outputs, key=lambda output: (output.error or 0.0, -output.closeness))
    metrics = {"error": worst.error, "cosine": worst.cosine}
    if worst.is_scores or worst.cosine is None or record.gates.keys() & {"min_top1", "max_kl"}:
        metrics |= {"top-1": worst.top1, "KL": worst.kl}
    shown = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items() if value is not None and value < 1e6)
    gates = ", ".join(f"{gate} {limit:g}" for gate, limit in record.gates.items())
    line = f"lossy: {shown}, in '{worst.name}', on {counted(record.examples.held_out, 'example')} ({gates})"
    slowdown = (record.milliseconds or 0) / (record.float_milliseconds or math.inf)
    if slowdown > NOTICEABLE_SLOWDOWN:
        line += f"; {slowdown:.2f}x slower than the float file"
    return line


def quantization(report: Report) -> list[str]:
    record = report.quantization
    if record is None or not (
        record.bytes and record.float_bytes and record.milliseconds and record.float_milliseconds
    ):
        return []
    times = f"{rounded(record.float_milliseconds)} -> {rounded(record.milliseconds)} ms"
    speed = f"{times}, {record.float_milliseconds / record.milliseconds:.2f}x"
    return [
        f"{record.bytes / record.float_bytes:.2f} of the float file's size; {speed}",
        "; ".join(f"{counted(count, 'layer')} {form}" for form, count in record.layers.items()),
        *([f"also run in {counted(record.probes, 'call')} at other sizes or with padding"] if record.probes else []),
    ]


def left_in_float(report: Report) -> list[str]:
    weights = report.quantization.left_in_float if report.quantization else []
    return list(map(": ".join, with_layers_joined((left.weight, left.reason) for left in weights)))


def _error_of(output: OutputRecord) -> str:
    return output.mismatch or f"worst error {output.error:.1e} of {output.allowed:.1e} allowed"


def evidence(verification: Verification) -> Iterator[str]:
    """How the verdict is known."""
    if not verification.calls:
        return
    tolerance = ", ".join(f"{name} {value:g}" for name, value in verification.tolerance.items())
    precision = f", computing in {verification.dtype}" if verification.dtype else ""
    yield counted(verification.calls, "call") + (f" at {tolerance}" if tolerance else "") + precision
    if uncast := max(verification.outputs_without_cast, key=lambda output: output.severity, default=None):
        yield f"without the cast: {_error_of(uncast)}"
    yield f"inputs {verification.inputs_from}: {' '.join(_without_repeats(verification.inputs)) or 'none'}"
    if verification.second_sizes:
        yield "second size: " + ", ".join(f"{axis}={size}" for axis, size in verification.second_sizes.items())
    if verification.probes:
        kinds = ", ".join(f"{kind} {count}" for kind, count in verification.probes.items())
        ambiguous = len(verification.ambiguous_probes)
        yield f"probes: {kinds}" + (f"; {ambiguous} more on which the source is ambiguous" if ambiguous else "")
    if verification.unprobed:
        yield f"not probed: {listing(verification.unprobed, 2)}"
    if closest := max(verification.referee, key=lambda record: record.file_error, default=None):
        errors = f"the file is {closest.file_error:.1e} from it, the source itself {closest.source_error:.1e}"
        yield f"rounding judged by the source in float64: {errors}, in '{closest.name}'"
    if verification.within_a_step:
        yield f"quantized, and so compared to within a step of each rounding: {listing(verification.within_a_step)}"
    if check := verification.operators:
        unchecked = f"; not checked: {listing(check.unchecked, 3)}" if check.unchecked else ""
        yield f"{counted(check.calls, 'operator call')} checked alone, in {counted(check.runs, 'run')}{unchecked}"


def _without_repeats(texts: list[str]) -> list[str]:
    """Those that differ only in a number in the input's name, as a cache's do, are shown once."""
    groups = collections.defaultdict(list)
    for text in texts:
        groups[re.sub(r"^([^:= ]*?\.)\d+(?=[.:])", r"\1N", text)].append(text)
    return [text for pattern, own in groups.items() for text in (own if len(own) < 3 else [pattern])]


def conditions(report: Report) -> list[str]:
    """What the written file asks of its inputs, beyond its signature. Axes that must agree are no news, and go last."""
    texts = _without_repeats(report.output.conditions) if report.output else []
    return sorted(texts, key=lambda text: bool(re.match(r"\S+\.shape\[\d+\] == ", text)))


def notes(verification: Verification, warnings: list[str]) -> list[str]:
    return [*evidence(verification), *(f"warning: {warning}" for warning in warnings)]


def timing(candidate: Candidate) -> str:
    if candidate.speedup is None or candidate.interval is None:
        return candidate.reason
    low, high = candidate.interval
    times = f"{rounded(candidate.milliseconds_before or 0)} -> {rounded(candidate.milliseconds_after or 0)} ms"
    decision = "kept" if candidate.kept else candidate.reason
    return f"{times}, {candidate.speedup:.2f}x ({low:.2f} to {high:.2f}): {decision}"


def outcome(target: Report) -> str:
    """What `build` did about a target, and why."""
    state = target.status.replace("_", " ")
    return f"{state} ({target.stale_reason})" if target.stale_reason else state


def weight_changes(difference: Difference) -> list[tuple[str, ...]]:
    """Each changed weight with its largest and its relative change, and a note."""
    rows: list[tuple[str, ...]] = []
    for change in difference.weights.changed:
        sizes = ("" if each is None else f"{each:.2e}" for each in (change.largest_change, change.relative_change))
        rows.append((change.name, *sizes, change.note or ""))
    return rows
