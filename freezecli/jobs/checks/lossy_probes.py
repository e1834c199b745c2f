"""Run a quantized file at other sizes and with padding. The held-out inputs alone have too few of either."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy
import torch

from freezecli.base.counting import with_progress
from freezecli.base.errors import VerificationError, cause_of, is_out_of_memory
from freezecli.core.examples import Batches
from freezecli.core.findings import Finding
from freezecli.core.results import Results
from freezecli.jobs.checks.lossy_metrics import outputs_left_out
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.stage import open_onnx
from freezecli.verify.calling import make_call, try_call
from freezecli.verify.compare import as_array
from freezecli.verify.metrics import measure
from freezecli.verify.plan import Call
from freezecli.verify.rejection import Rejection
from freezecli.verify.shelf import Shelf

# A file that is further off than this on a probe gets a warning.
POOR_CLOSENESS = 0.9
HINT = "Add --keep-float32 for the module concerned, or choose another --quantize."


@dataclass(frozen=True)
class _Expected:
    call: Call
    results: Results
    finite_outputs: list[str]


def check_lossy_probes(staged: Staged) -> Finding:
    """The file must answer each call, and with finite numbers wherever the float file has nothing else."""
    assert staged.unquantized is not None and staged.report.quantization is not None
    left_out = outputs_left_out(staged)
    staged.job.reclaim_memory()
    expected = _float_answers(staged.unquantized, left_out)
    staged.job.reclaim_memory()
    runner = open_onnx(staged)
    readings = []
    for wanted in with_progress(expected, "probing the quantized file: call", staged.context.progress):
        call = wanted.call
        runner.reset()
        try:
            found = make_call(runner, call).results
        except Exception as error:  # onnxruntime's errors share no class
            if is_out_of_memory(error):
                raise
            return _failure(f"the quantized file rejects {call.label}: {cause_of(error)}")
        for name in wanted.finite_outputs:
            if not _is_finite(found.values[name]):
                return _failure(f"the quantized file has NaN or infinity in '{name}' in {call.label}")
        for output in measure(Batches.of([call.sample]), [wanted.results], [found], left_out):
            readings.append((output.closeness, output.name, call.label))
        del found  # the next call takes its memory
    closeness, name, label = min(readings, default=(1.0, "", ""))
    if closeness < POOR_CLOSENESS:  # no gate holds on made-up inputs
        staged.report.warn(
            f"the quantized file reaches only {closeness:.2f} in '{name}' in {label}; try real inputs like that"
        )
    staged.report.quantization.probes = len(expected)
    return Finding.passed()


def _float_answers(unquantized: Staged, left_out: Collection[str]) -> list[_Expected]:
    """Each from the first state, since a quantized file's state drifts from call to call."""
    runner = open_onnx(unquantized)
    shelf = Shelf(unquantized.context.scratch)
    expected = []
    label = "probing the quantized file: the float file's call"
    for call in with_progress(unquantized.probes, label, unquantized.context.progress):
        runner.reset()
        try:
            results = try_call(runner, call).results
        except Rejection:
            continue  # it needs the state that earlier calls have left
        finite_outputs = [name for name, value in results.values.items() if _is_finite(value)]
        expected.append(_Expected(call, shelf.keep(results, left_out), finite_outputs))
        del results
    return expected


def _is_finite(value: object) -> bool:
    return bool(numpy.isfinite(as_array(torch.as_tensor(value))).all())


def _failure(message: str) -> Finding:
    return Finding.failed(VerificationError(message, HINT))
