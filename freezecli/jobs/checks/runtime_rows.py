"""What the report's rows for runtimes hold beyond their checks: onnxruntime's own row, and the times."""

import onnxruntime

from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.porting.trials import trials_in
from freezecli.jobs.tuning import timing
from freezecli.recipe.runtime_table import ONNXRUNTIME
from freezecli.report.data import RuntimeRecord
from freezecli.runtimes.child.runner import ChildRunner
from freezecli.verify.verifier import EQUIVALENCE

SECONDS_FOR_TIMING = 2.0
FEWEST_TIMINGS = 5


def check_onnxruntime(staged: Staged) -> None:
    """The file has been verified there by now, so this finds nothing of its own."""
    verification = staged.report.verification
    [check] = [check for check in verification.checks if check.name == EQUIVALENCE]
    record = RuntimeRecord(ONNXRUNTIME, onnxruntime.__version__, check.status, check.reason)
    record.calls = verification.calls
    record.worst = verification.worst
    record.operators = verification.operators
    staged.report.runtimes.append(record)


def check_runtime_speed(staged: Staged) -> None:
    """Each is timed inside its own process, so that handing the arrays over does not count."""
    report = staged.report
    assert staged.context.inputs is not None and report.latency is not None
    records = {record.name: record for record in report.runtimes}
    records[ONNXRUNTIME].milliseconds = report.latency.output_milliseconds
    passed = [name for name in staged.job.recipe.further_runtimes if records[name].status == "passed"]
    with trials_in(passed, staged.context.scratch) as all_trials:
        for trials in all_trials:
            runner = ChildRunner(trials.child, staged.written.path, staged.written.renames)
            call = runner.prepare(staged.job.methods[0], staged.context.inputs.samples[0])
            for _ in range(timing.WARM_UP_CALLS):
                call()
            seconds: list[float] = []
            while len(seconds) < FEWEST_TIMINGS or (
                sum(seconds) < SECONDS_FOR_TIMING and len(seconds) < timing.MOST_ROUNDS
            ):
                call()
                seconds.append(trials.child.seconds)
            records[trials.name].milliseconds = timing.milliseconds(seconds)
            trials.child.stop()
