"""A job's second stage under `--quantize`. It is handed the draft whose float file has been verified."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from freezecli.base.errors import UsageError, VerificationError, is_out_of_memory
from freezecli.base.mapping import reclaim_memory
from freezecli.core.examples import Batches
from freezecli.core.model import CACHE_INPUT, Sample
from freezecli.core.safeguards import NoNanInInput
from freezecli.core.steps import Condition, Draft, Step
from freezecli.formats.onnx.draft import OnnxDraft
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.job import run_steps
from freezecli.jobs.quantizing.search import Search, enough_to_calibrate
from freezecli.verify.calling import try_call
from freezecli.verify.inputs.holdout import Split, split_examples
from freezecli.verify.plan import Call, Kind
from freezecli.verify.rejection import Rejection

NAN_EVERY = 7
# Probes of other magnitudes are left out: they are beyond any calibrated range.
PROBE_KINDS = (Kind.NEAR, Kind.SIZES, Kind.CONDITIONS, Kind.MASKS)


def copy_of(draft: Draft) -> Draft:
    """For the float file, whose finishing steps must leave the draft as quantizing needs it."""
    assert isinstance(draft, OnnxDraft)
    return draft.copy()


def write_quantized(draft: Draft, unquantized: Staged, path: Path, check: Callable[[Staged], None]) -> Staged:
    """`check` raises if a file fails. One that misses a gate is written again with wider layers."""
    context = unquantized.context
    report = context.report
    _keep_only_probes(unquantized)
    split = _split(unquantized)
    _end_stage(unquantized)
    search = Search(split, unquantized.job.finishing_steps(), context)
    quantized = run_steps([Step("quantize", "quantizing", search.start)], context, context.progress, start=draft)[-1]
    unchecked = copy.deepcopy(report)
    staged = _write(quantized, unquantized, split, path)
    try:
        check(staged)
    except VerificationError as error:
        failure = error.with_traceback(None)  # its frames hold the sessions
    else:
        return staged
    assert report.quantization is not None
    _end_stage(unquantized)
    if not search.widen(report.quantization.outputs):
        raise failure
    for file in staged.files:
        file.unlink()
    report.restore(unchecked)
    _end_stage(unquantized)
    quantized = run_steps([Step("widen", "widening layers", search.chosen)], context, context.progress, start=draft)[-1]
    staged = _write(quantized, unquantized, split, path)
    check(staged)
    return staged


def _end_stage(unquantized: Staged) -> None:
    """Whole graphs have been let go. They hold cycles, so their memory is free only after a search."""
    reclaim_memory(unquantized.total_bytes)


def _keep_only_probes(unquantized: Staged) -> None:
    """The source's answers are large, and of no further use."""
    if unquantized.evidence is not None:
        unquantized.probes = [call for call in unquantized.evidence.answered if call.kind in PROBE_KINDS]
    unquantized.verifier = None
    unquantized.evidence = None


def _write(quantized: Draft, unquantized: Staged, split: Split, path: Path) -> Staged:
    job = unquantized.job
    context = unquantized.context
    new_conditions = _reject_nan(quantized, unquantized)
    finished = run_steps(job.finishing_steps(), context, context.progress, start=quantized)[-1]
    written = dataclasses.replace(finished.write(path), conditions=[*unquantized.written.conditions, *new_conditions])
    staged = Staged(job, context, written, unquantized.output, unquantized=unquantized, split=split)
    if job.recipe.preprocess:
        staged.finished = finished
    return staged


def _reject_nan(draft: Draft, unquantized: Staged) -> list[Condition]:
    """Rounding an activation to integers turns NaN into a number, where the source would pass it on.

    That holds of int4 weights too, since a runtime's kernel for them may round its input.
    """
    assert isinstance(draft, OnnxDraft) and unquantized.context.inputs is not None
    job = unquantized.job
    known = {condition.text for condition in unquantized.written.conditions}
    sample = unquantized.context.inputs.samples[0]
    safeguards = []
    for name, value in sample.items():
        # A decoder's cache is the file's own result, and too large to be searched in each step.
        is_cache = job.source.decoder is not None and name.startswith(CACHE_INPUT)
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.numel() > 0
        if is_float and not is_cache and NoNanInInput(name).text not in known and _passes_nan_on(unquantized, name):
            safeguards.append(NoNanInInput(name))
    earlier = len(draft.conditions)
    [step] = [step for step in job.main_steps() if step.name == "add_safeguards"]
    step.run(draft, dataclasses.replace(unquantized.context, safeguards=safeguards))
    return draft.conditions[earlier:]


def _passes_nan_on(unquantized: Staged, name: str) -> bool:
    """A model that takes NaN for a missing value does not, and its file must go on accepting it."""
    inputs = unquantized.context.inputs
    assert inputs is not None
    examples = inputs.real if inputs.real and unquantized.job.recipe.input_files else inputs.samples
    if any(torch.as_tensor(example.get(name, 0)).isnan().any() for example in examples):
        return False
    sample = inputs.samples[0]
    with_nan = sample[name].flatten().clone()
    with_nan[::NAN_EVERY] = torch.nan
    call = Call("forward", sample | {name: with_nan.view(sample[name].shape)}, "NaN")
    try:
        results = try_call(unquantized.open(), call).results
    except Rejection:
        return False
    return any(value.isnan().any() for value in results.values.values())


def open_onnx(staged: Staged) -> OnnxRunner:
    return OnnxRunner(staged.written.path, staged.job.source.device, staged.written.renames, saves_memory=True)


def _split(unquantized: Staged) -> Split:
    load = functools.cache(lambda: open_onnx(unquantized))

    def accepts(sample: Sample) -> bool:
        runner = load()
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
    parameters = unquantized.written.summary.parameters
    calibration = enough_to_calibrate(split.calibration, unquantized.job.recipe.quantize_mode, parameters)
    return dataclasses.replace(split, calibration=calibration)
