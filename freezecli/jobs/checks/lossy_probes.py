"""Run a quantized file at other sizes and with padding. The held-out inputs alone have too few of either."""

import torch

from freezecli.base.errors import VerificationError, cause_of, is_out_of_memory
from freezecli.core.examples import Batches
from freezecli.core.findings import Finding
from freezecli.core.results import Results
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.stage import open_onnx
from freezecli.verify.calling import make_call
from freezecli.verify.metrics import measure
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.probes.explore import Scope, explore
from freezecli.verify.recording import Recorder

# Other magnitudes are left out: they are beyond any calibrated range.
KINDS = (Kind.NEAR, Kind.SIZES, Kind.CONDITIONS, Kind.MASKS)
# A file that is further off than this on a probe gets a warning.
POOR_CLOSENESS = 0.9
HINT = "Add --keep-float32 for the module concerned, or choose another --quantize."


def check_lossy_probes(staged: Staged) -> Finding:
    """The file must answer each call, and with finite numbers wherever the float file has nothing else."""
    assert staged.unquantized is not None and staged.report.quantization is not None
    expected = _record_probes(staged.unquantized)
    runner = open_onnx(staged)
    readings = []
    for call, wanted in expected.items():
        try:
            found = _from_the_start(runner, call)
        except Exception as error:  # onnxruntime's errors share no class
            if is_out_of_memory(error):
                raise
            return _failure(f"the quantized file rejects {call.label}: {cause_of(error)}")
        for name, value in wanted.values.items():
            if _is_finite(value) and not _is_finite(found.values[name]):
                return _failure(f"the quantized file has NaN or infinity in '{name}' in {call.label}")
        for output in measure(Batches.of([call.sample]), [wanted], [found], staged.job.source.decoder):
            readings.append((output.closeness, output.name, call.label))
    closeness, name, label = min(readings, default=(1.0, "", ""))
    if closeness < POOR_CLOSENESS:  # no gate holds on made-up inputs
        staged.report.warn(
            f"the quantized file reaches only {closeness:.2f} in '{name}' in {label}; try real inputs like that"
        )
    staged.report.quantization.probes = len(expected)
    return Finding.passed()


def _record_probes(unquantized: Staged) -> dict[Call, Results]:
    """The verified float file's answers."""
    inputs = unquantized.context.inputs
    assert inputs is not None
    runner = open_onnx(unquantized)
    first = Call("forward", inputs.samples[0], "the first input")
    recorder = Recorder(runner)
    recorder.make(first)
    written = unquantized.written
    scope = Scope(written.size_conditions, written.turning_points, tries_empty_axes=False)
    explore(Plan(inputs, [first], {"forward": []}), scope, recorder)
    return {call: _from_the_start(runner, call) for call in recorder.answers if call.kind in KINDS}


def _from_the_start(runner: OnnxRunner, call: Call) -> Results:
    runner.reset()
    return make_call(runner, call).results


def _is_finite(value: object) -> bool:
    return bool(torch.as_tensor(value).isfinite().all())


def _failure(message: str) -> Finding:
    return Finding.failed(VerificationError(message, HINT))
