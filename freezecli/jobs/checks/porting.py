"""What the checks in further runtimes share: one staged file, in one runtime."""

import copy
from collections.abc import Callable, Collection

import onnx_ir as ir

from freezecli.base.errors import VerificationError
from freezecli.core.examples import Batches
from freezecli.core.results import Sample
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.jobs.checks.lossy_metrics import judge_by_gates
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.porting.blaming import advice_on, fault_error, module_of, save_fault
from freezecli.jobs.porting.files import feeds_for, flat_copy, graph_in
from freezecli.jobs.porting.locating import Fault
from freezecli.jobs.porting.mending import Mender
from freezecli.jobs.porting.trials import Trials
from freezecli.report.data import Blame, RuntimeRecord
from freezecli.runtimes.child.runner import ChildRunner, RejectingByNan
from freezecli.verify.compare import Tolerance
from freezecli.verify.plan import Call


class Port:
    def __init__(self, staged: Staged, trials: Trials, mender: Mender) -> None:
        self.staged = staged
        self.trials = trials
        self.mender = mender
        records = staged.report.runtimes
        if trials.name not in [record.name for record in records]:
            records.append(RuntimeRecord(trials.name, "", "not_run", trials.child.runtime.why_not_run))
        self.record = next(record for record in records if record.name == trials.name)
        if not trials.can_run:
            self.record.version = trials.child.version

    def settled(self, check: Callable[[], VerificationError | None]) -> VerificationError | None:
        """Run a check, note a failure in the runtime's record, and free what the runtime holds."""
        error = check()
        self.trials.child.stop()
        if error is not None:
            self.record.status = "failed"
            self.record.reason = error.message
        return error

    def runner(self, rejected: Collection[Call] = ()) -> RejectingByNan:
        """`rejected` are the calls on which the file raises in onnxruntime."""
        written = self.staged.written
        runner = ChildRunner(self.trials.child, written.path, written.renames)
        return RejectingByNan(runner, [call.sample for call in rejected], self.staged.job.source.decoder)

    def hold_to_objections(self) -> VerificationError | None:
        """For what the runtime is known not to take. That needs no run."""
        if not self.trials.child.runtime.has_objections():
            return None
        assert self.staged.context.inputs is not None
        if not self.trials.objected_node(self._graph()):
            return None
        fault = self.mend(self.staged.context.inputs.samples[0], None)
        if fault is not None:
            return self.blame(fault)
        return VerificationError(f"{self.trials.name} does not support the file", "Try another --opset.")

    def hold_to_gates(self, examples: Batches) -> VerificationError | None:
        """A lossy file is measured in each runtime, whose kernels round in their own ways."""
        record = copy.deepcopy(self.staged.report.quantization)
        if record is None:
            return None
        error = judge_by_gates(self.staged, record, examples, [self.runner]).error
        self.record.metrics = record.outputs
        if error is None:
            return None
        return VerificationError(f"in {self.trials.name}, {error.message}", error.hint)

    def mend(self, sample: Sample, tolerance: Tolerance | None) -> Fault | None:
        """Have the mender find what makes the runtime right on a sample. Returns a fault that nothing mends."""
        self.staged.context.progress(f"looking for the nodes that {self.trials.name} fails on")
        written = self.staged.written
        feeds = feeds_for(self.trials, written.path, written.renames, sample)
        return self.mender.mend_graph(self.trials, self._graph(), feeds, tolerance)

    def blame(self, fault: Fault, module: str | None = None, operator: str | None = None) -> VerificationError:
        if module is None:
            module = module_of(fault.node)
        error = fault_error(fault, module, operator)
        if self.mender.needs:
            return error  # the job runs again, and may not get here
        job = self.staged.job
        self.staged.report.verification.blame = Blame(self.trials.name, module, name="check_runtimes")
        saved = save_fault(fault, self.trials, self.record, job.recipe.report, [*job.source.files, self.staged.output])
        return VerificationError(error.message, f"{error.hint} {saved}\n{advice_on(fault)}")

    def _graph(self) -> ir.Model:
        draft = self.staged.draft
        return flat_copy(draft.model) if isinstance(draft, OnnxDraft) else graph_in(self.staged.written.path)
