"""The tables of one job. A table without rows is not drawn."""

import collections
from collections.abc import Sequence

from rich.filesize import decimal

from freezecli.base.names import counted, listing
from freezecli.report import phrases
from freezecli.report.content.answers import FATES
from freezecli.report.content.blocks import Row, Table
from freezecli.report.content.evidence import MEANINGLESS, gates_text
from freezecli.report.data import Candidate, Difference, Report, RuntimeRecord, Summary


def totals(before: Summary | None, after: Summary | None, header: Row = ("", "before", "after")) -> Table:
    rows: list[Row] = []
    if before and after:
        rows.append(("size", decimal(before.bytes), decimal(after.bytes)))
        rows.append(("nodes", f"{before.nodes:,}", f"{after.nodes:,}"))
        rows.append(("parameters", f"{before.parameters:,}", f"{after.parameters:,}"))
    return Table("Size", header, rows)


def changed_operators(before: Summary, after: Summary) -> list[Row]:
    """The largest change comes first."""
    old = collections.Counter(before.operators)
    new = collections.Counter(after.operators)
    changed = [name for name in sorted(old | new) if old[name] != new[name]]
    changed.sort(key=lambda name: -abs(old[name] - new[name]))
    return [(name, f"{old[name]:,}", f"{new[name]:,}") for name in changed]


def operators(job: Report) -> Table:
    """torch's operators and ONNX's have nothing in common, so a translation shows only the file's own."""
    if job.before is None or job.after is None or job.source is None:
        return Table("Operators", (), [])
    if job.command == "export-onnx" and job.source.format != "onnx":
        counts = collections.Counter(job.after.operators).most_common()
        return Table("Operators", ("operator", "count"), [(name, f"{count:,}") for name, count in counts])
    return Table("Operators", ("operator", "before", "after"), changed_operators(job.before, job.after))


def accuracy(job: Report) -> Table:
    """Of a lossy file: every output, with the worse end of each figure's interval."""
    header = ("output", "error", "cosine", "top-1", "KL", "examples")
    record = job.quantization
    if record is None:
        return Table("Accuracy", header, [])
    rows: list[Row] = []
    for output in record.outputs:
        metrics = (
            _with_bound(output.error, output.error_bound),
            _with_bound(output.cosine, output.cosine_bound),
            _with_bound(output.top1, output.top1_bound),
            _with_bound(output.kl, output.kl_bound),
        )
        rows.append((output.name, *metrics, f"{record.examples.held_out:,}"))
    note = f"against the source; in brackets the 95% bound, which the gates hold: {gates_text(record)}"
    return Table("Accuracy", header, rows, note)


def _with_bound(value: float | None, bound: float | None) -> str:
    if value is None:
        return ""
    if value >= MEANINGLESS:
        return "not finite"
    if bound is None or bound >= MEANINGLESS:
        return f"{value:.4f}"
    return f"{value:.4f} ({bound:.4f})"


def runtimes(records: Sequence[RuntimeRecord]) -> Table:
    """It has no rows where the verdict says it all."""
    header = ("runtime", "status", "error", "time", "notes")
    if all(record.name == "onnxruntime" and not record.nodes_on_cpu for record in records):
        return Table("Runtimes", header, [])
    rows: list[Row] = []
    for record in records:
        error = phrases.error_of(record.worst) if record.worst else ""
        time = "" if record.milliseconds is None else f"{phrases.rounded(record.milliseconds)} ms"
        name = f"{record.name} {record.version}".strip()
        rows.append((name, phrases.STATES[record.status], error, time, "; ".join(_runtime_notes(record))))
    return Table("Runtimes", header, rows, "each against the source")


