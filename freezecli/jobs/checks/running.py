"""Run the checks on a staged file, and put their findings in the report."""

import importlib
import time
from collections.abc import Sequence

from freezecli.base.errors import cause_of
from freezecli.core.findings import Finding
from freezecli.core.safeguards import Safeguard
from freezecli.jobs.checks import table
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.checks.table import Check, Subject
from freezecli.report.data import CheckRecord, StepRecord


class SafeguardsNeeded(Exception):
    """The job is to run again, with these too."""

    def __init__(self, safeguards: Sequence[Safeguard]) -> None:
        super().__init__()
        self.safeguards = safeguards


def run_checks(subject: Subject, staged: Staged) -> None:
    """Raises the error of the first check that fails."""
    checks = [check for check in table.CHECKS if check.subject is subject and check.applies(staged.job)]
    for position, check in enumerate(checks):
        if staged.draft is not None and not any(later.needs_draft for later in checks[position:]):
            staged.draft = None
            staged.job.reclaim_memory()
        finding = _run(check, staged)
        if finding is None:
            continue
        if finding.safeguards:
            raise SafeguardsNeeded(finding.safeguards)
        staged.report.verification.checks.append(CheckRecord(check.name, finding.status, finding.reason))
        if finding.error:
            raise finding.error


def _run(check: Check, staged: Staged) -> Finding | None:
    if check.is_verification and not staged.job.recipe.verify:
        return Finding.not_run("--no-verify was given")
    staged.context.progress(check.label)
    step_name = f"check_{check.name}"
    function = getattr(importlib.import_module(f"{__package__}.{check.module}"), step_name)
    started = time.perf_counter()
    try:
        finding: Finding | None = function(staged)
    except Exception as error:  # any: it ends the job, and the report says which check it stopped
        reason = f"{check.label} stopped: {cause_of(error)}"
        staged.report.verification.checks.append(CheckRecord(check.name, "not_run", reason))
        raise
    finally:
        staged.report.steps.append(StepRecord(step_name, round(time.perf_counter() - started, 4)))
    return finding
