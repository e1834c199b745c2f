"""The report as a file: JSON for programs, Markdown for a pull request."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from rich.filesize import decimal

from freezecli.base.errors import UsageError
from freezecli.base.names import printable
from freezecli.base.staging import write_text
from freezecli.report import phrases
from freezecli.report.data import Report


def check_report_path(path: Path) -> Path:
    if path.suffix.lower() not in (".json", ".md"):
        raise UsageError(f"cannot tell which kind of report {path} should be", "End its name with .json or .md.")
    return path


def write_report(report: Report, path: Path) -> None:
    write_text(path, markdown(report) if is_markdown(path) else json.dumps(report.as_dict(), indent=2) + "\n")


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md"


def markdown(report: Report) -> str:
    if not report.targets:
        return "\n".join(_job(each, "###") for each in [*report.parts, report])
    summary = table(["target", "status", "size", "verification"], [_target_row(each) for each in report.targets])
    built = [each for target in report.targets if target.status != "stale" for each in [*target.parts, target]]
    jobs = [_job(each, "####").rstrip() for each in built]
    return "\n\n".join([f"### {plain(phrases.headline(report))}", summary, *jobs]) + "\n"


def _target_row(target: Report) -> tuple[object, ...]:
    size = decimal(target.output.total_bytes) if target.output else ""
    verdict = "" if target.status == "stale" else phrases.VERDICTS[phrases.shown_status(target.verification)]
    if target.quantization and target.quantization.outputs:
        verdict += f" ({phrases.verdict_lines(target)[0]})"
    return target.target, phrases.outcome(target), size, verdict


def _job(report: Report, heading: str) -> str:
    verdict = phrases.VERDICTS[phrases.shown_status(report.verification)]
    blocks = [f"{heading} {plain(phrases.headline(report))}"]
    if report.error:
        blocks.append(f"**Error:** {plain(report.error.message)}. {plain(report.error.hint)}")
    figures, *evidence = phrases.verdict_lines(report)
    notes = [*evidence, *phrases.quantization(report), *(f"warning: {warning}" for warning in report.warnings)]
    blocks.append(f"**{verdict}:** {plain(figures)}")
    blocks.append("\n".join(f"- {plain(note)}" for note in notes))
    if report.quantization:
        wider = [(each.module or each.weight, each.form, f"{each.harm:.1e}") for each in report.quantization.wider]
        blocks.append(table(["layer left wider", "form", "harm when narrowest"], wider))
    blocks.append(table(["condition on the inputs"], [(text,) for text in phrases.conditions(report)]))
    blocks.append(table(["", "before", "after"], [*phrases.totals(report), *phrases.changed_operators(report)]))
    functions = [(each.name, each.domain, each.calls, each.variant_reason or "") for each in report.functions]
    blocks.append(table(["function", "domain", "calls", "why a variant"], functions))
    passes = [(step.name, step.skipped or step.nodes_changed, f"{step.seconds:.2f}") for step in report.passes]
    blocks.append(table(["pass", "nodes changed", "seconds"], passes))
    if report.tuning:
        timings = [(" + ".join(each.passes), phrases.timing(each)) for each in report.tuning.candidates]
        blocks.append(table(["candidate", plain(f"on {report.tuning.device}")], timings))
        pinned = "\n".join(f"    {line}" for line in report.tuning.recipe)
        blocks.append(f"To pin this choice, put in the recipe:\n\n{pinned}")
    for fate, records in phrases.attributes_by_fate(report).items():
        rows = table(["attribute", "reason"], [(record.name, record.reason) for record in records])
        blocks.append(f"<details><summary>{len(records)} {fate}</summary>\n\n{rows}\n\n</details>")
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    lines = [header, ["---"] * len(header), *([plain(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain(text: str) -> str:
    """Escape a text. Names come from the model file, and must not act as Markdown or HTML."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&#@!$])", r"\\\1", printable(" ".join(text.split())))
    # GitHub would link a bare address, and show :name: as an emoji.
    return re.sub(r"(?<=\w):(?=//)|(?<=www)\.|(?<!\w):(?=[\w+-]+:)", r"\\\g<0>", escaped)
