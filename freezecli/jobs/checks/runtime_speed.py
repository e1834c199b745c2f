"""Time the file in each runtime that it has passed in, for --bench."""

from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.porting.trials import trials_in
from freezecli.jobs.tuning import timing
from freezecli.runtimes.child.runner import ChildRunner

SECONDS_FOR_TIMING = 2.0
FEWEST_TIMINGS = 5


def check_runtime_speed(staged: Staged) -> None:
    """Each is timed inside its own process, so that handing the arrays over does not count."""
    report = staged.report
    assert staged.context.inputs is not None
    records = {record.name: record for record in report.runtimes}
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
