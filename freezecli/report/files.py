"""The report as a file: JSON for programs, Markdown for a pull request."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from freezecli.errors import UsageError
from freezecli.report import phrases
from freezecli.report.data import Report
from freezecli.staging import publish, staged


def check_report_path(path: Path) -> Path:
    if path.suffix.lower() not in (".json", ".md"):
        raise UsageError(f"cannot tell which kind of report {path} should be", "End its name with .json or .md.")
    return path


def write_report(report: Report, path: Path) -> None:
    text = markdown(report) if path.suffix.lower() == ".md" else json.dumps(report.as_dict(), indent=2) + "\n"
    with staged(path) as stage:
        stage.write_text(text, encoding="utf-8")
        publish(stage, path)


def markdown(report: Report) -> str:
    word, figures = phrases.verdict(report.verification)
    blocks = [f"### {_plain(phrases.headline(report))}"]
    if report.error:
        blocks.append(f"**Error:** {_plain(report.error.message)}. {_plain(report.error.hint)}")
    blocks.append(f"**{word}:** {_plain(figures)}")
    notes = phrases.evidence(report.verification) + [f"warning: {warning}" for warning in report.warnings]
    blocks.append("\n".join(f"- {_plain(note)}" for note in notes))
    blocks.append(_table(["", "before", "after"], [*phrases.totals(report), *phrases.changed_operators(report)]))
    functions = [(each.name, each.domain, each.calls, each.variant_reason or "") for each in report.functions]
    blocks.append(_table(["function", "domain", "calls", "why a variant"], functions))
    passes = [(step.name, step.skipped or step.nodes_changed, f"{step.seconds:.2f}") for step in report.passes]
    blocks.append(_table(["pass", "nodes changed", "seconds"], passes))
    for fate, records in phrases.attributes_by_fate(report).items():
        table = _table(["attribute", "reason"], [(record.name, record.reason) for record in records])
        blocks.append(f"<details><summary>{len(records)} {fate}</summary>\n\n{table}\n\n</details>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *([_plain(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    """Names come from the model file, and must not act as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|~&#@!$])", r"\\\1", " ".join(text.split()))
