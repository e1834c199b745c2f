"""The inputs of a pipeline as a whole, and each part's real examples: the calls that it gets on those."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from freezecli.base.errors import UsageError, cause_of
from freezecli.base.file_formats import Format
from freezecli.base.limits import MIB
from freezecli.core.examples import Batch, Batches, rows_in
from freezecli.core.model import Argument, Hints, Inputs, Results, Runner, Sample, Source
from freezecli.core.pipeline import Pipeline
from freezecli.core.results import fresh_copy
from freezecli.jobs.feeding import with_real_examples
from freezecli.jobs.job import Job
from freezecli.recipe.preprocess_spec import parse_preprocess_spec
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report
from freezecli.verify.calling import repeatable
from freezecli.verify.inputs.holdout import Split
from freezecli.verify.inputs.resolve import resolve_inputs
from freezecli.verify.inputs.samples import Trial
from freezecli.verify.recording import bytes_in
from freezecli.verify.rejection import Rejection, as_rejection

MOST_CALLS_OF_AN_EXAMPLE = 4
# Calls beyond this are made again whenever they are needed.
MOST_KEPT_BYTES = 1024 * MIB
SCALAR_KINDS = {int: "int", float: "float", bool: "bool", str: "str"}


@dataclass(frozen=True)
class _Whole:
    """As much of a source as finding inputs needs."""

    pipeline: Pipeline
    path: Path
    weights: Callable[[], dict[str, Tensor]]
    format = Format.PYTHON

    def hints(self, method: str) -> Hints:
        return self.pipeline.hints

    def signature(self, method: str) -> list[Argument]:
        hints = self.pipeline.hints
        arguments = []
        for name, value in hints.sample.items():
            if isinstance(value, Tensor):
                free = (hints.free_axes or {}).get(name, {})
                shape = tuple(free.get(axis, size) for axis, size in enumerate(value.shape))
                arguments.append(Argument(name, "tensor", dtype=value.dtype, shape=shape))
            else:
                arguments.append(Argument(name, SCALAR_KINDS.get(type(value), "nested")))  # type: ignore[arg-type]
        return arguments


def whole_inputs(pipeline: Pipeline, recipe: Recipe, jobs: Sequence[Job], report: Report) -> Inputs:
    """`jobs` are those of the parts. If one of them is lossy, the whole needs real examples."""
    like = max(jobs, key=lambda job: (job.recipe.quantize == "int8-static", job.is_lossy))
    source = cast(Source, _Whole(pipeline, like.source.path, like.source.weights))
    hints = pipeline.hints
    trial = Trial(pipeline.reference(), {"forward": source.signature("forward") or []})
    inputs: Inputs | None = Inputs([hints.sample, *hints.further], hints.free_axes or {}, hints.origin)
    if recipe.inputs or recipe.input_files:
        if not pipeline.takes_inputs:
            hint = "Leave them out, or give texts and pictures with --data."
            raise UsageError(f"{source.path} makes its own inputs, and takes no --input or input files", hint)
        inputs = resolve_inputs(source, recipe, trial)
    assert inputs is not None
    preprocess = [text for text in recipe.preprocess if parse_preprocess_spec(text).name in hints.sample]
    own = recipe.model_copy(update={"quantize": like.recipe.quantize, "preprocess": preprocess})
    return with_real_examples(dataclasses.replace(like, source=source, recipe=own), inputs, trial, report)


class _Reached(BaseException):
    """Ends a run. The code around a part must not catch it."""


class _Listening(Runner):
    def __init__(self, runner: Runner, hear: Callable[[Sample], None]) -> None:
        self._runner = runner
        self._hear = hear

    def call(self, method: str, sample: Sample) -> Results:
        self._hear(fresh_copy(sample, torch.device("cpu")))
        return self._runner.call(method, sample)


class RealCalls:
    """Runs the pipeline on its eager parts."""

    def __init__(self, pipeline: Pipeline, sources: Mapping[str, Source]) -> None:
        self._pipeline = pipeline
        self._sources = sources
        self._kept_bytes = 0

    def by_part(self, split: Split, parts: Sequence[str]) -> dict[str, Batches]:
        """What the whole holds out, each part holds out."""
        if split.is_calibration_made_up:
            return {name: Batches(calls) for name, calls in self._calls_on(split.held_out, parts).items()}
        calibration = self._calls_on(split.calibration, parts)
        held_out = self._calls_on(split.held_out, parts)
        batches = {}
        for name in parts:
            border = len(calibration[name]) if calibration[name] and held_out[name] else None
            batches[name] = Batches([*calibration[name], *held_out[name]], first_held_out=border)
        return batches

    def _calls_on(self, examples: Batches, parts: Sequence[str]) -> dict[str, list[Batch]]:
        batches: dict[str, list[Batch]] = {name: [] for name in parts}
        for example in examples.parts:
            calls: dict[str, list[Sample]] = {name: [] for name in parts}
            self._run(example, {name: calls[name].append for name in parts})
            for name in parts:
                for number in self._chosen(name, len(calls[name])):
                    batches[name].append(self._batch(example, name, number, calls[name][number]))
        return batches

    def _chosen(self, part: str, count: int) -> list[int]:
        """A decoder's first call has most of its tokens. Another part's calls are taken from first to last."""
        if count and self._sources[part].decoder:
            return [0]
        if count <= MOST_CALLS_OF_AN_EXAMPLE:
            return list(range(count))
        return [step * (count - 1) // (MOST_CALLS_OF_AN_EXAMPLE - 1) for step in range(MOST_CALLS_OF_AN_EXAMPLE)]

    def _batch(self, example: Batch, part: str, number: int, call: Sample) -> Batch:
        count = max(rows_in(call), 1)
        if count == rows_in(example.load()):
            count = example.count  # further rows only fill a batch of a fixed size
        self._kept_bytes += bytes_in(call)
        if self._kept_bytes <= MOST_KEPT_BYTES:
            return Batch(call.copy, count, example.label)
        return Batch(functools.partial(self._call_again, example, part, number), count, example.label)

    def _call_again(self, example: Batch, part: str, number: int) -> Sample:
        calls: list[Sample] = []

        def hear(call: Sample) -> None:
            calls.append(call)
            if len(calls) > number:
                raise _Reached

        try:
            self._run(example, {part: hear})
        except _Reached:
            return calls[number]
        raise UsageError(f"the model calls '{part}' less often in a second run", "It must do the same in each run.")

    def _run(self, example: Batch, listeners: Mapping[str, Callable[[Sample], None]]) -> None:
        runners = {name: source.reference() for name, source in self._sources.items()}
        for name, hear in listeners.items():
            runners[name] = _Listening(runners[name], hear)
        whole = self._pipeline.chained(runners)
        sample = example.load()
        try:
            with repeatable(0), as_rejection():
                whole.call("forward", sample)
        except Rejection as rejection:
            message = f"the source rejects {example.label}: {cause_of(rejection)}"
            raise UsageError(message, "Mend it, or leave it out.") from rejection
