"""Time a quantized file beside the float one, so that the verdict can say if it is the slower."""

import torch

from freezecli.core.model import Sample
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.quantizing.stage import open_onnx
from freezecli.jobs.tuning import timing

SECONDS_FOR_TIMING = 2.0
FEWEST_ROUNDS = 3


def check_lossy_speed(staged: Staged) -> None:
    """The two take turns, so that other work on the machine slows both alike."""
    record = staged.report.quantization
    assert record is not None and staged.split is not None and staged.unquantized is not None
    if not staged.split.held_out:
        return
    sample = _next_token_call(staged)
    record.timed_on = "a token of generation"
    if sample is None:
        sample = staged.split.held_out[0]
        record.timed_on = "a held-out batch"
    staged.job.reclaim_memory()
    calls = [open_onnx(file).prepare_as_loaded(sample) for file in (staged.unquantized, staged)]
    for call in calls:
        call()
    float_seconds: list[float] = []
    seconds: list[float] = []
    while len(seconds) < timing.MOST_ROUNDS:
        for call, timings in zip(calls, (float_seconds, seconds), strict=True):
            timings.append(timing.seconds_per_call(call, 1, staged.job.source.device))
        if len(seconds) >= FEWEST_ROUNDS and sum(float_seconds) + sum(seconds) >= SECONDS_FOR_TIMING:
            break
    record.float_milliseconds = timing.milliseconds(float_seconds)
    record.milliseconds = timing.milliseconds(seconds)


def _next_token_call(staged: Staged) -> Sample | None:
    """A decoder spends its time on these. Fewer bits speed them up far more than a prompt."""
    inputs = staged.context.inputs
    if staged.job.source.decoder is None or inputs is None:
        return None
    samples: list[Sample] = [*inputs.samples, *inputs.steps]
    for sample in reversed(samples):
        tokens = sample.get("input_ids", sample.get("inputs_embeds"))
        if isinstance(tokens, torch.Tensor) and tokens.shape[1:2] == (1,):
            return sample
    return None