def _runtime_notes(record: RuntimeRecord) -> list[str]:
    notes = []
    is_said = record.worst is not None and record.worst.mismatch and record.worst.mismatch in str(record.reason)
    if record.reason and not is_said:
        notes.append(record.reason)
    cosines = [output.cosine for output in record.metrics if output.cosine is not None]
    if cosines:
        notes.append(f"lossy: cosine {min(cosines):.4f}")
    if record.swaps:
        notes.append(f"writes {listing(record.swaps, 3)}")
    if record.name != "onnxruntime" and record.operators and record.operators.unchecked:
        notes.append(f"not checked alone: {listing(record.operators.unchecked, 2)}")
    if record.nodes_on_cpu:
        operators = [f"{name} ({count})" for name, count in record.nodes_on_cpu.items()]
        notes.append(f"ran on the CPU: {listing(operators, 4)}")
    return notes


def as_lines(table: Table) -> list[str]:
    """For a narrow screen: each row as its first cell, and then those that are not empty."""
    return [f"{name}: {'; '.join(filter(None, cells))}" for name, *cells in table.rows]


def attributes(job: Report) -> Table:
    rows: list[Row] = []
    for fate in FATES:
        of_this_fate = [(record.name, fate, record.reason) for record in job.attributes if record.fate == fate]
        # The user asked for these by name, and looks for each.
        rows += of_this_fate if fate == "preserved" else phrases.with_layers_joined(of_this_fate)
    return Table("Attributes", ("attribute", "fate", "reason"), rows, "what became of each, and why")


def changed_weights(difference: Difference) -> Table:
    rows: list[Row] = []
    for change in difference.weights.changed:
        relative = "" if change.relative_change is None else phrases.percent(change.relative_change)
        largest = "" if change.largest_change is None else f"{change.largest_change:.2e}"
        rows.append((change.name, relative, largest, change.note or ""))
    note = f"against {difference.a.file.path}; the change is a share of the weight's norm"
    return Table("Changed weights", ("changed weight", "change", "largest", "note"), rows, note)


def passes(job: Report) -> Table:
    rows: list[Row] = [(run.name, run.skipped or str(run.nodes_changed), f"{run.seconds:.2f}") for run in job.passes]
    return Table("Passes", ("pass", "nodes changed", "seconds"), rows)


def timing(candidate: Candidate) -> str:
    if candidate.speedup is None or candidate.interval is None:
        return candidate.reason
    low, high = candidate.interval
    before = phrases.rounded(candidate.milliseconds_before or 0)
    after = phrases.rounded(candidate.milliseconds_after or 0)
    decision = "kept" if candidate.kept else candidate.reason
    return f"{before} -> {after} ms, {candidate.speedup:.2f}x ({low:.2f} to {high:.2f}): {decision}"


def details(job: Report) -> list[Table]:
    """Those that few readers need, and that are folded away."""
    checks: list[Row] = [
        (check.name, phrases.STATES[check.status], check.reason or "") for check in job.verification.checks
    ]
    tables = [Table("Checks", ("check", "status", "reason"), checks), operators(job)]
    if difference := job.baseline:
        changed = changed_operators(difference.a.summary, difference.b.summary)
        tables.append(Table("Operators against the baseline", ("operator", "baseline", "output"), changed))
    if record := job.quantization:
        wider: list[Row] = [(layer.module or layer.weight, layer.form, f"{layer.harm:.1e}") for layer in record.wider]
        tables.append(Table("Layers left wider", ("layer", "form", "harm when narrowest"), wider))
        floats: list[Row] = [(left.weight, decimal(left.bytes), left.reason) for left in record.left_in_float]
        tables.append(Table("Weights left in float", ("weight", "size", "reason"), floats))
    tables.append(passes(job))
    if job.tuning:
        timings: list[Row] = [(" + ".join(tried.passes), timing(tried)) for tried in job.tuning.candidates]
        tables.append(Table("Tuning", ("candidate", f"on {job.tuning.device}"), timings))
    if job.output and job.output.companions and job.part is None:
        files: list[Row] = [(file.path, decimal(file.bytes)) for file in job.output.companions]
        tables.append(Table(f"{counted(len(files), 'file')} beside it", ("file", "size"), files))
    return [table for table in tables if table.rows]
