"""The checks of a pipeline as a whole: the source runs with the written files in place of its parts."""

from collections.abc import Callable, Mapping
from pathlib import Path

from freezecli.base.errors import FreezeError, UnsupportedError, VerificationError
from freezecli.base.names import counted, listing
from freezecli.core.examples import Batches
from freezecli.core.findings import Finding
from freezecli.core.model import TORCH, Inputs, Results, Runner, Sample
from freezecli.core.pipeline import Pipeline
from freezecli.jobs.checks.lossy_metrics import answer_of
from freezecli.jobs.checks.own_metric import Scored, judge_by_metric
from freezecli.jobs.parts.files import PartFiles, eager_parts
from freezecli.jobs.quantizing.limits import Limits, Reading
from freezecli.recipe.schema import Recipe
from freezecli.report.data import ExampleCounts, OutputRecord, PipelineRecord, Quantization, Report
from freezecli.verify.calling import repeatable
from freezecli.verify.compare import Tolerance
from freezecli.verify.metrics import Meter
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.verifier import Verifier

# The default gates of the whole are those of its coarsest part.
COARSEST_FIRST = ("int4", "int8-static", "int8", None)


class _Seeded(Runner):
    """The code around the parts runs in torch on both sides. With one seed, what it draws is no chance."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def call(self, method: str, sample: Sample) -> Results:
        with repeatable(0):
            return self._runner.call(method, sample)


class Whole:
    def __init__(
        self, pipeline: Pipeline, parts: Mapping[str, PartFiles], inputs: Inputs, recipe: Recipe, record: PipelineRecord
    ) -> None:
        self._pipeline = pipeline
        self._parts = parts
        self._inputs = inputs
        self._recipe = recipe
        self._record = record
        # The gate that the lossy files miss together, if they miss one.
        self.missed_gate: Reading | None = None

    def check_equivalence(self, scratch: Path, warn: Callable[[str], None], *, has_random_part: bool) -> Finding:
        def opened(runner: Runner) -> Runner:
            return runner if has_random_part else _Seeded(runner)

        jobs = [part.job for part in self._parts.values()]
        engines = (TORCH, jobs[0].runtime.engine)
        tolerance = Tolerance(self._recipe.rtol, self._recipe.atol)
        if any(job.narrows for job in jobs):
            tolerance = tolerance.without_cast()
        verifier = Verifier(lambda: opened(self._pipeline.reference()), self._plan(), engines, scratch=scratch)
        evidence = verifier.check(lambda: opened(self._chained(PartFiles.open_exact)), tolerance)
        self._record.verification = verifier.account(evidence, None)
        for warning in [*evidence.warnings, *verifier.limits(evidence)]:
            warn(f"as a whole: {warning}")
        if evidence.passed:
            reason = evidence.why_no_proof()
            return Finding.not_run(f"as a whole, {reason}") if reason else Finding.passed()

        def passes_with(files: list[str]) -> bool:
            def load() -> Runner:
                runners = eager_parts(self._parts) | {name: self._parts[name].open_exact() for name in files}
                return opened(self._pipeline.chained(runners))

            return verifier.check(load, tolerance, up_to=evidence.failed_call).passed

        worst = self._record.verification.worst
        assert worst is not None
        return Finding.failed(self._mismatch(worst, passes_with))

    def _plan(self) -> Plan:
        plan = Plan(self._inputs)
        for number, sample in enumerate(self._inputs.samples, start=1):
            plan.calls.append(Call("forward", sample, f"the run on input {number}"))
        if not self._pipeline.hints.is_stock:
            plan.calls.insert(1, Call("forward", self._inputs.samples[0], "a second run on input 1"))
        for number, sample in enumerate(self._pipeline.resized, start=1):
            plan.calls.append(Call("forward", sample, f"run {number} at other sizes", kind=Kind.SIZES))
        return plan

    def _mismatch(self, worst: OutputRecord, passes_with: Callable[[list[str]], bool]) -> FreezeError:
        figures = worst.mismatch or f"error {worst.error:.2e}, where the tolerance allows {worst.allowed:.2e}"
        message = f"with its parts in files, result '{worst.name}' differs from the source in {worst.call}: {figures}"
        if not passes_with([]):
            hint = (
                f"The model uses more of {listing(list(self._parts))} than arguments and results, "
                "such as an attribute that a call sets, or an argument that it writes to.\n"
                "Make that an argument or a result, or name a larger module."
            )
            return UnsupportedError(message, hint)
        for name in self._parts:
            if not passes_with([name]):
                hint = f"The file of '{name}' alone does that. If the error is small and acceptable, raise --atol."
                return VerificationError(message, hint)
        return VerificationError(message, "The files' rounding adds up to that. If it is acceptable, raise --atol.")

    def check_lossy_metrics(self, examples: Batches | None) -> Finding:
        """Each file has held the gates on its source's inputs. Here it gets those of the other files."""
        if not examples:
            return Finding.not_run("there are no real examples to measure the files on")
        jobs = [part.job for part in self._parts.values() if part.job.is_lossy]
        coarsest = min(jobs, key=lambda job: COARSEST_FIRST.index(job.recipe.quantize_mode))
        settings = coarsest.recipe.model_copy(update={"gates": self._recipe.gates})
        limits = Limits(settings, is_quantized=coarsest.quantizes)
        modes = dict.fromkeys(str(job.recipe.quantize_mode if job.quantizes else job.dtype) for job in jobs)
        measured_on = f"{counted(examples.examples, 'example')} {self._inputs.real_origin}"
        record = Quantization(", ".join(modes), measured_on, {}, examples=ExampleCounts(0, examples.examples))
        self._record.quantization = record
        meter = Meter(self._record.verification.random_outputs)
        reference = _Seeded(self._pipeline.reference())
        files = _Seeded(self._chained(PartFiles.open))
        for batch in examples.parts:
            call = Call("forward", batch.load(), "a held-out input")
            expected = answer_of(reference, call, batch, is_source=True)
            actual = answer_of(files, call, batch, is_source=False)
            meter.add(call.sample, expected, actual, batch.count)
        record.outputs = meter.outputs()
        if not record.outputs:
            return Finding.not_run("as a whole, every output is empty or random on the held-out examples")
        record.gates = limits.in_force(record.outputs)
        worst = limits.worst(record.outputs)
        if worst is None or worst.severity <= 1:
            return Finding.passed()
        self.missed_gate = worst
        message = f"gate {worst.gate} failed on {measured_on}: together, the files reach {worst}"
        hint = "Leave a part in float, exempt modules with --keep-float32, or ease the gate."
        return Finding.failed(VerificationError(message, hint))

    def check_own_metric(self, report: Report) -> Finding | None:
        hints = self._pipeline.hints
        names = list(hints.sample)
        complete = hints.complete or dict
        return judge_by_metric(
            self._recipe,
            report,
            lambda: Scored(self._pipeline.reference(), "forward", names, complete),
            lambda: Scored(self._chained(PartFiles.open), "forward", names, complete),
        )

    def _chained(self, open_part: Callable[[PartFiles], Runner]) -> Runner:
        return self._pipeline.chained({name: open_part(part) for name, part in self._parts.items()})
