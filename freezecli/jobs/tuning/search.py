"""Try each tuning pass on top of those kept so far. A candidate is written, reloaded, verified and then timed."""

import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from freezecli.base.errors import cause_of, is_out_of_memory
from freezecli.core.model import Inputs
from freezecli.jobs.base import Job
from freezecli.jobs.tuning import timing
from freezecli.jobs.verification import Evidence, gather_evidence
from freezecli.recipe.schema import TUNING_PASSES, PassStep
from freezecli.report.data import Candidate, Report, Tuning
from freezecli.verify.check import all_pass, differences
from freezecli.verify.inputs.samples import describe

# Fused kernels prefer channels_last, so the two may win together where the layout loses alone.
TOGETHER = {"fuse_conv_activation": "channels_last"}


class _Rejected(Exception):
    """Why a candidate is out before it is timed."""


def tune(job: Job, inputs: Inputs, scratch: Path, progress: Callable[[str], None]) -> Tuning:
    """Leaves the job's recipe with the passes that won. Candidates are written to `scratch`, one at a time."""
    search = _Search(job, inputs, scratch, progress)
    device = job.source.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    tuning = Tuning(f"{device} ({hardware})", describe(inputs.samples[0], {}))
    for name in TUNING_PASSES if search.start() else ():
        if name not in search.names:
            tuning.candidates.append(search.attempt([name]))
        if TOGETHER.get(name, name) not in [*search.names, name] and tuning.candidates[-1].nodes_changed:
            tuning.candidates.append(
                search.attempt([each for each in (TOGETHER[name], name) if each not in search.names])
            )
    job.recipe = job.recipe.model_copy(update={"passes": search.steps})
    tuning.recipe = ["tune: false", f"passes: [{', '.join(map(_as_yaml, search.steps))}]"]
    return tuning


class _Search:
    def __init__(self, job: Job, inputs: Inputs, scratch: Path, progress: Callable[[str], None]) -> None:
        self.steps = list(job.recipe.passes)
        self._job = job
        self._inputs = inputs
        self._scratch = scratch
        self._progress = progress
        self._evidence: Evidence | None = None

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps]

    def start(self) -> bool:
        """False if even the untuned model fails, which verification will go on to explain."""
        self._progress("tuning: the model without candidates")
        self._draft(self.steps)
        try:
            self._best = self._verified_call()
        except _Rejected:
            return False
        return True

    def attempt(self, names: Sequence[str]) -> Candidate:
        self._progress(f"tuning: {' and '.join(names)}")
        candidate = Candidate(list(names))
        steps = _in_order([*self.steps, *(PassStep(name=name) for name in names)])
        try:
            report = self._draft(steps)
            candidate.nodes_changed = sum(step.nodes_changed for step in report.passes if step.name in names)
            if not candidate.nodes_changed:
                raise _Rejected("nothing to change")
            call = self._verified_call()
            race = timing.race(self._best, call, self._job.source.device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            candidate.reason = str(error) if isinstance(error, _Rejected) else f"fails: {cause_of(error)}"
            return candidate
        before, after = (round(1000 * statistics.median(each), 4) for each in (race.before, race.after))
        candidate.milliseconds_before, candidate.milliseconds_after = before, after
        candidate.speedup, candidate.interval = round(race.speedup, 3), [round(each, 3) for each in race.interval]
        candidate.kept = race.is_won
        candidate.reason = "faster" if race.is_won else "slower" if race.interval[1] < 1 else "within the noise"
        if race.is_won:
            self.steps, self._best = steps, call
        return candidate

    def _draft(self, steps: list[PassStep]) -> Report:
        report = Report("tune")
        self._job.recipe = self._job.recipe.model_copy(update={"passes": steps})
        self._job.prepare(self._inputs, report, lambda _: None)
        return report

    def _verified_call(self) -> Callable[[], Any]:
        job, report = self._job, Report("tune")
        job.write(self._scratch, report)
        job.forget_draft()
        evidence = self._evidence = self._evidence or gather_evidence(job, self._inputs)
        records = differences(job.open(self._scratch, report), evidence.reference, evidence.tolerance)
        if not all_pass(records):
            worst = max(records, key=lambda record: record.severity)
            raise _Rejected(f"does not verify: {worst.mismatch or f'{worst.severity:.1f} times the tolerance'}")
        # A load of its own: TorchScript specialises on the first sizes that it sees.
        runner: Any = job.open(self._scratch, report)
        first = evidence.plan.calls[0]
        call: Callable[[], Any] = runner.prepare(first.method, first.sample)
        return call


def _in_order(steps: list[PassStep]) -> list[PassStep]:
    order = list(TUNING_PASSES)
    return sorted(steps, key=lambda step: order.index(step.name) if step.name in order else -1)


def _as_yaml(step: PassStep) -> str:
    name = json.dumps(step.name) if ":" in step.name else step.name
    return f"{{{name}: {json.dumps(step.options, default=repr)}}}" if step.options else name
