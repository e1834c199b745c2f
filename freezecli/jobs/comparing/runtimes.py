"""`diff --runtime`: hold an ONNX file, as each runtime runs it, to the other file's answers."""

from collections.abc import Callable, Collection
from pathlib import Path

from freezecli.core.model import Results, Runner, Sample, Source
from freezecli.jobs.porting.blaming import fault_error, module_of, save_fault
from freezecli.jobs.porting.files import graph_in
from freezecli.jobs.porting.locating import locate
from freezecli.jobs.porting.trials import Trials, trials_in
from freezecli.recipe.schema import Recipe
from freezecli.report.data import CheckRecord, Difference, RuntimeRecord
from freezecli.report.verdict import conclude_comparison
from freezecli.runtimes.child.runner import ChildRunner, RejectingByNan
from freezecli.verify.compare import Tolerance
from freezecli.verify.plan import Call
from freezecli.verify.verifier import Verifier


class _Renaming(Runner):
    def __init__(self, runner: Runner, renamed: Callable[[Sample], Sample]) -> None:
        self._runner = runner
        self._renamed = renamed

    def call(self, method: str, sample: Sample) -> Results:
        return self._runner.call(method, self._renamed(sample))


class InRuntimes:
    """`renamed` gives one of the verifier's samples the names that `source` has."""

    def __init__(
        self,
        source: Source,
        recipe: Recipe,
        verifier: Verifier,
        tolerance: Tolerance,
        renamed: Callable[[Sample], Sample],
    ) -> None:
        self._source = source
        self._recipe = recipe
        self._verifier = verifier
        self._tolerance = tolerance
        self._renamed = renamed

    def compare(self, difference: Difference, rejected: Collection[Call]) -> None:
        """`rejected` are the calls on which the file raises in onnxruntime."""
        read = [Path(side.file.path) for side in (difference.a, difference.b)]
        with trials_in(self._recipe.further_runtimes, None, keeps_attributes=True) as all_trials:
            for trials in all_trials:
                record = RuntimeRecord(trials.name, trials.child.version, "not_run", trials.child.runtime.why_not_run)
                difference.runtimes.append(record)
                failed_call: Call | None = self._verifier.plan.calls[0]
                if trials.can_run:
                    failed_call = self._verify(trials, record, difference, rejected)
                if failed_call is not None:
                    self._blame(trials, record, failed_call, read, difference)
                if record.status == "failed":
                    reason = f"in {trials.name}, {record.reason}"
                    difference.outputs.checks.append(CheckRecord("runtimes", "failed", reason))
                trials.child.stop()
        conclude_comparison(difference.outputs)

    def _verify(
        self, trials: Trials, record: RuntimeRecord, difference: Difference, rejected: Collection[Call]
    ) -> Call | None:
        """Returns the call that fails."""

        def load() -> Runner:
            runner = _Renaming(ChildRunner(trials.child, self._source.path), self._renamed)
            return RejectingByNan(runner, [call.sample for call in rejected], self._source.decoder)

        evidence = self._verifier.check(load, self._tolerance)
        record.calls = len(evidence.answered)
        record.worst = max(evidence.outputs, key=lambda output: output.rank, default=None)
        if evidence.failed_call is None:
            record.reason = evidence.why_no_proof()
            record.status = "not_run" if record.reason else "passed"
            if any(call not in rejected for call in evidence.rejected):
                difference.warnings += [f"in {trials.name}, {warning}" for warning in evidence.warnings]
            return None
        assert record.worst is not None
        record.status = "failed"
        figures = record.worst.mismatch or f"error {record.worst.error:.2e} of {record.worst.allowed:.2e} allowed"
        record.reason = f"'{record.worst.name}' differs in {record.worst.call}: {figures}"
        return evidence.failed_call

    def _blame(
        self, trials: Trials, record: RuntimeRecord, call: Call, read: list[Path], difference: Difference
    ) -> None:
        model = graph_in(self._source.path)
        feeds = ChildRunner(trials.child, self._source.path).arrays(self._renamed(call.sample))
        failure = trials.failure(model, feeds, self._tolerance)
        fault = failure and locate(trials, model, feeds, self._tolerance, failure)
        if not fault:
            return
        error = fault_error(fault, module_of(fault.node))
        record.status = "failed"
        record.reason = "it" + error.message.removeprefix(trials.name)
        saved = save_fault(fault, trials, record, self._recipe.report, read)
        mending = f"`freezecli export-onnx {self._source.path} --runtime {trials.name}` tries other forms."
        difference.warnings.append(f"{error.hint} {saved} {mending}")
