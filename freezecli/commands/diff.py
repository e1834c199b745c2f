"""A difference on the terminal and in Markdown. Long lists are cut short on the terminal only."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from freezecli.base.names import listing, printable
from freezecli.commands.inspect.view import print_table
from freezecli.report import phrases
from freezecli.report.data import Difference, OutputRecord, Report
from freezecli.report.markdown import plain, table

MOST_ROWS = 8
STYLES = {"passed": "bold green", "failed": "bold red", "skipped": "yellow"}
Rows = Sequence[tuple[str, ...]]


def print_difference(difference: Difference, console: Console) -> None:
    console.print(Text(printable(_headline(difference)), style="bold"), soft_wrap=True)
    for header, rows in _tables(difference):
        if len(rows) > MOST_ROWS + 1:
            rows = [*rows[:MOST_ROWS], (f"and {len(rows) - MOST_ROWS} more; --json lists all",)]
        print_table(console, header, rows)
    console.print()
    word, style = phrases.SAMENESS[difference.outputs.status], STYLES[difference.outputs.status]
    figures = printable(phrases.figures(difference.outputs))
    console.print(Text.assemble((f"outputs {word}", style), f": {figures}"), soft_wrap=True)
    for note in _notes(difference):
        console.print(Text(printable(f"  {note}")), soft_wrap=True)


def markdown(difference: Difference) -> str:
    verdict = f"**Outputs {phrases.SAMENESS[difference.outputs.status]}:** {plain(phrases.figures(difference.outputs))}"
    notes = "\n".join(f"- {plain(note)}" for note in _notes(difference))
    blocks = [f"### {plain(_headline(difference))}", verdict, notes, *itertools.starmap(table, _tables(difference))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _notes(difference: Difference) -> list[str]:
    return [*phrases.runtimes(difference.runtimes), *phrases.notes(difference.outputs, difference.warnings)]


def _headline(difference: Difference) -> str:
    a, b = difference.a.file, difference.b.file
    headline = f"diff A = {a.path} ({a.format}), B = {b.path} ({b.format})"
    return f"{headline}, the same bytes" if a.sha256 == b.sha256 else headline


def _tables(difference: Difference) -> Iterator[tuple[Sequence[str], Rows]]:
    a, b, weights = difference.a, difference.b, difference.weights
    totals = Report("diff", before=a.summary, after=b.summary)
    yield ["", "A", "B"], phrases.totals(totals)
    signature = [
        (label, first, "the same" if first == second else second)
        for label, sides in (("input", (a.inputs, b.inputs)), ("result", (a.results, b.results)))
        for first, second in itertools.zip_longest(*sides, fillvalue="-")
    ]
    yield ["signature", "A", "B"], signature
    yield ["operator", "A", "B"], [tuple(map(str, row)) for row in phrases.changed_operators(totals)]
    groups = {
        "changed": [each.name for each in weights.changed],
        "equal under another name": [" = ".join(pair) for pair in weights.renamed],
        "only in A": weights.only_in_a,
        "only in B": weights.only_in_b,
    }
    counts = [(label, str(len(names)), listing(names, 2)) for label, names in groups.items() if names]
    yield ["weights", "count", ""], [("equal", str(weights.equal), ""), *counts]
    yield ["changed weight", "largest", "relative", ""], phrases.weight_changes(difference)
    if len(difference.outputs.outputs) > 1:
        yield ["output", "worst error", "allowed"], list(map(_output_row, difference.outputs.outputs))


def _output_row(output: OutputRecord) -> tuple[str, ...]:
    return output.name, output.mismatch or f"{output.error:.1e}", f"{output.allowed:.1e}"
