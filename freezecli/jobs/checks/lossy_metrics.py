"""Measure a lossy file against its source on the held-out examples, and hold it to the gates."""

from collections.abc import Sequence

from freezecli.base.errors import FreezeError, UsageError, VerificationError, cause_of, is_out_of_memory
from freezecli.base.names import counted
from freezecli.core.examples import Batch, Batches
from freezecli.core.findings import Finding
from freezecli.core.model import Runner, Sample
from freezecli.core.results import Results
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.limits import Limits, Reading
from freezecli.jobs.tuning import timing
from freezecli.report.data import ExampleCounts, OutputMetrics, Quantization
from freezecli.verify.calling import make_call
from freezecli.verify.metrics import Meter
from freezecli.verify.plan import Call

SECONDS_FOR_TIMING = 1.0
FEWEST_TIMINGS = 3


def check_lossy_metrics(staged: Staged) -> Finding:
    """For --quantize."""
    record = staged.report.quantization
    split = staged.split
    assert record is not None and split is not None and staged.unquantized is not None
    record.float_bytes = staged.unquantized.total_bytes
    record.bytes = staged.total_bytes
    if not split.held_out:
        record.gates = {}
        return Finding.not_run("there are no real examples to measure the file on")
    calibration = 0 if split.is_calibration_made_up else split.calibration.examples
    record.examples = ExampleCounts(calibration, split.held_out.examples)
    sample = split.held_out[0]
    record.float_milliseconds = _milliseconds(staged, staged.unquantized.open(), sample)
    staged.job.reclaim_memory()
    runner = staged.open()
    finding = judge_by_gates(staged, record, split.held_out, [runner])
    if finding.error is None:
        record.milliseconds = _milliseconds(staged, runner, sample)
    return finding


def check_half_precision(staged: Staged) -> Finding:
    """For --dtype. Nothing is calibrated, so all examples judge."""
    inputs = staged.context.inputs
    assert inputs is not None and inputs.real is not None and staged.job.dtype is not None
    record = Quantization(staged.job.dtype, "", {}, examples=ExampleCounts(0, inputs.real.examples))
    staged.report.quantization = record
    runners = [staged.open()]
    # On a CPU, onnxruntime computes most float16 operators in float32, which hides overflow that a GPU would show.
    if staged.draft_in_torch is not None and not staged.job.runtime.engine.has_torch_kernels:
        runners.append(staged.draft_in_torch.runner())
    return judge_by_gates(staged, record, inputs.real, runners)


def judge_by_gates(staged: Staged, record: Quantization, examples: Batches, runners: Sequence[Runner]) -> Finding:
    """The first runner is the file. Any other runs it in another way, and must hold the gates too."""
    job = staged.job
    assert staged.context.inputs is not None
    record.measured_on = f"{counted(examples.examples, 'example')} {staged.context.inputs.real_origin}"
    limits = Limits(job.recipe, is_quantized=job.quantizes)
    measured = _measure(staged, examples, runners)
    record.outputs = measured[0]
    if not record.outputs:
        return Finding.not_run("every output is empty or random on the held-out examples")
    record.gates = limits.in_force(record.outputs)
    for outputs in measured:
        worst = limits.worst(outputs)
        if worst and worst.severity > 1:
            record.outputs = outputs
            return Finding.failed(_failure(worst, record, job.quantizes))
    return Finding.passed()


def _measure(staged: Staged, examples: Batches, runners: Sequence[Runner]) -> list[list[OutputMetrics]]:
    job = staged.job
    left_out = set(staged.report.verification.random_outputs)
    if job.source.decoder:
        left_out |= job.source.decoder.cache_outputs
    meters = [Meter(left_out) for _ in runners]
    reference = job.source.reference()
    for number, batch in enumerate(examples.parts, start=1):
        staged.context.progress(f"measuring the loss: batch {number} of {len(examples)}")
        sample = batch.load()
        call = Call(job.methods[0], sample, "a held-out input")
        expected = answer_of(reference, call, batch, is_source=True)
        for meter, runner in zip(meters, runners, strict=True):
            meter.add(sample, expected, answer_of(runner, call, batch, is_source=False), batch.count)
    return [meter.outputs() for meter in meters]


def answer_of(runner: Runner, call: Call, batch: Batch, *, is_source: bool) -> Results:
    try:
        return make_call(runner, call).results
    except Exception as error:  # a model rejects an input with an error of any class
        if is_out_of_memory(error) or isinstance(error, FreezeError):
            raise
        if is_source:
            raise UsageError(
                f"the source rejects {batch.label}: {cause_of(error)}", "Mend it, or leave it out."
            ) from error
        hint = "If its sizes differ from those of the other examples, name the free axes with --input."
        raise VerificationError(f"the file rejects {batch.label}: {cause_of(error)}", hint) from error


def _failure(worst: Reading, record: Quantization, is_quantized: bool) -> VerificationError:
    if is_quantized:
        hint = "Exempt modules with --keep-float32, or ease the gate."
    else:
        hint = "Exempt modules with --keep-float32, choose another --dtype, or ease the gate."
    return VerificationError(f"gate {worst.gate} failed on {record.measured_on}: the file reaches {worst}", hint)


def _milliseconds(staged: Staged, runner: Runner, sample: Sample) -> float:
    call = runner.prepare("forward", sample)
    call()
    timings: list[float] = []
    while len(timings) < FEWEST_TIMINGS or (sum(timings) < SECONDS_FOR_TIMING and len(timings) < timing.MOST_ROUNDS):
        timings.append(timing.seconds_per_call(call, 1, staged.job.source.device))
    return timing.milliseconds(timings)
