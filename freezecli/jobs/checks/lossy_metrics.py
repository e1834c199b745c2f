"""Measure a quantized file against its source on the held-out inputs, and hold it to the gates."""

from freezecli.base.errors import VerificationError, cause_of, is_out_of_memory
from freezecli.core.findings import Finding
from freezecli.core.model import Runner, Sample
from freezecli.core.results import Results
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.limits import POOR_CLOSENESS, Limits
from freezecli.jobs.tuning import timing
from freezecli.report.data import OutputMetrics, Quantization
from freezecli.verify.calling import make_call
from freezecli.verify.metrics import measure
from freezecli.verify.plan import Call

SECONDS_FOR_TIMING = 1.0
FEWEST_TIMINGS = 3
# Scores that miss both make other choices than the source's. Either alone is usual for near ties or for features.
POOR_TOP1 = 0.7
POOR_KL = 0.5


def check_lossy_metrics(staged: Staged) -> Finding:
    job = staged.job
    record = staged.report.quantization
    assert record is not None and staged.split is not None and staged.unquantized is not None
    samples = staged.split.held_out
    record.float_bytes = staged.unquantized.total_bytes
    record.bytes = staged.total_bytes
    actual = _answers(staged.open(), samples, "the quantized file")
    record.float_milliseconds = _milliseconds(staged.unquantized, samples[0])
    record.milliseconds = _milliseconds(staged, samples[0])
    job.reclaim_memory()
    expected = _answers(job.source.reference(), samples, "the source")
    record.outputs = measure(expected, actual, job.source.decoder)
    if not record.outputs:
        return Finding.not_run("every output is empty on the held-out inputs")
    worst = Limits(job.recipe).worst(record.outputs)
    if worst and worst.severity > 1:
        message = f"gate {worst.gate} failed: the file reaches {worst}"
        return Finding.failed(VerificationError(message, "Ease the gate a little."))
    if warning := _harm_without_a_gate(record):
        staged.report.warn(warning)
    return Finding.passed()


def _milliseconds(staged: Staged, sample: Sample) -> float:
    call = staged.open().prepare("forward", sample)
    call()
    timings: list[float] = []
    while len(timings) < FEWEST_TIMINGS or (sum(timings) < SECONDS_FOR_TIMING and len(timings) < timing.MOST_ROUNDS):
        timings.append(timing.seconds_per_call(call, 1, staged.job.source.device))
    return timing.milliseconds(timings)


def _answers(runner: Runner, samples: list[Sample], whose: str) -> list[Results]:
    try:
        return [make_call(runner, Call("forward", sample, "a held-out input")).results for sample in samples]
    except Exception as error:  # a model rejects an input with an error of any class
        if is_out_of_memory(error):
            raise
        hint = "Give each example an --input-file of its own, so that none has to be cut out of a batch."
        raise VerificationError(f"{whose} fails on the held-out inputs: {cause_of(error)}", hint) from error


def _harm_without_a_gate(record: Quantization) -> str | None:
    closeness = min(output.closeness for output in record.outputs)
    if not record.gates and closeness < POOR_CLOSENESS:
        return f"the quantized file reaches only {closeness:.2f}; set the gate min_cosine to widen layers"
    if record.gates.keys() & {"min_top1", "max_kl"}:
        return None
    for output in filter(_chooses_otherwise, record.outputs):
        agreement = f"in only {output.top1:.0%} of the rows of '{output.name}'"
        return f"the quantized file has the source's top entry {agreement}; set the gate max_kl to widen layers"
    return None


def _chooses_otherwise(output: OutputMetrics) -> bool:
    """A part that all scores share keeps their cosine near 1, whatever becomes of their order."""
    return output.top1 is not None and output.kl is not None and output.top1 < POOR_TOP1 and output.kl > POOR_KL
