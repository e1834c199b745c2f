"""The figures behind a verdict, and how it is known."""

from collections.abc import Iterator

from freezecli.base.names import counted, listing
from freezecli.report.data import Quantization, Report, Verification
from freezecli.report.phrases import error_of, without_repeats

NOTICEABLE_SLOWDOWN = 1.02
# A metric beyond this stands for NaN or a wrong shape.
MEANINGLESS = 1e6


def figures(verification: Verification) -> str:
    """The figures behind the verdict, or the reason where they do not explain it."""
    worst = verification.worst
    if worst and (verification.status == "passed" or worst.severity > 1):
        return f"{error_of(worst)}, in '{worst.name}'"
    return verification.reason or "the job stopped before verification"


def verdict_line(report: Report) -> str:
    """What stands beside the verdict. For a lossy file, that is its metric."""
    record = report.quantization
    if record and record.outputs and report.verification.status == "passed":
        line = _loss(record)
    else:
        line = figures(report.verification)
    not_run = runtimes_not_run(report)
    if not_run and report.verification.status == "passed":
        line += f"; NOT RUN in {listing(not_run)}"
    return line


def runtimes_not_run(report: Report) -> list[str]:
    records = [runtime for file in [report, *report.parts] for runtime in file.runtimes]
    return list(dict.fromkeys(runtime.name for runtime in records if runtime.status == "not_run"))


def evidence_lines(report: Report) -> list[str]:
    lines = []
    if report.pipeline and report.verification.calls:
        lines.append(f"the source, with the files in place of its parts: {report.pipeline.action}")
    if report.quantization and report.quantization.outputs:
        lines += _of_lossy_file(report.quantization, report.verification)
    if metric := report.metric:
        lines.append(f"{metric.name}: {metric.output:.6g}, and the source has {metric.source:.6g}")
    return [*lines, *of_comparison(report.verification)]


def slowdown_of(record: Quantization) -> float | None:
    """The quantized file's time as a multiple of the float file's."""
    if record.milliseconds and record.float_milliseconds:
        return record.milliseconds / record.float_milliseconds
    return None


def gates_text(record: Quantization) -> str:
    return ", ".join(f"{gate} {limit:g}" for gate, limit in record.gates.items())


def _loss(record: Quantization) -> str:
    worst = max(record.outputs, key=lambda output: (output.error or 0.0, -output.closeness))
    metrics = {"error": worst.error, "cosine": worst.cosine}
    if worst.is_scores or worst.cosine is None or record.gates.keys() & {"min_top1", "max_kl"}:
        metrics |= {"top-1": worst.top1, "KL": worst.kl}
    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if value is not None and value < MEANINGLESS]
    examples = counted(record.examples.held_out, "example")
    line = f"lossy: {', '.join(shown)}, in '{worst.name}', on {examples} ({gates_text(record)})"
    slowdown = slowdown_of(record)
    if slowdown and slowdown > NOTICEABLE_SLOWDOWN:
        line += f"; {slowdown:.2f}x slower than the float file"
    return line


def _of_lossy_file(record: Quantization, verification: Verification) -> Iterator[str]:
    if verification.status != "passed":
        yield _loss(record)
    if record.examples.calibration:
        yield f"measured on {record.measured_on}; {record.examples.calibration} others calibrated"
    else:
        yield f"measured on {record.measured_on}"
    if exact := verification.worst:
        subject = "element by element" if verification.dtype else "without quantization"
        yield f"{subject}: {error_of(exact)}, in '{exact.name}'"


def of_comparison(verification: Verification) -> Iterator[str]:
    if not verification.calls:
        return
    yield _calls(verification)
    if uncast := max(verification.outputs_without_cast, key=lambda output: output.severity, default=None):
        yield f"without the cast: {error_of(uncast)}"
    yield f"inputs {verification.inputs_from}: {' '.join(without_repeats(verification.inputs)) or 'none'}"
    if verification.second_sizes:
        yield "second size: " + ", ".join(f"{axis}={size}" for axis, size in verification.second_sizes.items())
    if verification.probes:
        yield _probes(verification)
    if verification.unprobed:
        yield f"not probed: {listing(verification.unprobed, 2)}"
    if closest := max(verification.referee, key=lambda record: record.file_error, default=None):
        errors = f"the file is {closest.file_error:.1e} from it, the source itself {closest.source_error:.1e}"
        yield f"rounding judged by the source in float64: {errors}, in '{closest.name}'"
    if verification.within_a_step:
        yield f"quantized, and so compared to within a step of each rounding: {listing(verification.within_a_step)}"
    if check := verification.operators:
        line = f"{counted(check.calls, 'operator call')} checked alone, in {counted(check.runs, 'run')}"
        if check.unchecked:
            line += f"; not checked: {listing(check.unchecked, 3)}"
        yield line


def _calls(verification: Verification) -> str:
    line = counted(verification.calls, "call")
    if verification.tolerance:
        line += " at " + ", ".join(f"{name} {value:g}" for name, value in verification.tolerance.items())
    if verification.dtype:
        line += f", computing in {verification.dtype}"
    return line


def _probes(verification: Verification) -> str:
    line = "probes: " + ", ".join(f"{kind} {count}" for kind, count in verification.probes.items())
    if verification.ambiguous_probes:
        line += f"; {len(verification.ambiguous_probes)} more on which the source is ambiguous"
    return line
