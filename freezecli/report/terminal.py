"""The report on one screen. Long lists are cut short here; --report has them whole."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from freezecli.base.names import listing, printable
from freezecli.report import phrases
from freezecli.report.data import Report

MOST_OPERATORS = 5
MOST_REASONS = 2
MOST_FUNCTIONS = 5
MOST_CONDITIONS = 3
MOST_TENSORS = 5
MOST_PASSES = 5
VERDICT_STYLES = {"passed": "bold green", "failed": "bold red", "skipped": "bold yellow"}
# A label, its style, and its lines.
Section = tuple[str, str, list[str]]


def print_report(report: Report, console: Console) -> None:
    for part in report.parts:
        print_report(part, console)
        console.print()
    console.print(Text(printable(phrases.headline(report)), style="bold"), soft_wrap=True)
    for block in (_sections(_answers(report)), _comparison(report), _sections(_details(report))):
        console.print()
        print_trimmed(block, console)
    if report.tuning:
        pinned = "\n".join(["\nTo pin this choice, put in the recipe:", *report.tuning.recipe])
        console.print(Text(pinned), soft_wrap=True)  # unwrapped, to be pasted


def print_target(report: Report, console: Console) -> None:
    """One target of `build`. Failures are left to the error at the end."""
    if report.status == "failed":
        return
    line = Text.assemble((f"{report.target}: ", "bold"), phrases.outcome(report))
    if report.status == "up_to_date" and report.verification.status != "passed":
        line.append(", NOT VERIFIED", VERDICT_STYLES["skipped"])
    console.print(line, soft_wrap=True)
    if report.status == "written":
        print_report(report, console)
        console.print()
    elif report.warnings:
        print_trimmed(_sections([("warning", "yellow", report.warnings)]), console)


def print_trimmed(block: RenderableType, console: Console) -> None:
    """Print without the spaces that tables pad their rows with, which logs and diffs can do without."""
    for segments in console.render_lines(block, pad=False):
        line = Text.assemble(*((printable(segment.text), segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _comparison(report: Report) -> Table:
    """Totals on the left, and operators on the right."""
    header, operators = phrases.operator_table(report)
    if len(operators) > MOST_OPERATORS:
        operators = [*operators[:MOST_OPERATORS], (f"and {len(operators) - MOST_OPERATORS} more",)]
    grid = Table.grid(padding=(0, 4))
    tables = [_figures(["", "before", "after"], phrases.totals(report))]
    if operators:
        tables.append(_figures(header, operators))
    grid.add_row(*tables)
    return grid


def _figures(header: list[str], rows: Sequence[tuple[str, ...]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(header[0], max_width=24, no_wrap=True)
    for title in header[1:]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _sections(sections: Iterable[Section]) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True, min_width=len("conditions"))
    table.add_column(overflow="fold")
    for label, style, lines in sections:
        for index, line in enumerate(lines):
            table.add_row(Text("" if index else label, style=style), Text(line))
    return table


def _answers(report: Report) -> Iterator[Section]:
    """What a reviewer asks first."""
    status, (inputs, outputs) = report.verification.status, phrases.signature(report)
    yield phrases.VERDICTS[status], VERDICT_STYLES[status], phrases.verdict_lines(report)[:1]
    for warning in report.warnings:
        yield "warning", "yellow", [warning]
    yield "runtimes", "bold", phrases.runtimes(report.runtimes)
    yield "inputs", "bold", _cut(inputs, MOST_TENSORS)
    yield "outputs", "bold", _cut(outputs, MOST_TENSORS)
    yield "conditions", "bold", _cut(phrases.conditions(report), MOST_CONDITIONS)
    yield "weights", "bold", phrases.weights(report)
    yield "made with", "bold", list(filter(None, [phrases.made_with(report)]))
    yield "functions", "bold", _cut(phrases.functions(report), MOST_FUNCTIONS)
    yield "baseline", "bold", phrases.baseline(report)
    yield "speed", "bold", phrases.latency(report)
    yield "quantized", "bold", phrases.quantization(report)
    if report.quantization and report.quantization.wider:
        yield "left wider", "bold", [listing([each.module or each.weight for each in report.quantization.wider], 3)]
    yield "in float", "bold", _cut(phrases.left_in_float(report), MOST_REASONS)


def _details(report: Report) -> Iterator[Section]:
    groups = phrases.attributes_by_fate(report)
    if groups:
        yield "attributes", "bold", [", ".join(f"{len(records)} {fate}" for fate, records in groups.items())]
    if "preserved" in groups:
        yield "preserved", "bold", [listing([record.name for record in groups["preserved"]], 3)]
    kept = phrases.with_layers_joined((each.name, each.reason) for each in groups.get("kept", []))
    yield "kept", "bold", _cut(list(map(": ".join, kept)), MOST_REASONS)
    if steps := [f"{step.name} {step.nodes_changed}" for step in report.passes if step.nodes_changed]:
        yield "passes", "bold", [listing(steps, MOST_PASSES)]
    if report.tuning:
        timed = [each for each in report.tuning.candidates if each.nodes_changed]
        timings = [f"{' + '.join(each.passes)}: {phrases.timing(each)}" for each in timed]
        yield "tuning", "bold", [f"on {report.tuning.device}", *(timings or ["nothing to change"])]
    yield "evidence", "bold", phrases.verdict_lines(report)[1:]


def _cut(lines: list[str], most: int) -> list[str]:
    return phrases.cut(lines, most, "--report lists all")
