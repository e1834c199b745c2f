"""`--baseline`: the staged file beside an earlier artifact. Only a gate makes a finding of that."""

from pathlib import Path

from freezecli.base.errors import FreezeError, VerificationError
from freezecli.base.file_formats import detect_format
from freezecli.core.findings import Finding
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.choose import load_source
from freezecli.jobs.comparing.files import compare_sources
from freezecli.recipe.schema import Gates
from freezecli.report.data import Difference, Side


def check_baseline(staged: Staged) -> Finding | None:
    gates = staged.job.recipe.gates
    has_gate = gates.same_signature or gates.max_size_ratio is not None
    try:
        difference = _compare(staged)
    except FreezeError as error:
        if has_gate or gates.max_slowdown:
            raise
        staged.report.warn(f"not compared with the baseline: {error.message}")
        return None
    staged.report.baseline = difference
    if not has_gate:
        return None
    return _judge(gates, difference)


def _compare(staged: Staged) -> Difference:
    recipe = staged.job.recipe
    assert recipe.baseline is not None
    baseline = load_source(recipe.baseline, detect_format(recipe.baseline, trust=recipe.trust), recipe)
    own = load_source(staged.written.path, staged.job.output_format, recipe)
    in_onnxruntime = recipe.model_copy(update={"runtime": []})
    difference = compare_sources(baseline, own, in_onnxruntime, staged.context.progress, staged.context.inputs)
    for record in (difference.b.file, *difference.b.file.companions):
        record.path = str(staged.output.with_name(Path(record.path).name))
    staged.baseline = baseline
    return difference


def _judge(gates: Gates, difference: Difference) -> Finding:
    old = _signature(difference.a)
    new = _signature(difference.b)
    if gates.same_signature and old != new:
        message = f"gate same_signature failed: it was {old}, and is {new}"
        return Finding.failed(VerificationError(message, "If that is meant, give a new baseline."))
    ratio = difference.b.summary.bytes / difference.a.summary.bytes
    if gates.max_size_ratio is not None and ratio > gates.max_size_ratio:
        message = f"gate max_size_ratio failed: the output is {ratio:.3f} times the baseline's size"
        hint = f"The limit is {gates.max_size_ratio:g}. Raise it, or give a new baseline."
        return Finding.failed(VerificationError(message, hint))
    return Finding.passed()


def _signature(side: Side) -> str:
    return " ".join([*side.inputs, "->", *side.results])
