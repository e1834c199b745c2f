"""Stage a file for each part of a pipeline, and check them together."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path

from freezecli.base.digests import stamp_of
from freezecli.base.errors import VerificationError
from freezecli.base.names import listing
from freezecli.core.examples import Batches
from freezecli.core.findings import Finding
from freezecli.core.model import Inputs
from freezecli.core.pipeline import Pipeline
from freezecli.formats.python.source import CapturedSource
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.choose import new_job
from freezecli.jobs.parts.examples import RealCalls, whole_inputs
from freezecli.jobs.parts.files import PartFiles
from freezecli.jobs.parts.settings import part_path, settings_by_part
from freezecli.jobs.parts.whole import Whole
from freezecli.jobs.produce import PUBLISHING, produce
from freezecli.jobs.quantizing.limits import tightened
from freezecli.jobs.settings import check_metric
from freezecli.recipe.schema import Recipe
from freezecli.report.data import CheckRecord, PartRecord, PipelineRecord, Report
from freezecli.report.verdict import verdict_of
from freezecli.verify.inputs.holdout import split_examples

# How often the quantized parts are written, each time with tighter gates, until they hold the gates together.
MOST_ATTEMPTS = 3
# Losses do not add up exactly.
MARGIN = 1.5


def produce_part(
    source: CapturedSource,
    recipe: Recipe,
    output: Path,
    report: Report,
    progress: Callable[[str], None],
    before_publishing: Callable[[Staged], None] = lambda _: None,
) -> None:
    if fixed := [name for name in source.fixed_axes() if name in ("batch", "past")]:
        report.warn(f"the model allows only one size of {listing(fixed)}")
    job = new_job(report.command, source, recipe)
    produce(job, stamp_of(source.files[0]), output, report, progress, before_publishing)


class Production:
    """`stage` is the path that the output would have in the staging folder."""

    def __init__(
        self,
        pipeline: Pipeline,
        sources: Mapping[str, CapturedSource],
        recipe: Recipe,
        stage: Path,
        progress: Callable[[str], None],
    ) -> None:
        self._pipeline = pipeline
        self._sources = dict(sources)
        self._recipe = recipe
        self._settings = settings_by_part(pipeline, sources, recipe)
        self._stage = stage
        self._scratch = stage.parent.parent
        self._progress = progress
        self._files: dict[str, PartFiles] = {}
        self._reports: dict[str, Report] = {}
        self._record = PipelineRecord(pipeline.action)
        self._held_out: Batches | None = None

    def run(self, report: Report) -> None:
        """`report` comes to describe the last part and the whole, and to hold the other parts' reports."""
        check_metric(self._recipe)
        self._progress("finding inputs")
        inputs = self._find_inputs(report)
        self._reports = {name: dataclasses.replace(copy.deepcopy(report), part=name) for name in self._sources}
        # What concerns the whole is said once, in the last part's report.
        *others, last = self._reports
        for name in others:
            self._reports[name].warnings.clear()
        blank = copy.deepcopy(self._reports)
        try:
            for name in self._sources:
                self._write(name)
            for attempt in range(1, MOST_ATTEMPTS + 1):
                whole = Whole(self._pipeline, self._files, inputs, self._recipe, self._record)
                try:
                    return self._check(whole, self._reports[last])
                except VerificationError:
                    if whole.missed_gate is None or attempt == MOST_ATTEMPTS:
                        raise
                    if not self._widen(MARGIN * whole.missed_gate.severity, blank):
                        raise
        finally:
            self._describe(report)

    def _find_inputs(self, report: Report) -> Inputs:
        jobs = {name: new_job(report.command, source, self._settings[name]) for name, source in self._sources.items()}
        inputs = whole_inputs(self._pipeline, self._recipe, list(jobs.values()), report)
        lossy = [name for name, job in jobs.items() if job.is_lossy]
        if inputs.real is None or not lossy:
            return inputs
        split = split_examples(inputs.real, lambda _: True)
        self._held_out = split.held_out
        fed = [name for name in lossy if name != self._pipeline.entry]
        if fed:
            self._progress("running the model on the examples")
            for name, calls in RealCalls(self._pipeline, self._sources).by_part(split, fed).items():
                self._sources[name] = self._sources[name].with_hints(real=calls, real_origin=inputs.real_origin)
        return inputs

    def _write(self, name: str) -> None:
        source = self._sources[name]

        def keep(checked: Staged) -> None:
            self._files[name] = PartFiles.of(checked, source, self._scratch)

        def progress(text: str) -> None:
            if not text.startswith(PUBLISHING):  # it only goes to the staging folder
                self._progress(text)

        self._progress(f"starting on the part {name}")
        produce_part(source, self._settings[name], part_path(self._stage, name), self._reports[name], progress, keep)

    def _widen(self, factor: float, blank: Mapping[str, Report]) -> bool:
        """Write the quantized parts again, for a loss so many times smaller. Returns whether any could be."""
        has_changed = False
        for name, earlier in list(self._reports.items()):
            if earlier.quantization is None or not self._files[name].job.quantizes:
                continue
            settings = self._settings[name]
            gates = settings.gates.model_copy(update=tightened(earlier.quantization, factor))
            self._settings[name] = settings.model_copy(update={"gates": gates})
            self._reports[name] = copy.deepcopy(blank[name])
            try:
                self._write(name)
                has_changed = True
            except VerificationError:
                self._settings[name] = settings
                self._reports[name] = earlier
        if has_changed:
            self._record = PipelineRecord(self._pipeline.action)
        return has_changed

    def _check(self, whole: Whole, report: Report) -> None:
        if self._recipe.verify:
            self._progress("verifying the parts together")
            has_random_part = any(own.verification.random_outputs for own in self._reports.values())
            self._note("whole", whole.check_equivalence(self._scratch, report.warn, has_random_part=has_random_part))
        else:
            self._note("whole", Finding.not_run("--no-verify was given"))
        if self._recipe.verify and any(part.job.is_lossy for part in self._files.values()):
            self._progress("measuring the parts together")
            self._note("whole_lossy_metrics", whole.check_lossy_metrics(self._held_out))
        if self._recipe.metric:
            self._progress("running the metric")
            self._note("own_metric", whole.check_own_metric(report))
        verdict, reason = verdict_of(self._record.verification.checks)
        if self._recipe.gates.require_verification and verdict != "passed":
            error = VerificationError("gate require_verification failed: the whole was not verified", str(reason))
            self._note("require_verification", Finding.failed(error))

    def _note(self, check: str, finding: Finding | None) -> None:
        if finding is None:
            return
        self._record.verification.checks.append(CheckRecord(check, finding.status, finding.reason))
        if finding.error:
            raise finding.error

    def _describe(self, report: Report) -> None:
        for name, own in self._reports.items():
            status, _ = verdict_of(own.verification.checks)
            record = PartRecord(name, part_path(self._stage, name).name, status, worst=own.verification.worst)
            record.calls = own.verification.calls
            if own.output:
                record.bytes = own.output.total_bytes
            if own.quantization:
                record.precision = own.quantization.mode
            self._record.parts.append(record)
        *others, last = self._reports.values()
        report.restore(last)
        report.parts = others
        report.pipeline = self._record
