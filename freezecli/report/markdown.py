"""The report for a pull request. What a reviewer asks first shows, and the rest is folded away."""

import re
from collections.abc import Iterator, Sequence

from freezecli.base.names import printable
from freezecli.report import phrases
from freezecli.report.content import builds, charts, parts, tables
from freezecli.report.content.alerts import alerts_of
from freezecli.report.content.answers import answers_of
from freezecli.report.content.blocks import Alert, Chart, Row, Table
from freezecli.report.content.evidence import evidence_lines
from freezecli.report.data import Report

MOST_LINES = 4


def markdown(report: Report) -> str:
    if not report.targets:
        return _joined(list(_job(parts.as_whole(report), "###")))
    blocks = [f"### {plain(phrases.headline(report))}"]
    blocks += map(_alert, builds.alerts_of(report.targets))
    blocks.append(table(builds.target_table(report.targets)))
    for target in builds.by_importance(report.targets):
        if target.status != "stale":
            blocks += _job(parts.as_whole(target), "####")
    return _joined(blocks)


def _joined(blocks: Sequence[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def _job(job: Report, heading: str) -> Iterator[str]:
    yield f"{heading} {plain(phrases.headline(job))}"
    alerts = alerts_of(job)
    yield from map(_alert, alerts[:MOST_LINES])
    if alerts[MOST_LINES:]:
        yield f"And {len(alerts) - MOST_LINES} more warnings; see below."
    yield table(parts.part_table(job))
    yield table(tables.runtimes(job.runtimes))
    yield _captioned(tables.accuracy(job))
    answers = answers_of(job)
    items = []
    for answer in answers:
        lines = phrases.cut(answer.lines, MOST_LINES, "see below")
        items.append(f"- **{answer.label.capitalize()}:** {'<br>'.join(map(plain, lines))}")
    yield "\n".join(items)
    yield table(tables.totals(job.before, job.after))

    yield _folded("More warnings", _bullets([alert.text for alert in alerts[MOST_LINES:]]))
    yield _folded("Evidence", _bullets(evidence_lines(job)))
    for answer in answers:
        if len(answer.lines) > MOST_LINES:
            yield _folded(f"{answer.label.capitalize()}, all {len(answer.lines)}", _bullets(answer.lines))
    for detail in _details(job):
        yield _folded(detail.title, _captioned(detail))
    if job.tuning:
        yield _folded("To pin the tuning, put in the recipe", "\n".join(f"    {line}" for line in job.tuning.recipe))
    for part in job.parts:
        yield from _job(part, f"{heading}#")


def _details(job: Report) -> Iterator[Table]:
    yield _as_table(charts.output_errors(job), "output")
    yield _as_table(charts.layer_errors(job), "layer")
    if job.baseline:
        yield tables.changed_weights(job.baseline)
    yield tables.attributes(job)
    yield from tables.details(job)


def _as_table(chart: Chart, subject: str) -> Table:
    rows: list[Row] = []
    for bar in chart.bars:
        rows.append((f"{bar.label} ({bar.mark})" if bar.mark else bar.label, bar.text))
    return Table(chart.title, (subject, "error"), rows, chart.note)


def _alert(alert: Alert) -> str:
    lines = [f"**{alert.label}:** {plain(alert.text)}"]
    lines += [f"- **{label}:** {'<br>'.join(map(plain, text.splitlines()))}" for label, text in alert.facts]
    return "\n".join(lines)


def _folded(title: str, body: str) -> str:
    if not body:
        return ""
    return f"<details><summary>{title}</summary>\n\n{body}\n\n</details>"


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {plain(line)}" for line in lines)


def _captioned(content: Table) -> str:
    if not (content.rows and content.note):
        return table(content)
    return f"{content.title}: {plain(content.note)}\n\n{table(content)}"


def table(content: Table) -> str:
    if not content.rows:
        return ""
    lines = [[plain(cell) for cell in row] for row in [content.header, *content.rows]]
    lines.insert(1, ["---"] * len(content.header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain(text: str) -> str:
    """Escape a text. Names come from the model file, and must not act as Markdown or HTML."""
    escaped = re.sub(r"([\\`*_\[\]<>|~&#@!$])", r"\\\1", printable(" ".join(text.split())))
    # GitHub would link a bare address, and show :name: as an emoji.
    return re.sub(r"(?<=\w):(?=//)|(?<=www)\.|(?<!\w):(?=[\w+-]+:)", r"\\\g<0>", escaped)
