"""What a report opens with: the verdict or the error, what differs from the baseline, and warnings."""

from freezecli.report.content.blocks import Alert, Tone
from freezecli.report.content.evidence import figures, verdict_line
from freezecli.report.data import Difference, ErrorRecord, Report, Verdict
from freezecli.report.phrases import VERDICTS

TONES: dict[Verdict, Tone] = {"passed": "good", "failed": "bad", "skipped": "unsure"}


def alerts_of(job: Report) -> list[Alert]:
    alerts = [verdict_alert(job)]
    if job.baseline:
        alerts += baseline_alerts(job.baseline)
    return alerts + [Alert("unsure", "warning", warning) for warning in job.warnings]


def verdict_alert(job: Report) -> Alert:
    if job.error:
        return error_alert(job.error)
    status = job.verification.status
    return Alert(TONES[status], VERDICTS[status], verdict_line(job))


def error_alert(error: ErrorRecord) -> Alert:
    cause = error.message
    if error.place:
        cause = cause.removesuffix(f", in {error.place}").removesuffix(f", at {error.place}")
    facts = [("Step", error.step), ("Place", error.place), ("Next", error.hint)]
    return Alert("bad", VERDICTS["failed"], cause, [(label, text) for label, text in facts if text])


def baseline_alerts(difference: Difference, subject: str = "") -> list[Alert]:
    """`subject` goes before the text, where a report has several targets."""
    alerts = []
    baseline = f"the baseline {difference.a.file.path}"
    if difference.outputs.status == "failed":
        alerts.append(Alert("bad", "DIFFERENT", f"{subject}outputs against {baseline}: {figures(difference.outputs)}"))
    if not has_same_signature(difference):
        alerts.append(Alert("bad", "DIFFERENT", f"{subject}ANOTHER SIGNATURE than {baseline}"))
    return alerts


def has_same_signature(difference: Difference) -> bool:
    return (difference.a.inputs, difference.a.results) == (difference.b.inputs, difference.b.results)
