"""The report on one screen. Long lists are cut short here; --report has them whole."""

from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from freezecli.base.names import counted, listing, printable
from freezecli.report import phrases
from freezecli.report.data import Report

MOST_OPERATORS = 5
MOST_REASONS = 2
MOST_FUNCTIONS = 5
MOST_CONDITIONS = 3
VERDICT_STYLES = {"passed": "bold green", "failed": "bold red", "skipped": "bold yellow"}


def print_report(report: Report, console: Console) -> None:
    for part in report.parts:
        print_report(part, console)
        console.print()
    console.print(Text(printable(phrases.headline(report)), style="bold"), soft_wrap=True)
    for block in (_comparison(report), _sections(report)):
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


def print_trimmed(block: RenderableType, console: Console) -> None:
    """Print without the spaces that tables pad their rows with, which logs and diffs can do without."""
    for segments in console.render_lines(block, pad=False):
        line = Text.assemble(*((printable(segment.text), segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _comparison(report: Report) -> Table:
    """Totals on the left, the operators that changed most on the right."""
    changed = phrases.changed_operators(report)
    operators = [(name, f"{before:,}", f"{after:,}") for name, before, after in changed[:MOST_OPERATORS]]
    if len(changed) > MOST_OPERATORS:
        operators.append((f"and {len(changed) - MOST_OPERATORS} more", "", ""))
    grid = Table.grid(padding=(0, 4))
    tables = [_figures("", phrases.totals(report))]
    if operators:
        tables.append(_figures("operator", operators))
    grid.add_row(*tables)
    return grid


def _figures(title: str, rows: list[tuple[str, str, str]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    table.add_column(title, max_width=24, no_wrap=True)
    table.add_column("before", justify="right", no_wrap=True)
    table.add_column("after", justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _sections(report: Report) -> RenderableType:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, style, lines in _section_lines(report):
        for index, line in enumerate(lines):
            table.add_row(Text("" if index else label, style=style), Text(line))
    return table


def _section_lines(report: Report) -> Iterator[tuple[str, str, list[str]]]:
    groups = phrases.attributes_by_fate(report)
    if groups:
        yield "attributes", "bold", [", ".join(f"{len(records)} {fate}" for fate, records in groups.items())]
    if "preserved" in groups:
        yield "preserved", "bold", [listing([record.name for record in groups["preserved"]], 3)]
    yield "kept", "bold", _cut([f"{each.name}: {each.reason}" for each in groups.get("kept", [])], MOST_REASONS)
    functions = [
        f"{each.name}: {counted(each.calls, 'call')} ({each.variant_reason or each.domain})"
        for each in report.functions
    ]
    yield "functions", "bold", _cut(functions, MOST_FUNCTIONS)
    if steps := [step for step in report.passes if step.nodes_changed]:
        yield "passes", "bold", [", ".join(f"{step.name} {step.nodes_changed} ({step.seconds:.2f}s)" for step in steps)]
    if report.tuning:
        timings = [f"{' + '.join(each.passes)}: {phrases.timing(each)}" for each in report.tuning.candidates]
        yield "tuning", "bold", [f"on {report.tuning.device}", *timings]
    yield "quantized", "bold", phrases.quantization(report)
    if report.quantization and report.quantization.wider:
        yield "left wider", "bold", [listing([each.module or each.weight for each in report.quantization.wider], 3)]
    yield "conditions", "bold", _cut(phrases.conditions(report), MOST_CONDITIONS)
    for warning in report.warnings:
        yield "warning", "yellow", [warning]
    status = phrases.shown_status(report.verification)
    yield phrases.VERDICTS[status], VERDICT_STYLES[status], phrases.verdict_lines(report)


def _cut(lines: list[str], most: int) -> list[str]:
    if len(lines) <= most:
        return lines
    return [*lines[:most], f"and {len(lines) - most} more; --report lists all"]
