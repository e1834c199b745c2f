"""Give a job its real examples: a few to verify on, and all of them for a lossy file."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch

from freezecli.base.destination import refuse_overwriting
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import CAPTURED, Format
from freezecli.base.names import listing
from freezecli.core.examples import Batch, Batches, Example, Feeder, Medium, rows_in, with_rows
from freezecli.core.model import Hints, Inputs, Sample
from freezecli.core.raw_pictures import RawPicture
from freezecli.data import batching, finding, media
from freezecli.jobs.fitting import fitted, fitted_batches, fixed_batch, in_calls_of
from freezecli.jobs.job import Job
from freezecli.jobs.preprocessing import raw_pictures
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report
from freezecli.verify.inputs import given
from freezecli.verify.inputs.samples import Trial, describe

VERIFIED_FILES = 3
BATCH_OF_PICTURES = 4  # axes
CHECKS = {Medium.PICTURE: media.check_picture, Medium.SOUND: media.check_sound}
HOW_TO_FEED = {
    Medium.TEXT: "Texts need a transformers model with a tokenizer.",
    Medium.PICTURE: "Pictures need a processor, or --preprocess NAME:mean=...,std=... for one input of four axes.",
    Medium.SOUND: "Sounds need a transformers model with a feature extractor.",
}


def with_files_to_verify(recipe: Recipe, output: Path) -> Recipe:
    """If --data is input files, a few of them stand for --input-file. It comes before a model is loaded."""
    for path in recipe.input_files:
        medium = finding.medium_of(path)
        if path.is_dir() or medium in (Medium.TEXT, Medium.PICTURE, Medium.SOUND):
            raise UsageError(f"--input-file takes a file of arrays, and {path} is none", f"Give it as --data {path}.")
    refuse_overwriting([output], recipe.data)
    if not finding.are_input_files(finding.count_files(recipe.data)) or recipe.input_files:
        return recipe
    drawn = finding.draw(recipe.data, Medium.INPUT_FILE, VERIFIED_FILES)
    return recipe.model_copy(update={"input_files": drawn.examples})


def with_real_examples(job: Job, inputs: Inputs, trial: Trial, report: Report) -> Inputs:
    recipe = job.recipe
    hints = job.source.hints(job.methods[0])
    if recipe.data:
        return _Data(job, inputs, hints, trial).added()
    if not job.is_lossy:
        return inputs
    if hints.real:
        return dataclasses.replace(inputs, real=hints.real, real_origin=hints.real_origin)
    if recipe.input_files:
        return dataclasses.replace(inputs, real=Batches.of(inputs.samples), real_origin=inputs.origin)
    if hints.calibration:
        return dataclasses.replace(
            inputs, real=fitted_batches(hints.calibration, inputs), real_origin="of the built-in text"
        )
    if _has_own_example(job, hints, report) and not job.quantizes:
        return dataclasses.replace(inputs, real=Batches.of([hints.sample]), real_origin="from the file")
    if recipe.verify or (job.quantizes and recipe.quantize == "int8-static"):
        raise no_real_examples(job)
    return inputs


def no_real_examples(job: Job) -> UsageError:
    hint = "Give some with --data, as texts, pictures, sounds or input files."
    mode = job.recipe.quantize
    if job.quantizes and mode == "int8-static":
        return UsageError("--quantize int8-static needs real inputs to calibrate on", hint)
    option = f"--quantize {mode}" if job.quantizes else f"--dtype {job.dtype}"
    hint += " --no-verify writes the file without a verdict."
    return UsageError(f"{option} loses accuracy, and there are no real examples to measure that on", hint)


def _has_own_example(job: Job, hints: Hints, report: Report) -> bool:
    """A captured model is a .pt2 too, but its example is one that we made up."""
    assert report.source is not None
    is_saved_program = job.source.format is Format.EXPORTED and report.source.format not in CAPTURED
    return is_saved_program and not hints.candidates


def _pictures(picture: RawPicture, shape: Sequence[int], paths: Sequence[Example], _: bool) -> Sample:
    """At the height and width of the job's first sample."""
    channels, height, width = shape[1:]
    arrays = [media.read_picture(path, channels, (height, width)) for path in paths if isinstance(path, Path)]
    raw = torch.from_numpy(numpy.stack(arrays))
    if not picture.spec.is_channels_last:
        raw = raw.movedim(-1, 1)
    return {picture.name: picture.normalized(raw)}


