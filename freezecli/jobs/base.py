"""The steps that differ between jobs."""

import abc
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.base.mapping import reclaim_memory
from freezecli.base.names import did_you_mean, listing, matching
from freezecli.core.model import Draft, Inputs, Runner, Source
from freezecli.passes.runner import run_passes
from freezecli.recipe.schema import PRECISION_PASS, TUNING_PASSES, PassStep, Recipe
from freezecli.report.data import Blame, Report, Summary
from freezecli.verify.check import Reference
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs
from freezecli.verify.inputs.samples import Trial


class Job(abc.ABC):
    source: Source
    output_format: Format
    # What blame calls the making of the draft, which comes before any pass.
    first_step: str
    # Such a job records the model on inputs, so it needs some, and their free axes decide what the output accepts.
    keeps_axes_free = True
    may_tune = False
    # The copy that the passes last worked on.
    latest: Draft | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @property
    def tunes(self) -> bool:
        return self.may_tune and self.recipe.tune

    @property
    def dtype(self) -> str | None:
        """The precision that this job gives to the output's layers."""
        return self.recipe.dtype

    def methods(self) -> Sequence[str]:
        """The methods that the output will have."""
        return ["forward"]

    def editable(self) -> Sequence[str]:
        """The tensors in the output's state dict that users may edit."""
        return ()

    def source_files(self) -> Sequence[Path]:
        return [self.source.path]

    def check_settings(self, warn: Callable[[str], None]) -> None:
        """One recipe may serve several commands, so a setting that is not for this one is no error."""
        tuning = ["tune"] * self.recipe.tune + [step.name for step in self.recipe.passes if step.name in TUNING_PASSES]
        if tuning and not self.may_tune:
            warn(f"{listing(tuning)}: not applied, since only `freeze` tunes for torch's kernels")
        paths = [path for path in self.source.module_classes() if path] if self.dtype else []
        for pattern in self.recipe.keep_float32 if self.dtype else ():
            if not matching(pattern, paths):
                hint = f"{did_you_mean(pattern, paths)}`freezecli inspect {self.source.path}` lists them all."
                raise UsageError(f"{self.source.path} has no module '{pattern}' to keep in float32", hint)

    def find_inputs(self) -> Inputs | None:
        is_required = self.keeps_axes_free or self.tunes
        if not (is_required or self.recipe.verify):
            return None
        if self.source.signature(self.methods()[0]) is None:
            hint = "Only `freezecli freeze` takes other methods."
            raise UsageError(f"{self.source.path} has no `forward` method", hint)
        trial = Trial.of(self.source, self.methods(), may_skip_running=not (self.recipe.verify or self.tunes))
        inputs = resolve_inputs(self.source, self.recipe, trial)
        if inputs is None and is_required:
            message = f"{self.source.path} records no inputs that it accepts, and none could be guessed"
            raise UsageError(message, flags_to_add(trial.signatures[self.methods()[0]]))
        del trial
        self.reclaim_memory()
        return inputs

    def steps(self) -> list[PassStep]:
        """The recipe's passes that apply. A change of precision goes after the folds and before the tuning."""
        steps = [step for step in self.recipe.passes if self.may_tune or step.name not in TUNING_PASSES]
        if self.dtype:
            # In ONNX, attention is spelt out, and its softmax would be in half precision too.
            attention = self.output_format is not Format.ONNX
            options = {"dtype": self.dtype, "keep": self.recipe.keep_float32, "attention": attention}
            position = next((index for index, step in enumerate(steps) if step.name in TUNING_PASSES), len(steps))
            steps.insert(position, PassStep.model_construct(name=PRECISION_PASS, options=options))
        return steps

    def prepare(self, inputs: Inputs | None, report: Report, progress: Callable[[str], None]) -> None:
        """Make a draft and run the passes over it."""
        progress(self.first_step)
        self.forget_draft()
        self.latest = self.draft(inputs, report)
        if self.latest:
            run_passes(self.latest, self.steps(), self.recipe, report, progress)
        if any(step.name == PRECISION_PASS and not step.nodes_changed for step in report.passes):
            report.warn(f"--dtype {self.dtype} changed nothing: no convolution or matrix product is in another dtype")

    def forget_draft(self) -> None:
        if self.latest:
            self.latest = None
            self.reclaim_memory()

    def reclaim_memory(self) -> None:
        """Each load of a large model is gone before the next is made."""
        reclaim_memory(sum(path.stat().st_size for path in self.source_files()))

    @abc.abstractmethod
    def draft(self, inputs: Inputs | None, report: Report) -> Draft | None:
        """Start from the source again. None if the job has nothing for passes to work on."""

    @abc.abstractmethod
    def write(self, path: Path, report: Report) -> Summary:
        """Write the latest draft."""

    @abc.abstractmethod
    def open(self, path: Path, report: Report) -> Runner:
        """Load the written file as its users will."""

    def blame_writing(self, path: Path, reference: Reference, tolerance: Tolerance) -> Blame:
        """The latest draft matches the source, but the file written from it does not."""
        return Blame("writing the file")
