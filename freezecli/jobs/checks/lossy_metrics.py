"""Measure a lossy file against its source on the held-out examples, and hold it to the gates."""

from collections.abc import Callable, Collection, Sequence

from freezecli.base.errors import FreezeError, UsageError, VerificationError, cause_of, is_out_of_memory
from freezecli.base.mapping import trim_heap
from freezecli.base.names import counted
from freezecli.core.examples import Batch, Batches
from freezecli.core.findings import Finding
from freezecli.core.model import Runner
from freezecli.core.results import Results
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.limits import Limits, Reading
from freezecli.jobs.quantizing.stage import open_onnx
from freezecli.report.data import ExampleCounts, OutputMetrics, Quantization
from freezecli.verify.calling import make_call
from freezecli.verify.metrics import Meter
from freezecli.verify.plan import Call
from freezecli.verify.recording import bytes_in
from freezecli.verify.shelf import Shelf

Load = Callable[[], Runner]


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
    return judge_by_gates(staged, record, split.held_out, [lambda: open_onnx(staged)])


def check_half_precision(staged: Staged) -> Finding:
    """For --dtype. Nothing is calibrated, so all examples judge."""
    inputs = staged.context.inputs
    assert inputs is not None and inputs.real is not None and staged.job.dtype is not None
    record = Quantization(staged.job.dtype, "", {}, examples=ExampleCounts(0, inputs.real.examples))
    staged.report.quantization = record
    loads: list[Load] = [staged.open]
    # On a CPU, onnxruntime computes most float16 operators in float32, which hides overflow that a GPU would show.
    if staged.draft_in_torch is not None and not staged.job.runtime.engine.has_torch_kernels:
        loads.append(staged.draft_in_torch.runner)
    return judge_by_gates(staged, record, inputs.real, loads)


def judge_by_gates(staged: Staged, record: Quantization, examples: Batches, loads: Sequence[Load]) -> Finding:
    """The first load is of the file. Any other runs it in another way, and must hold the gates too."""
    job = staged.job
    assert staged.context.inputs is not None
    record.measured_on = f"{counted(examples.examples, 'example')} {staged.context.inputs.real_origin}"
    limits = Limits(job.recipe, is_quantized=job.quantizes)
    measured = _measure(staged, examples, loads)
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


def outputs_left_out(staged: Staged) -> set[str]:
    """Random outputs and a decoder's cache are not measured."""
    decoder = staged.job.source.decoder
    return {*staged.report.verification.random_outputs, *(decoder.cache_outputs if decoder else ())}


def _measure(staged: Staged, examples: Batches, loads: Sequence[Load]) -> list[list[OutputMetrics]]:
    """The source and the file take turns, so that a large model is in memory once at a time."""
    left_out = outputs_left_out(staged)
    meters = [Meter(left_out) for _ in loads]
    done = 0
    while done < len(examples):
        staged.job.reclaim_memory()
        expected = _source_answers(staged, examples, done, left_out)
        for meter, load in zip(meters, loads, strict=True):
            staged.job.reclaim_memory()
            runner = load()
            for index, wanted in enumerate(expected, start=done):
                staged.context.progress(f"measuring the loss: the file's batch {index + 1} of {len(examples)}")
                trim_heap()
                batch = examples.parts[index]
                call = _call_on(batch, staged)
                meter.add(call.sample, wanted, answer_of(runner, call, batch, is_source=False), batch.count)
            del runner
        done += len(expected)
        del expected
    return [meter.outputs() for meter in meters]


def _source_answers(staged: Staged, examples: Batches, start: int, left_out: Collection[str]) -> list[Results]:
    """To the batches from `start` on, as many as a shelf has room for."""
    reference = staged.job.source.reference()
    shelf = Shelf(staged.context.scratch)
    answers = []
    kept_bytes = 0
    for index in range(start, len(examples)):
        staged.context.progress(f"measuring the loss: the source's batch {index + 1} of {len(examples)}")
        batch = examples.parts[index]
        answers.append(shelf.keep(answer_of(reference, _call_on(batch, staged), batch, is_source=True), left_out))
        kept_bytes += bytes_in(answers[-1].values)
        if kept_bytes >= shelf.room:
            break
    return answers


def _call_on(batch: Batch, staged: Staged) -> Call:
    return Call(staged.job.methods[0], batch.load(), "a held-out input")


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
