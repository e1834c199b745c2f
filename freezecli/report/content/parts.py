"""A model of several files. The JSON has the whole inside its last part's report, and a reader wants it first."""

import dataclasses

from rich.filesize import decimal

from freezecli.report import phrases
from freezecli.report.content.blocks import Row, Table
from freezecli.report.data import Report


def as_whole(report: Report) -> Report:
    """A report of the whole model, whose `parts` are all of them. That of a single file is returned as it is."""
    pipeline = report.pipeline
    if pipeline is None:
        return report
    last = dataclasses.replace(report, parts=[], pipeline=None, metric=None)
    parts = [*report.parts, last]
    verdict = report.verification
    output = report.output and dataclasses.replace(report.output, signature=None, conditions=[])
    return Report(
        report.command,
        status=report.status,
        source=report.source,
        output=output,
        verification=dataclasses.replace(pipeline.verification, status=verdict.status, reason=verdict.reason),
        warnings=list(dict.fromkeys(warning for part in parts for warning in part.warnings)),
        error=report.error,
        target=report.target,
        stale_reason=report.stale_reason,
        quantization=pipeline.quantization,
        parts=parts,
        versions=report.versions,
        weights=report.weights,
        metric=report.metric,
        pipeline=pipeline,
    )


def part_table(whole: Report) -> Table:
    header = ("part", "file", "size", "precision", "checks", "error")
    if whole.pipeline is None:
        return Table("Parts", header, [])
    rows: list[Row] = []
    for part in whole.pipeline.parts:
        size = "" if part.bytes is None else decimal(part.bytes)
        error = phrases.error_of(part.worst) if part.worst else ""
        rows.append((part.name, part.file, size, part.precision or "", phrases.STATES[part.status], error))
    return Table("Parts", header, rows, "each alone against its module, before any quantizing")
