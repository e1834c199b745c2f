"""Run a quantized file at other sizes and with padding. The held-out inputs alone have too few of either."""

from collections.abc import Callable

import torch

from freezecli.base.errors import VerificationError, cause_of, is_out_of_memory
from freezecli.core.model import Inputs, Runner
from freezecli.core.results import Results
from freezecli.core.steps import Written
from freezecli.verify.calling import make_call
from freezecli.verify.metrics import measure
from freezecli.verify.plan import Call, Kind, Plan
from freezecli.verify.probes.explore import Scope, explore
from freezecli.verify.recording import Recorder

# Other magnitudes are left out: they are beyond any calibrated range.
KINDS = (Kind.NEAR, Kind.SIZES, Kind.CONDITIONS, Kind.MASKS)
# No gate holds on made-up inputs, but a file that is further off than this gets a warning.
POOR_CLOSENESS = 0.9
HINT = "Add --keep-float32 for the module concerned, or choose another --quantize."


def record_probes(runner: Runner, inputs: Inputs, unquantized: Written) -> dict[Call, Results]:
    """The verified float file's answers."""
    first, recorder = Call("forward", inputs.samples[0], "the first input"), Recorder(runner)
    recorder.make(first)
    conditions = [each.sizes for each in unquantized.conditions if each.sizes is not None]
    explore(
        Plan(inputs, [first], {"forward": []}),
        Scope(conditions, unquantized.turning_points, tries_empty_axes=False),
        recorder,
    )
    calls = [call for call in recorder.answers if call.kind in KINDS]
    return {call: _from_the_start(runner, call) for call in calls}


def check_probes(runner: Runner, expected: dict[Call, Results], warn: Callable[[str], None]) -> None:
    """Raise unless the file answers each call, and with finite numbers wherever the float file has nothing else."""
    readings = []
    for call, wanted in expected.items():
        try:
            found = _from_the_start(runner, call)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise VerificationError(f"the quantized file rejects {call.label}: {cause_of(error)}", HINT) from error
        for name, value in wanted.values.items():
            if _is_finite(value) and not _is_finite(found.values[name]):
                raise VerificationError(f"the quantized file has NaN or infinity in '{name}' in {call.label}", HINT)
        readings += [(each.closeness, each.name, call.label) for each in measure([wanted], [found])]
    closeness, name, label = min(readings, default=(1.0, "", ""))
    if closeness < POOR_CLOSENESS:
        warn(f"the quantized file reaches only {closeness:.2f} in '{name}' in {label}; try real inputs like that")


def _from_the_start(runner: Runner, call: Call) -> Results:
    runner.reset()  # type: ignore[attr-defined]
    return make_call(runner, call).results


def _is_finite(value: object) -> bool:
    return bool(torch.as_tensor(value).isfinite().all())
