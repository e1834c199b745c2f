"""Hold the staged file to its source's answers, on the given inputs and on probes."""

import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.core.findings import Finding
from freezecli.core.model import Inputs, Runner
from freezecli.core.safeguards import Safeguard
from freezecli.core.steps import Draft, Step
from freezecli.jobs.checks.mismatches import mismatch_error
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.describing import observed_signature
from freezecli.jobs.job import Job, run_steps
from freezecli.jobs.verifying import tolerance_for, verifier_for
from freezecli.recipe.pass_table import PRECISION_PASS
from freezecli.report.data import OutputRecord, Report
from freezecli.verify.blame import errors_in_step, find_blame
from freezecli.verify.calling import repeatable
from freezecli.verify.compare import Tolerance
from freezecli.verify.evidence import Evidence
from freezecli.verify.inputs.resolve import flags_to_add, why_no_inputs
from freezecli.verify.inputs.samples import Trial
from freezecli.verify.plan import Call


def check_equivalence(staged: Staged) -> Finding:
    inputs = staged.context.inputs
    if inputs is not None:
        return _Comparison(staged, inputs).run()
    staged.open()  # it must at least load
    job = staged.job
    reason = why_no_inputs(job.source, Trial.of(job.source, job.methods))
    flags = flags_to_add(job.source.signature(job.methods[0]) or [])
    return Finding.not_run(f"{reason}. {flags}")


def needs_draft_in_torch(job: Job, draft: Draft) -> bool:
    return job.recipe.verify and (_may_hide_overflow(job) or draft.has_branches())


def _may_hide_overflow(job: Job) -> bool:
    """On a CPU, onnxruntime computes most float16 operators in float32, which hides overflow that a GPU would show."""
    return job.output_format is Format.ONNX and job.dtype == "float16"


class _Comparison:
    def __init__(self, staged: Staged, inputs: Inputs) -> None:
        self._staged = staged
        self._job = staged.job
        self._inputs = inputs
        self._replay = dataclasses.replace(staged.context, report=Report("replay"), is_replay=True)
        self._verifier = verifier_for(staged.job, staged.context, staged.written)
        self._tolerance = tolerance_for(staged.job)
        self._excluded = self._calls_that_checks_would_reject()
        self._outputs_without_cast: list[OutputRecord] = []
        staged.verifier = self._verifier
        staged.calls_left_out = list(self._excluded)

    def run(self) -> Finding:
        job = self._job
        evidence = self._check(self._staged.open, self._tolerance)
        if evidence.passed and _may_hide_overflow(job):
            strictly_half = self._check_in_torch(evidence)
            if not strictly_half.passed:
                return self._finding(strictly_half, job.steps(), self._tolerance)
        if evidence.passed and self._tolerance.is_widened:
            # A tolerance that allows for half precision would also let a faulty pass through.
            steps = _without_cast(job.steps())
            tolerance = self._tolerance.without_cast()
            job.reclaim_memory()
            self._excluded += evidence.rejected  # a draft may lack checks that its file has
            uncast = self._check(run_steps(steps, self._replay)[-1].runner, tolerance)
            self._outputs_without_cast = uncast.outputs
            if not uncast.passed:
                return self._finding(uncast, steps, tolerance)
        return self._finding(evidence, job.steps(), self._tolerance)

    def _check(self, load: Callable[[], Runner], tolerance: Tolerance) -> Evidence:
        return self._verifier.check(load, tolerance, leave_out=self._excluded, can_add=self._can_add)

    def _check_in_torch(self, of_the_file: Evidence) -> Evidence:
        draft = self._staged.draft_in_torch
        assert draft is not None
        return self._verifier.check(draft.runner, self._tolerance, leave_out=[*self._excluded, *of_the_file.rejected])

    def _can_add(self, safeguard: Safeguard) -> bool:
        return isinstance(safeguard, self._job.safeguard_kinds) and safeguard not in self._replay.safeguards

    def _calls_that_checks_would_reject(self) -> list[Call]:
        """With --no-checks, the file need not answer these rightly."""
        job = self._job
        if not (job.recipe.no_checks and self._staged.written.conditions):
            return []
        with tempfile.TemporaryDirectory(dir=self._replay.scratch) as folder:
            checked = run_steps(job.with_checks().steps(), self._replay)[-1].write(Path(folder, "checked"))
            return self._verifier.check(lambda: job.open(checked), self._tolerance, can_add=self._can_add).rejected

    def _finding(self, evidence: Evidence, steps: Sequence[Step], tolerance: Tolerance) -> Finding:
        """`steps` made what the evidence is of, and `tolerance` is what that was held to."""
        if evidence.safeguards and evidence.failed_call is None:
            return Finding.needs(evidence.safeguards)
        self._record(evidence)
        report = self._staged.report
        if evidence.failed_call is not None:
            self._job.reclaim_memory()
            blame, layer_errors = find_blame(steps, self._replay, self._verifier, evidence.failed_call, tolerance)
            report.verification.blame = blame
            report.layer_errors = layer_errors
            assert report.verification.worst is not None
            return Finding.failed(mismatch_error(report.verification.worst, blame, self._job.dtype))
        self._staged.evidence = evidence
        self._record_branches(evidence)
        self._record_layer_errors()
        answers = self._verifier.answers_to(self._job.methods[0])
        self._staged.observed_signature = observed_signature(self._inputs, answers)
        if reason := evidence.why_no_proof():
            return Finding.not_run(reason)
        return Finding.passed()

    def _record(self, evidence: Evidence) -> None:
        report = self._staged.report
        report.verification = dataclasses.replace(
            self._verifier.account(evidence, self._job.dtype),
            checks=report.verification.checks,
            operators=report.verification.operators,
            outputs_without_cast=self._outputs_without_cast,
        )
        for warning in [*evidence.warnings, *self._verifier.limits(evidence)]:
            report.warn(warning)

    def _record_branches(self, evidence: Evidence) -> None:
        draft = self._staged.draft_in_torch
        if draft is None or not draft.has_branches():
            return
        # A probe is no substitute for a real input that takes an arm.
        calls = [(call.method, call.sample) for call in evidence.answered if call.must_be_answered]
        with repeatable(0):
            arms = draft.observe(calls, outputs=False).arms
        report = self._staged.report
        missed = [arm for arm, is_reached in arms.items() if not is_reached]
        report.verification.reached_branches = [arm for arm in arms if arm not in missed]
        report.verification.unreached_branches = missed
        if missed:
            report.warn(f"no input reached {listing(missed, 1)}; add an --input-file that does")

    def _record_layer_errors(self) -> None:
        """Only a page shows them, and they cost a further run of the steps."""
        job = self._job
        has_page = any(path.suffix.lower() == ".html" for path in job.recipe.report)
        if job.dtype and has_page:
            first_call = self._verifier.plan.calls[0]
            self._staged.report.layer_errors = errors_in_step(PRECISION_PASS, job.steps(), self._replay, first_call)


def _without_cast(steps: Sequence[Step]) -> list[Step]:
    """The steps up to the last pass, but for the cast."""
    last = max(index for index, step in enumerate(steps) if step.is_pass or step.name == "add_safeguards")
    return [step for step in steps[: last + 1] if step.name != PRECISION_PASS]
