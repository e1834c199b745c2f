"""The report on one screen. Long lists are cut short here; --report has them whole."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import table as grids
from rich.console import Console, RenderableType
from rich.text import Text

from freezecli.base.names import listing, printable
from freezecli.report import phrases
from freezecli.report.content import builds, parts, tables
from freezecli.report.content.alerts import alerts_of
from freezecli.report.content.answers import answers_of
from freezecli.report.content.blocks import Alert, Table
from freezecli.report.content.evidence import evidence_lines
from freezecli.report.data import Report

MOST_OPERATORS = 5
MOST_OUTPUTS = 4
MOST_PASSES = 5
STYLES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow"}


@dataclass(frozen=True)
class _Section:
    label: str
    lines: Sequence[str]
    style: str = "bold"


def print_report(report: Report, console: Console) -> None:
    whole = parts.as_whole(report)
    blocks = [_sections(_answers(whole)), _comparison(whole), _sections(_details(whole))]
    _print_headline(whole, console)
    for block in blocks:
        if block.row_count:
            console.print()
            print_trimmed(block, console)
    _print_pinned_tuning(whole, console)
    for part in whole.parts:
        console.print()
        _print_headline(part, console)
        print_trimmed(_sections(_answers(part)), console)
        _print_pinned_tuning(part, console)


def _print_headline(job: Report, console: Console) -> None:
    console.print(Text(printable(phrases.headline(job)), style="bold"), soft_wrap=True)


def _print_pinned_tuning(job: Report, console: Console) -> None:
    if job.tuning:
        pinned = "\n".join(["\nTo pin this choice, put in the recipe:", *job.tuning.recipe])
        console.print(Text(pinned), soft_wrap=True)  # unwrapped, to be pasted


def print_targets(targets: list[Report], console: Console) -> None:
    """Those of `build`. A terminal shows the end of what was printed, so the verdict of them all goes there."""
    for target in targets:
        _print_target(target, console)
    if len(targets) > 1 and any(target.status == "written" for target in targets):
        print_trimmed(_sections(map(_section_of, builds.alerts_of(targets))), console)


def _print_target(target: Report, console: Console) -> None:
    """A failure is left to the error at the end."""
    if target.status == "failed":
        return
    line = Text.assemble((f"{target.target}: ", "bold"), phrases.outcome(target))
    if target.status == "up_to_date" and target.verification.status != "passed":
        line.append(", NOT VERIFIED", STYLES["unsure"])
    console.print(line, soft_wrap=True)
    if target.status == "written":
        print_report(target, console)
        console.print()
    elif target.warnings:
        print_trimmed(_sections([_Section("warning", target.warnings, STYLES["unsure"])]), console)


def print_trimmed(block: RenderableType, console: Console) -> None:
    """Print without the spaces that tables pad their rows with, which logs and diffs can do without."""
    for segments in console.render_lines(block, pad=False):
        line = Text.assemble(*((printable(segment.text), segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _comparison(report: Report) -> grids.Table:
    """Totals on the left, and operators on the right."""
    sides = [tables.totals(report.before, report.after), tables.operators(report)]
    grid = grids.Table.grid(padding=(0, 4))
    if any(side.rows for side in sides):
        grid.add_row(*(_figures(side) for side in sides if side.rows))
    return grid


def _figures(table: Table) -> grids.Table:
    grid = grids.Table(box=None, pad_edge=False, header_style="dim")
    grid.add_column(table.header[0], max_width=24, no_wrap=True)
    for title in table.header[1:]:
        grid.add_column(title, justify="right", no_wrap=True)
    for row in table.rows[:MOST_OPERATORS]:
        grid.add_row(*map(Text, row))
    if len(table.rows) > MOST_OPERATORS:
        grid.add_row(f"and {len(table.rows) - MOST_OPERATORS} more")
    return grid


def _sections(sections: Iterable[_Section]) -> grids.Table:
    grid = grids.Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True, min_width=len("conditions"))
    grid.add_column(overflow="fold")
    for section in sections:
        for index, line in enumerate(section.lines):
            grid.add_row(Text("" if index else section.label, style=section.style), Text(line))
    return grid


def _section_of(alert: Alert) -> _Section:
    return _Section(alert.label, [alert.text], STYLES[alert.tone])


def _answers(report: Report) -> Iterator[_Section]:
    yield from map(_section_of, alerts_of(report))
    yield _Section("parts", tables.as_lines(parts.part_table(report)))
    yield _Section("runtimes", tables.as_lines(tables.runtimes(report.runtimes)))
    yield _Section("accuracy", _cut(_accuracy(report), MOST_OUTPUTS))
    for answer in answers_of(report):
        yield _Section(answer.label, _cut(answer.lines, answer.most))


def _accuracy(report: Report) -> list[str]:
    """The verdict has the figures of one output already."""
    table = tables.accuracy(report)
    if len(table.rows) < 2:
        return []
    lines = []
    for name, *cells in table.rows:
        named = [f"{title} {cell}" for title, cell in zip(table.header[1:], cells, strict=True) if cell]
        lines.append(f"{name}: {', '.join(named)}")
    return lines


def _details(report: Report) -> Iterator[_Section]:
    if changes := [f"{run.name} {run.nodes_changed}" for run in report.passes if run.nodes_changed]:
        yield _Section("passes", [listing(changes, MOST_PASSES)])
    if report.tuning:
        timed = [candidate for candidate in report.tuning.candidates if candidate.nodes_changed]
        timings = [f"{' + '.join(candidate.passes)}: {tables.timing(candidate)}" for candidate in timed]
        yield _Section("tuning", [f"on {report.tuning.device}", *(timings or ["nothing to change"])])
    yield _Section("evidence", evidence_lines(report))


def _cut(lines: Sequence[str], most: int) -> list[str]:
    return phrases.cut(lines, most, "--report lists all")
