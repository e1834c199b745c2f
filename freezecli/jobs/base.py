"""The steps that differ between jobs."""

import abc
from collections.abc import Sequence
from pathlib import Path

from freezecli.formats import Format
from freezecli.model import Draft, Inputs, Runner, Source
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Blame, Report, Summary
from freezecli.verify.check import Reference
from freezecli.verify.compare import Tolerance


class Job(abc.ABC):
    source: Source
    output_format: Format
    # What blame calls the making of the draft, which comes before any pass.
    first_step: str
    needs_inputs = True

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def methods(self) -> Sequence[str]:
        """The methods that the output will have."""
        return ["forward"]

    def editable(self, report: Report) -> Sequence[str]:
        """The tensors in the output's state dict that users may edit."""
        return ()

    def source_files(self) -> Sequence[Path]:
        return [self.source.path]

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
