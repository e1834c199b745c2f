"""A difference on the terminal and in Markdown. Long lists are cut short on the terminal only."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from freezecli.base.names import listing, printable
from freezecli.commands.diff.data import Difference, WeightChange
from freezecli.commands.inspect.view import print_table
from freezecli.report import phrases
from freezecli.report.data import Report
from freezecli.report.files import plain, table

MOST_ROWS = 8
VERDICTS = {
    "passed": ("SAME", "bold green"),
    "failed": ("DIFFERENT", "bold red"),
    "skipped": ("NOT COMPARED", "yellow"),
}
Rows = list[tuple[str, ...]]


def print_difference(difference: Difference, console: Console) -> None:
    console.print(Text(printable(_headline(difference)), style="bold"), soft_wrap=True)
    for header, rows in _tables(difference):
        more = [(f"and {len(rows) - MOST_ROWS} more; --json lists all",)] if len(rows) > MOST_ROWS + 1 else []
        print_table(console, header, [*rows[:MOST_ROWS], *more] if more else rows)
    console.print()
    word, style = VERDICTS[difference.outputs.status]
    console.print(Text.assemble((f"outputs {word}", style), printable(f": {_figures(difference)}")), soft_wrap=True)
    for note in _notes(difference):
        console.print(Text(printable(f"  {note}")), soft_wrap=True)


def markdown(difference: Difference) -> str:
    verdict = f"**Outputs {VERDICTS[difference.outputs.status][0]}:** {plain(_figures(difference))}"
    notes = "\n".join(f"- {plain(note)}" for note in _notes(difference))
    blocks = [f"### {plain(_headline(difference))}", verdict, notes, *itertools.starmap(table, _tables(difference))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _headline(difference: Difference) -> str:
    a, b = difference.a.file, difference.b.file
    return f"diff A = {a.path} ({a.format}), B = {b.path} ({b.format})" + ", the same bytes" * (a.sha256 == b.sha256)


def _figures(difference: Difference) -> str:
    return phrases.verdict(difference.outputs)[1]


def _notes(difference: Difference) -> list[str]:
    return phrases.evidence(difference.outputs) + [f"warning: {warning}" for warning in difference.warnings]


def _tables(difference: Difference) -> Iterator[tuple[Sequence[str], Rows]]:
    a, b, weights = difference.a, difference.b, difference.weights
    totals = Report("diff", before=a.summary, after=b.summary)
    yield ["", "A", "B"], list(phrases.totals(totals))
    signature = [
        (label, first, "the same" if first == second else second)
        for label, sides in (("input", (a.inputs, b.inputs)), ("result", (a.results, b.results)))
        for first, second in itertools.zip_longest(*sides, fillvalue="-")
    ]
    yield ["signature", "A", "B"], list(signature)
    yield ["operator", "A", "B"], [tuple(map(str, row)) for row in phrases.changed_operators(totals)]
    groups = {
        "changed": [each.name for each in weights.changed],
        "equal under another name": [" = ".join(pair) for pair in weights.renamed],
        "only in A": weights.only_in_a,
        "only in B": weights.only_in_b,
    }
    counts = [(label, str(len(names)), listing(names, 2)) for label, names in groups.items() if names]
    yield ["weights", "count", ""], [("equal", str(weights.equal), ""), *counts]
    yield ["changed weight", "largest", "relative", ""], list(map(_weight_row, weights.changed))
    outputs = [
        (each.name, each.mismatch or f"{each.error:.1e}", f"{each.allowed:.1e}") for each in difference.outputs.outputs
    ]
    yield ["output", "worst error", "allowed"], list(outputs) if len(outputs) > 1 else []


def _weight_row(change: WeightChange) -> tuple[str, ...]:
    figures = ("" if each is None else f"{each:.2e}" for each in (change.largest_change, change.relative_change))
    return change.name, *figures, change.note or ""
