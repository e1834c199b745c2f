"""Try each tuning pass on top of those kept. A candidate is written, reloaded, timed, and verified if it wins."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from freezecli.base.destination import companions
from freezecli.base.errors import cause_of, is_out_of_memory
from freezecli.base.file_formats import Format
from freezecli.core.safeguards import Safeguard, implies
from freezecli.core.steps import Context, Written
from freezecli.jobs.job import Job, run_steps
from freezecli.jobs.tuning import timing
from freezecli.jobs.verifying import plan_for, tolerance_for, verifier_for
from freezecli.recipe.pass_table import FUSION_PASSES, PASSES
from freezecli.recipe.schema import PassStep
from freezecli.report.data import Candidate, Report, Tuning
from freezecli.verify.evidence import Evidence
from freezecli.verify.inputs.samples import describe
from freezecli.verify.verifier import Verifier


class _Rejected(Exception):
    """Why a candidate is out, however fast it is."""


def tune(job: Job, context: Context, scratch: Path, progress: Callable[[str], None]) -> tuple[Job, Tuning]:
    """Return the job with the passes that won, and the account of it. Candidates are written to `scratch`."""
    assert context.inputs is not None
    device = job.source.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    tuning = Tuning(f"{device} ({hardware})", describe(context.inputs.samples[0], {}))
    progress("tuning: the model without candidates")
    try:
        search = _Search(_without_default_fusions(job), context, scratch, progress)
    except _Rejected:
        pass  # even the untuned model fails, which verification will go on to explain
    else:
        tuning.candidates = search.run()
        job = search.best
    used = [wanted for wanted in job.recipe.passes if wanted.is_custom or set(wanted.levels) & set(job.levels)]
    tuning.recipe = ["tune: false", f"passes: [{', '.join(map(_as_yaml, used))}]"]
    if job.output_format is Format.ONNX:
        # They decide which operators the fusions use.
        opset = job.recipe.model_dump(include={"opset"}, exclude_defaults=True)
        tuning.recipe += [f"{key}: {value}" for key, value in opset.items()]
        if job.recipe.runtime:
            tuning.recipe.append(f"runtime: [{', '.join(job.recipe.runtime)}]")
    return job, tuning


class _Search:
    def __init__(self, job: Job, context: Context, scratch: Path, progress: Callable[[str], None]) -> None:
        assert context.inputs is not None
        self.best = job
        self._context = context
        self._scratch = scratch
        self._progress = progress
        self._untuned = job
        self._untuned_file = self._write(job, Candidate([]))
        self._first_call = plan_for(job, context.inputs, self._untuned_file).calls[0]
        self._best_call = self._timed_call(self._untuned_file)

    def run(self) -> list[Candidate]:
        candidates = []
        for row in map(PASSES.__getitem__, self.best.tunable_passes):
            if self._missing([row.name]):
                candidates.append(self._attempt([row.name]))
            timed = [candidate.passes for candidate in candidates if candidate.nodes_changed]
            if row.partner and self._missing([row.partner]) and [row.partner] in timed and [row.name] in timed:
                candidates.append(self._attempt(self._missing([row.partner, row.name])))
        return candidates

    def _missing(self, names: Sequence[str]) -> list[str]:
        kept = {wanted.name for wanted in self.best.recipe.passes}
        return [name for name in names if name not in kept]

    def _attempt(self, names: list[str]) -> Candidate:
        self._progress(f"tuning: {' and '.join(names)}")
        candidate = Candidate(names)
        job = _with_passes(self.best, names)
        try:
            written = self._write(job, candidate)
            call = self._timed_call(written)
            race = timing.race(self._best_call, call, job.source.device, ends_once_decided=True)
            if race.is_won:
                self._verify(written)
        except _Rejected as rejection:
            candidate.reason = str(rejection)
            return candidate
        except Exception as error:  # a kernel that this machine lacks fails in any way; the candidate is not kept
            if is_out_of_memory(error):
                raise
            candidate.reason = f"fails: {cause_of(error)}"
            return candidate
        candidate.milliseconds_before = timing.milliseconds(race.before)
        candidate.milliseconds_after = timing.milliseconds(race.after)
        candidate.speedup = race.shown_speedup
        candidate.interval = race.shown_interval
        if race.is_won:
            candidate.kept = True
            candidate.reason = "faster"
            self.best = job
            self._best_call = call
        else:
            candidate.reason = "slower" if race.interval[1] < 1 else "within the noise"
        return candidate

    def _write(self, job: Job, candidate: Candidate) -> Written:
        report = Report("tune")
        job.reclaim_memory()
        drafts = run_steps(job.steps(), dataclasses.replace(self._context, report=report, is_replay=True))
        own_records = [record for record in report.passes if record.name in candidate.passes]
        candidate.nodes_changed = sum(record.nodes_changed for record in own_records)
        if candidate.passes and not candidate.nodes_changed:
            raise _Rejected("nothing to change")
        _remove_file(self._scratch, job)
        return drafts[-1].write(self._scratch)

    def _timed_call(self, written: Written) -> Callable[[], object]:
        """The first call, in a load of its own: TorchScript specialises on the first sizes that it sees."""
        self.best.reclaim_memory()
        call = self.best.open(written).prepare(self._first_call.method, self._first_call.sample)
        try:
            with torch.no_grad():
                call()
        except Exception as error:  # a file rejects an input with whatever its runtime raises
            if is_out_of_memory(error):
                raise
            raise _Rejected(f"fails: {cause_of(error)}") from error
        return call

    @functools.cached_property
    def _verifier(self) -> Verifier:
        return verifier_for(self._untuned, self._context, self._untuned_file)

    @functools.cached_property
    def _safeguards(self) -> list[Safeguard]:
        """Those that the untuned file needs, and that the job will add."""
        return self._evidence(self._write(self._untuned, Candidate([]))).safeguards

    def _evidence(self, written: Written) -> Evidence:
        job = self._untuned
        job.reclaim_memory()
        return self._verifier.check(
            lambda: job.open(written),
            tolerance_for(job),
            can_add=lambda safeguard: isinstance(safeguard, job.safeguard_kinds),
        )

    def _verify(self, written: Written) -> None:
        evidence = self._evidence(written)
        if evidence.failed_call is not None:
            worst = max(evidence.outputs, key=lambda record: record.severity)
            raise _Rejected(f"does not verify: {worst.mismatch or f'{worst.severity:.1f} times the tolerance'}")
        for safeguard in evidence.safeguards:
            if not any(implies(known, safeguard) for known in self._safeguards):
                raise _Rejected("does not verify: it is wrong on inputs that the untuned file answers")


def _remove_file(path: Path, job: Job) -> None:
    """The best so far may still map its weights, which must therefore not be overwritten in place."""
    for part in [path, *companions(path, job.output_format)]:
        with contextlib.suppress(OSError):
            part.unlink()


def _without_default_fusions(job: Job) -> Job:
    """They have to win like any candidate. Those that a recipe lists stay."""
    if "passes" in job.recipe.model_fields_set:
        return job
    passes = [wanted for wanted in job.recipe.passes if wanted.name not in FUSION_PASSES]
    return dataclasses.replace(job, recipe=job.recipe.model_copy(update={"passes": passes}))


def _with_passes(job: Job, names: Sequence[str]) -> Job:
    """Tuning passes go last, in the order of the table."""
    passes = [*job.recipe.passes, *(PassStep(name=name) for name in names)]
    order = job.tunable_passes
    passes.sort(key=lambda wanted: order.index(wanted.name) if wanted.name in order else -1)
    return dataclasses.replace(job, recipe=job.recipe.model_copy(update={"passes": passes}))


def _as_yaml(wanted: PassStep) -> str:
    if wanted.level:
        return json.dumps(wanted.model_dump(exclude_defaults=True), default=repr)
    name = json.dumps(wanted.name) if wanted.is_custom else wanted.name
    return f"{{{name}: {json.dumps(wanted.options, default=repr)}}}" if wanted.options else name
