"""The report for a pull request. What a reviewer asks first shows, and the rest is folded away."""

import re
from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from freezecli.base.names import printable
from freezecli.report import phrases
from freezecli.report.data import Report

MOST_LINES = 4


def markdown(report: Report) -> str:
    if not report.targets:
        return "\n".join(_job(each, "###") for each in [*report.parts, report])
    summary = table(["target", "status", "size", "verification"], [_target_row(each) for each in report.targets])
    built = [each for target in report.targets if target.status != "stale" for each in [*target.parts, target]]
    jobs = [_job(each, "####").rstrip() for each in built]
    return "\n\n".join([f"### {plain(phrases.headline(report))}", summary, *jobs]) + "\n"


def _target_row(target: Report) -> tuple[object, ...]:
    size = decimal(target.output.total_bytes) if target.output else ""
    verdict = "" if target.status == "stale" else phrases.VERDICTS[target.verification.status]
    if target.quantization and target.quantization.outputs:
        verdict += f" ({phrases.verdict_lines(target)[0]})"
    return target.target, phrases.outcome(target), size, verdict


def _job(report: Report, heading: str) -> str:
    verdict = phrases.VERDICTS[report.verification.status]
    blocks = [f"{heading} {plain(phrases.headline(report))}"]
    if report.error:
        blocks.append(f"**Error:** {plain(report.error.message)}. {plain(report.error.hint)}")
    blocks.append(f"**{verdict}:** {plain(phrases.verdict_lines(report)[0])}")
    blocks.append(
        _bullets([f"warning: {warning}" for warning in phrases.cut(report.warnings, MOST_LINES, "see below")])
    )
    answers = {label: phrases.cut(lines, MOST_LINES, "see below") for label, lines in _answers(report).items() if lines}
    blocks.append("\n".join(f"- **{label}:** {'<br>'.join(map(plain, lines))}" for label, lines in answers.items()))
    blocks.append(table(["", "before", "after"], phrases.totals(report)))
    blocks += [
        f"<details><summary>{title}</summary>\n\n{body}\n\n</details>" for title, body in _details(report) if body
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _answers(report: Report) -> dict[str, list[str]]:
    inputs, outputs = phrases.signature(report)
    return {
        "Runtimes": phrases.runtimes(report.runtimes),
        "Inputs": inputs,
        "Outputs": outputs,
        "Conditions": phrases.conditions(report),
        "Weights": phrases.weights(report),
        "Made with": list(filter(None, [phrases.made_with(report)])),
        "Functions": phrases.functions(report),
        "Baseline": phrases.baseline(report),
        "Speed": phrases.latency(report),
        "Quantized": phrases.quantization(report),
    }


def _details(report: Report) -> Iterator[tuple[str, str]]:
    yield "Evidence", _bullets(phrases.verdict_lines(report)[1:])
    for label, lines in (_answers(report) | {"Warnings": report.warnings}).items():
        yield f"{label}, all {len(lines)}", _bullets(lines) if len(lines) > MOST_LINES else ""
    yield "Operators", table(*phrases.operator_table(report))
    if report.baseline:
        yield "Changed weights", table(["weight", "largest", "relative", ""], phrases.weight_changes(report.baseline))
        sides = Report("diff", before=report.baseline.a.summary, after=report.baseline.b.summary)
        yield "Operators against the baseline", table(*phrases.operator_table(sides))
    if report.quantization:
        wider = [(each.module or each.weight, each.form, f"{each.harm:.1e}") for each in report.quantization.wider]
        yield "Layers left wider", table(["layer", "form", "harm when narrowest"], wider)
        floats = [(left.weight, f"{left.bytes:,}", left.reason) for left in report.quantization.left_in_float]
        yield "Weights left in float", table(["weight", "bytes", "why"], floats)
    passes = [(step.name, step.skipped or step.nodes_changed, f"{step.seconds:.2f}") for step in report.passes]
    yield "Passes", table(["pass", "nodes changed", "seconds"], passes)
    if report.tuning:
        timings = [(" + ".join(each.passes), phrases.timing(each)) for each in report.tuning.candidates]
        pinned = "\n".join(f"    {line}" for line in report.tuning.recipe)
        rows = table(["candidate", plain(f"on {report.tuning.device}")], timings)
        yield "Tuning", f"{rows}\n\nTo pin this choice, put in the recipe:\n\n{pinned}"
    for fate, records in phrases.attributes_by_fate(report).items():
        attributes = phrases.with_layers_joined((record.name, record.reason) for record in records)
        yield f"{len(records)} {fate}", table(["attribute", "reason"], attributes)


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {plain(line)}" for line in lines)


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
