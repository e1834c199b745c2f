"""What a build's report opens with: one verdict for all targets, and a row for each."""

from rich.filesize import decimal

from freezecli.base.names import counted, listing
from freezecli.report import phrases
from freezecli.report.content.alerts import baseline_alerts, differences_of, has_same_signature
from freezecli.report.content.blocks import Alert, Row, Table
from freezecli.report.content.evidence import runtimes_not_run, verdict_line
from freezecli.report.content.parts import as_whole
from freezecli.report.data import Report


def by_importance(targets: list[Report]) -> list[Report]:
    """Those that need attention come first. The others keep the recipe's order."""

    def attention(target: Report) -> tuple[bool, ...]:
        differs = bool(baseline_alerts(target))
        return target.status == "failed", target.status == "stale", differs, target.verification.status != "passed"

    return sorted(targets, key=attention, reverse=True)


def alerts_of(targets: list[Report]) -> list[Alert]:
    alerts = [_verdict(targets)]
    for target in targets:
        alerts += baseline_alerts(target, f"{target.target}: ")
    return alerts


def _verdict(targets: list[Report]) -> Alert:
    failed = [target for target in targets if target.status == "failed"]
    stale = [target for target in targets if target.status == "stale"]
    unverified = [target for target in targets if target.verification.status != "passed"]
    if failed:
        return Alert("bad", phrases.VERDICTS["failed"], _which(failed, targets))
    if stale:
        return Alert("bad", "STALE", _which(stale, targets))
    if unverified:
        return Alert("unsure", phrases.VERDICTS["skipped"], _which(unverified, targets))
    return Alert("good", phrases.VERDICTS["passed"], _which(targets, targets))


def _which(chosen: list[Report], targets: list[Report]) -> str:
    names = listing([str(target.target) for target in chosen], 3)
    return f"{len(chosen)} of {counted(len(targets), 'target')}: {names}"


def target_table(targets: list[Report]) -> Table:
    has_baselines = any(map(differences_of, targets))
    header: Row = ("target", "status", "size", "verdict")
    if has_baselines:
        header += ("baseline",)
    rows = []
    for target in by_importance(targets):
        row: Row = (str(target.target), phrases.outcome(target), _size(target), _verdict_cell(target))
        if has_baselines:
            row += (_baseline_cell(target),)
        rows.append(row)
    return Table("Targets", header, rows)


def _size(target: Report) -> str:
    """Of the model's own files. Variants share those beside them, such as a tokenizer's."""
    if target.output is None:
        return ""
    return decimal(sum(job.after.bytes for job in [*target.parts, target] if job.after))


def _verdict_cell(target: Report) -> str:
    if target.status == "stale":
        return ""
    if target.error:
        return f"{phrases.VERDICTS['failed']}: {target.error.message}"
    verdict = phrases.VERDICTS[target.verification.status]
    whole = as_whole(target)
    if whole.quantization or runtimes_not_run(whole) or whole.verification.status != "passed":
        return f"{verdict}: {verdict_line(whole)}"
    return verdict


def _baseline_cell(target: Report) -> str:
    differences = differences_of(target)
    if not differences:
        return ""
    statuses = {difference.outputs.status for difference in differences}
    worst = next(status for status in ("failed", "skipped", "passed") if status in statuses)
    text = f"outputs {phrases.SAMENESS[worst]}"
    if not all(map(has_same_signature, differences)):
        text += ", ANOTHER SIGNATURE"
    return text
