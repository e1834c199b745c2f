"""A job's second stage under `--quantize`. It is handed the draft whose float file has been verified."""

import dataclasses
import functools
from pathlib import Path

from freezecli.base.errors import UsageError, is_out_of_memory
from freezecli.core.examples import Batches
from freezecli.core.model import Sample
from freezecli.core.steps import Draft, Step
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.job import run_steps
from freezecli.jobs.quantizing.search import quantize
from freezecli.runtimes.onnxruntime import OnnxRuntime
from freezecli.verify.inputs.holdout import Split, split_examples


def copy_of(draft: Draft) -> Draft:
    """For the float file, whose finishing steps must leave the draft as quantizing needs it."""
    assert isinstance(draft, OnnxDraft)
    return draft.copy()


def write_quantized(draft: Draft, unquantized: Staged, path: Path) -> Staged:
    job = unquantized.job
    context = unquantized.context
    split = _split(unquantized)
    job.reclaim_memory()
    steps = [Step("quantize", "quantizing", functools.partial(quantize, split)), *job.finishing_steps()]
    written = run_steps(steps, context, context.progress, start=draft)[-1].write(path)
    written = dataclasses.replace(written, conditions=unquantized.written.conditions)
    return Staged(job, context, written, unquantized.output, unquantized=unquantized, split=split)


def open_onnx(staged: Staged) -> OnnxRunner:
    return OnnxRuntime().open(staged.written, staged.job.source.device, staged.report.warn)


def _split(unquantized: Staged) -> Split:
    runner = unquantized.open()

    def accepts(sample: Sample) -> bool:
        try:
            runner.call("forward", sample)
        except Exception as error:  # onnxruntime's errors share no class
            if is_out_of_memory(error):
                raise
            return False
        return True

    inputs = unquantized.context.inputs
    assert inputs is not None
    if inputs.real is None:
        return Split(Batches.of(inputs.samples), Batches(), is_calibration_made_up=True)
    split = split_examples(inputs.real, accepts)
    if split.is_calibration_made_up and unquantized.job.recipe.quantize == "int8-static":
        hint = "Some calibrate the file and others judge it. Give more with --data."
        raise UsageError("--quantize int8-static needs at least two real examples", hint)
    return split
