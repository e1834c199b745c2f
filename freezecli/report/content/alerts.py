"""What a report opens with: the verdict or the error, what differs from the baseline, and warnings."""

from freezecli.report.content.blocks import Alert, Tone
from freezecli.report.content.evidence import figures, verdict_line
from freezecli.report.data import Difference, ErrorRecord, Report, Verdict
from freezecli.report.phrases import VERDICTS

TONES: dict[Verdict, Tone] = {"passed": "good", "failed": "bad", "skipped": "unsure"}


def alerts_of(job: Report) -> list[Alert]:
    """A part has none: the whole speaks for it."""
    if job.part is not None:
        return []
    warnings = [Alert("unsure", "warning", warning) for warning in job.warnings]
    return [verdict_alert(job), *baseline_alerts(job), *warnings]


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


def baseline_alerts(job: Report, subject: str = "") -> list[Alert]:
    """`subject` goes before the text, where a report has several targets."""
    texts = []
    for difference in differences_of(job):
        baseline = f"the baseline {difference.a.file.path}"
        if difference.outputs.status == "failed":
            texts.append(f"outputs against {baseline}: {figures(difference.outputs)}")
        if not has_same_signature(difference):
            texts.append(f"ANOTHER SIGNATURE than {baseline}")
    return [Alert("bad", "DIFFERENT", subject + text) for text in texts]


def differences_of(job: Report) -> list[Difference]:
    return [file.baseline for file in [job, *job.parts] if file.baseline]


def has_same_signature(difference: Difference) -> bool:
    return (difference.a.inputs, difference.a.results) == (difference.b.inputs, difference.b.results)
