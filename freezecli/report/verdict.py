"""The one place that sets a verdict. It is `passed` only if a file was written, and every check ran and passed."""

import dataclasses
from collections.abc import Sequence

from freezecli.base.errors import VerificationError
from freezecli.report.data import CheckRecord, Report, Verdict, Verification

WEAKEST_FIRST: tuple[Verdict, ...] = ("failed", "skipped", "passed")


def verdict_of(checks: Sequence[CheckRecord]) -> tuple[Verdict, str | None]:
    """The verdict that these findings bear out, and why it is no pass."""
    for check in checks:
        if check.status == "failed":
            return "failed", check.reason
    for check in checks:
        if check.status == "not_run":
            return "skipped", check.reason
    if not checks:
        return "skipped", None
    return "passed", None


def conclude_comparison(verification: Verification) -> None:
    """For two files that exist already, so that the checks alone decide."""
    verification.status, verification.reason = verdict_of(verification.checks)


def conclude(report: Report) -> None:
    """For a job or a build that has ended, in whichever way."""
    if report.targets:
        report.verification = dataclasses.replace(min(report.targets, key=_strength).verification)
        return
    checks = list(report.verification.checks)
    for part in report.parts:
        conclude(part)
        checks += part.verification.checks
    if report.pipeline:
        conclude_comparison(report.pipeline.verification)
        checks += report.pipeline.verification.checks
    status, reason = verdict_of(checks)
    if status != "failed" and report.error and report.error.exit_code == VerificationError.exit_code:
        status = "failed"
        reason = report.error.message
    elif status == "passed" and report.output is None:
        status = "skipped"
        reason = "nothing was written"
    report.verification.status = status
    report.verification.reason = reason


def _strength(target: Report) -> tuple[int, float]:
    """Of two targets with one verdict, that with the larger error is the weaker."""
    worst = target.verification.worst
    severity = worst.severity if worst else 0.0
    return WEAKEST_FIRST.index(target.verification.status), -severity