class _Data:
    def __init__(self, job: Job, inputs: Inputs, hints: Hints, trial: Trial) -> None:
        self._job = job
        self._paths = job.recipe.data
        self._inputs = inputs
        self._hints = hints
        self._trial = trial
        self._arguments = job.source.signature(job.methods[0]) or []
        self._origin = f"from {listing(list(map(str, self._paths)))}"

    def added(self) -> Inputs:
        counts = finding.count_files(self._paths)
        if finding.are_input_files(counts):
            self._refuse_other_media([Medium.INPUT_FILE])
            return self._from_input_files()
        feeder = self._feeder()
        named = finding.named_media(self._paths).values()
        absent = [medium for medium in feeder.optional if medium not in named]
        encoders = {medium: encode for medium, encode in feeder.encoders.items() if medium not in absent}
        feeder = dataclasses.replace(feeder, encoders=encoders)
        missing = [medium for medium in feeder.encoders if not counts[medium]]
        if missing or not feeder.encoders:
            raise self._unfit([medium for medium, _ in counts.most_common()], missing)
        self._refuse_other_media(list(feeder.encoders))
        rows = batching.rows_of({medium: self._drawn(medium) for medium in feeder.encoders})
        fixed_size = fixed_batch(self._inputs)
        finish = feeder.finish
        feeder = dataclasses.replace(feeder, finish=lambda own: fitted(finish(own), self._inputs))
        verified = self._accepted(batching.to_verify(rows, feeder, fixed_size))
        return dataclasses.replace(
            self._inputs,
            samples=[*self._inputs.samples, verified],
            origin=f"{self._inputs.origin}, and {self._origin}",
            real=batching.in_batches(rows, feeder, fixed_size),
            real_origin=self._origin,
        )

    def _feeder(self) -> Feeder:
        feeder = self._hints.feeder or Feeder({}, self._with_other_inputs)
        sample = self._inputs.samples[0]
        pictures = raw_pictures(self._job.recipe.preprocess, sample)
        if len(pictures) != 1 or pictures[0].rank != BATCH_OF_PICTURES:
            return feeder
        encode = functools.partial(_pictures, pictures[0], sample[pictures[0].name].shape)
        return dataclasses.replace(feeder, encoders={**feeder.encoders, Medium.PICTURE: encode})

    def _with_other_inputs(self, own: Sample) -> Sample:
        """They keep the values that they have in the first sample."""
        first = self._inputs.samples[0]
        return with_rows(first, torch.arange(rows_in(own)) % rows_in(first)) | own

    def _drawn(self, medium: Medium) -> list[Example]:
        drawn = finding.draw(self._paths, medium, self._job.recipe.max_examples)
        if not drawn.examples:
            raise UsageError(f"there are no {medium} in {listing(list(map(str, self._paths)))}", "Check --data.")
        if drawn.found > len(drawn.examples):
            self._origin += f" (a seeded sample of {len(drawn.examples):,} of its {drawn.found:,} {medium})"
        for example in drawn.examples:
            if medium in CHECKS and isinstance(example, Path):
                CHECKS[medium](example)
        return drawn.examples

    def _refuse_other_media(self, taken: Sequence[Medium]) -> None:
        """Other files in a folder are passed over, but none that the user named."""
        for path, medium in finding.named_media(self._paths).items():
            if medium not in taken:
                hint = f"The other examples are {' and '.join(taken)}. Leave it out."
                raise UsageError(f"{path} holds {medium}, which would not be used", hint)

    def _unfit(self, found: Sequence[Medium], missing: Sequence[Medium]) -> UsageError:
        paths = listing(list(map(str, self._paths)))
        if not found:
            suffixes = ", ".join(own[0] for own in finding.SUFFIXES.values())
            return UsageError(f"there are no examples in {paths}", f"--data looks for files such as {suffixes}.")
        if missing:
            return UsageError(f"the model takes {missing[0]}, and there are none in {paths}", "Add them with --data.")
        medium = next((medium for medium in found if medium in CHECKS), Medium.TEXT)
        hint = f"{HOW_TO_FEED[medium]} Or save the model's inputs as .npz files, and give those."
        return UsageError(f"cannot turn the {medium} in {paths} into inputs of {self._job.source.path}", hint)

    def _accepted(self, batch: Batch) -> Sample:
        sample = batch.load()
        if objection := self._trial.objection(sample):
            shapes = " ".join(describe(sample, {})[:4])
            raise UsageError(f"the model rejects {batch.label}, as {shapes}: {objection}", "Check --data.")
        return sample

    def _from_input_files(self) -> Inputs:
        if not self._job.is_lossy:
            return self._inputs
        # A large file is used a few rows at a time.
        read = functools.lru_cache(maxsize=1)(self._read)
        size = fixed_batch(self._inputs)
        parts = []
        for path in self._drawn(Medium.INPUT_FILE):
            assert isinstance(path, Path)
            own = self._own_values(path)
            whole = Batch(functools.partial(read, path), max(rows_in(own), 1), str(path))
            if size and rows_in(own) not in (0, size):
                own = with_rows(own, torch.arange(size) % whole.count)
                parts += in_calls_of(size, whole)
            else:
                parts.append(whole)
            self._check_fits(own, path)
        return dataclasses.replace(self._inputs, real=Batches(parts), real_origin=self._origin)

    def _own_values(self, path: Path) -> Sample:
        return given.read_input_file(path, self._arguments)

    def _check_fits(self, sample: Sample, path: Path) -> None:
        try:
            given.check_against_file(sample, self._arguments)
        except UsageError as error:
            raise UsageError(f"in {path}, {error.message}", error.hint) from error

    def _read(self, path: Path) -> Sample:
        sample = self._own_values(path)
        if self._hints.feeder:
            return self._hints.feeder.finish(sample)
        return self._inputs.samples[0] | sample
