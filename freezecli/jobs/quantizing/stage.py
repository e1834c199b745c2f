"""A job's second half under `--quantize`: the float file has been verified, and the lossy one takes its place."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from freezecli.base.destination import companions
from freezecli.base.errors import UsageError, VerificationError, cause_of
from freezecli.core.model import Runner, Sample
from freezecli.core.results import Results
from freezecli.core.steps import Context, Step, Written
from freezecli.jobs.checks.lossy_probes import POOR_CLOSENESS, check_probes, record_probes
from freezecli.jobs.job import Job, run_steps
from freezecli.jobs.quantizing.limits import Limits
from freezecli.jobs.quantizing.search import quantize
from freezecli.jobs.tuning import timing
from freezecli.report.data import OutputMetrics, Report
from freezecli.verify.calling import make_call
from freezecli.verify.inputs.holdout import Split, split_inputs
from freezecli.verify.metrics import measure
from freezecli.verify.plan import Call

SECONDS_FOR_TIMING = 1.0
FEWEST_TIMINGS = 3
# Scores that miss both make other choices than the source's. Either alone is usual for near ties or for features.
POOR_TOP1, POOR_KL = 0.7, 0.5


def write_quantized(job: Job, context: Context, stage: Path, unquantized: Written) -> Written:
    """Replace the staged float file. Raises unless the gates hold."""
    report, float_runner = context.report, unquantized.open()
    split = _split(job, context, float_runner)
    float_bytes = sum(path.stat().st_size for path in _files(job, stage))
    float_seconds = _seconds(float_runner, split.held_out[0], job)
    assert context.inputs is not None
    probes = record_probes(float_runner, context.inputs, unquantized) if job.recipe.verify else {}
    del float_runner
    for path in _files(job, stage):
        path.unlink()
    job.reclaim_memory()
    steps = job.steps()
    position = [step.name for step in steps].index("extract_functions")
    steps.insert(position, Step("quantize", "quantizing", functools.partial(quantize, split)))
    own = Report("quantize", verification=report.verification)
    try:
        draft = run_steps(steps, dataclasses.replace(context, report=own, is_replay=True), context.progress)[-1]
    finally:
        report.quantization = record = own.quantization
    assert record is not None
    report.functions, report.layer_errors = own.functions, own.layer_errors
    report.steps += [step for step in own.steps if step.name == "quantize"]
    written = draft.write(stage, report.warn)
    del draft
    context.progress("measuring the quantized file")
    runner = written.open()
    actual = _answers(runner, split.held_out, "the quantized file")
    record.float_bytes, record.bytes = float_bytes, sum(path.stat().st_size for path in _files(job, stage))
    record.float_milliseconds = round(1000 * float_seconds, 4)
    record.milliseconds = round(1000 * _seconds(runner, split.held_out[0], job), 4)
    with _failing(report):
        check_probes(runner, probes, report.warn)
    record.probes = len(probes)
    del runner, probes
    job.reclaim_memory()
    record.outputs = measure(_answers(job.source.reference(), split.held_out, "the source"), actual)
    with _failing(report):
        _check_gates(job, report)
    return dataclasses.replace(written, conditions=unquantized.conditions)


def _files(job: Job, stage: Path) -> list[Path]:
    return [path for path in [stage, *companions(stage, job.output_format)] if path.exists()]


def _split(job: Job, context: Context, runner: Runner) -> Split:
    def accepts(sample: Sample) -> bool:
        try:
            runner.call("forward", sample)
        except Exception:
            return False
        return True

    assert context.inputs is not None
    split = split_inputs(context.inputs, accepts)
    if split.is_calibration_made_up and job.recipe.quantize == "int8-static":
        hint = "Some calibrate the file and others judge it. Add an --input-file, or put several along the first axis."
        raise UsageError("--quantize int8-static needs at least two real examples", hint)
    if not (job.recipe.input_files or context.inputs.calibration):
        origin = context.inputs.origin
        context.report.warn(f"accuracy was measured on inputs {origin}; give real ones with --input-file")
    return split


def _seconds(runner: Any, sample: Sample, job: Job) -> float:
    runner.reset()
    call: Callable[[], Any] = runner.prepare("forward", sample)
    call()
    timings = list[float]()
    while len(timings) < FEWEST_TIMINGS or (sum(timings) < SECONDS_FOR_TIMING and len(timings) < timing.MOST_ROUNDS):
        timings.append(timing.seconds_per_call(call, 1, job.source.device))
    return statistics.median(timings)


def _answers(runner: Runner, samples: list[Sample], whose: str) -> list[Results]:
    try:
        return [make_call(runner, Call("forward", sample, "a held-out input")).results for sample in samples]
    except Exception as error:
        hint = "Give each example an --input-file of its own, so that none has to be cut out of a batch."
        raise VerificationError(f"{whose} fails on the held-out inputs: {cause_of(error)}", hint) from error


def _check_gates(job: Job, report: Report) -> None:
    record, verification = report.quantization, report.verification
    assert record is not None
    if not record.outputs:
        verification.status, verification.reason = "skipped", "every output is empty on the held-out inputs"
    elif (worst := Limits(job.recipe).worst(record.outputs)) and worst.severity > 1:
        raise VerificationError(f"gate {worst.gate} failed: the file reaches {worst}", "Ease the gate a little.")
    elif not record.gates and (closeness := min(each.closeness for each in record.outputs)) < POOR_CLOSENESS:
        report.warn(f"the quantized file reaches only {closeness:.2f}; set the gate min_cosine to widen layers")
    elif not record.gates.keys() & {"min_top1", "max_kl"} and (
        poor := next(filter(_chooses_otherwise, record.outputs), None)
    ):
        agreement = f"in only {poor.top1:.0%} of the rows of '{poor.name}'"
        report.warn(f"the quantized file has the source's top entry {agreement}; set the gate max_kl to widen layers")


def _chooses_otherwise(output: OutputMetrics) -> bool:
    """A part that all scores share keeps their cosine near 1, whatever becomes of their order."""
    return output.top1 is not None and output.kl is not None and output.top1 < POOR_TOP1 and output.kl > POOR_KL


@contextlib.contextmanager
def _failing(report: Report) -> Iterator[None]:
    """The float file's verdict does not stand for a quantized one that fails."""
    try:
        yield
    except VerificationError as error:
        report.verification.status, report.verification.reason = "failed", error.message
        raise
