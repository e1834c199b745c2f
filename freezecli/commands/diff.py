"""A difference on the terminal and in Markdown. Long lists are cut short on the terminal only."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from freezecli.base.names import listing, printable
from freezecli.commands.inspect.view import print_table
from freezecli.report import phrases
from freezecli.report.content import evidence, tables
from freezecli.report.content.alerts import TONES
from freezecli.report.content.blocks import Row, Table
from freezecli.report.data import Difference, OutputRecord, Weights
from freezecli.report.markdown import plain, table
from freezecli.report.terminal import STYLES

MOST_ROWS = 8


def print_difference(difference: Difference, console: Console) -> None:
    console.print(Text(printable(_headline(difference)), style="bold"), soft_wrap=True)
    for content in _tables(difference):
        rows = content.rows
        if len(rows) > MOST_ROWS + 1:
            rows = [*rows[:MOST_ROWS], (f"and {len(rows) - MOST_ROWS} more; --json lists all",)]
        print_table(console, content.header, rows)
    console.print()
    status = difference.outputs.status
    label = (f"outputs {phrases.SAMENESS[status]}", STYLES[TONES[status]])
    console.print(Text.assemble(label, f": {printable(evidence.figures(difference.outputs))}"), soft_wrap=True)
    for note in _notes(difference):
        console.print(Text(printable(f"  {note}")), soft_wrap=True)


def markdown(difference: Difference) -> str:
    sameness = phrases.SAMENESS[difference.outputs.status]
    verdict = f"**Outputs {sameness}:** {plain(evidence.figures(difference.outputs))}"
    notes = "\n".join(f"- {plain(note)}" for note in _notes(difference))
    blocks = [f"### {plain(_headline(difference))}", verdict, notes, *map(table, _tables(difference))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _notes(difference: Difference) -> list[str]:
    runtimes = tables.as_lines(tables.runtimes(difference.runtimes))
    warnings = [f"warning: {warning}" for warning in difference.warnings]
    return [*runtimes, *evidence.of_comparison(difference.outputs), *warnings]


def _headline(difference: Difference) -> str:
    a, b = difference.a.file, difference.b.file
    headline = f"diff A = {a.path} ({a.format}), B = {b.path} ({b.format})"
    return f"{headline}, the same bytes" if a.sha256 == b.sha256 else headline


def _tables(difference: Difference) -> Iterator[Table]:
    a = difference.a
    b = difference.b
    yield tables.totals(a.summary, b.summary, ("", "A", "B"))
    signature = [*_side_by_side("input", a.inputs, b.inputs), *_side_by_side("result", a.results, b.results)]
    yield Table("Signature", ("signature", "A", "B"), signature)
    yield Table("Operators", ("operator", "A", "B"), tables.changed_operators(a.summary, b.summary))
    yield Table("Weights", ("weights", "count", ""), _weight_counts(difference.weights))
    yield tables.changed_weights(difference)
    outputs = difference.outputs.outputs
    if len(outputs) > 1:
        yield Table("Outputs", ("output", "worst error", "allowed"), list(map(_output_row, outputs)))


def _side_by_side(label: str, in_a: Sequence[str], in_b: Sequence[str]) -> Iterator[Row]:
    for first, second in itertools.zip_longest(in_a, in_b, fillvalue="-"):
        yield label, first, "the same" if first == second else second


def _weight_counts(weights: Weights) -> list[Row]:
    groups = {
        "changed": [change.name for change in weights.changed],
        "equal under another name": [" = ".join(pair) for pair in weights.renamed],
        "only in A": weights.only_in_a,
        "only in B": weights.only_in_b,
    }
    counts = [(label, str(len(names)), listing(names, 2)) for label, names in groups.items() if names]
    return [("equal", str(weights.equal), ""), *counts]


def _output_row(output: OutputRecord) -> tuple[str, ...]:
    return output.name, output.mismatch or f"{output.error:.1e}", f"{output.allowed:.1e}"
