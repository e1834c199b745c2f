"""The staged files of a part, as the whole runs them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from freezecli.core.model import Results, Runner, Sample, Source
from freezecli.core.steps import Written
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.job import Job


@dataclass(frozen=True)
class PartFiles:
    """Both are from before --preprocess, since the code around a part gives it the model's own floats."""

    job: Job
    # With all of its results, whatever --keep-output leaves to the file.
    source: Source
    final: Written
    unquantized: Written

    @classmethod
    def of(cls, checked: Staged, source: Source, folder: Path) -> "PartFiles":
        """`checked` is about to be published. The files that are not, move to `folder`."""
        final = dataclasses.replace(checked.written, path=checked.output)
        if checked.normalized:
            checked = checked.normalized
            final = _moved(checked, folder / "normalized")
        unquantized = final
        if checked.unquantized:
            unquantized = _moved(checked.unquantized, folder / "unquantized")
        return cls(checked.job, source, final, unquantized)

    def open(self) -> Runner:
        return self._open(self.final)

    def open_exact(self) -> Runner:
        """Under a narrower --dtype no exact file is written, and the eager part stands in."""
        if self.job.narrows:
            return self.source.reference()
        return self._open(self.unquantized)

    def _open(self, written: Written) -> Runner:
        file = self.job.open(written)
        if self.job.recipe.keep_outputs:
            return _Completed(file, self.source.reference())
        return file


def eager_parts(parts: Mapping[str, PartFiles]) -> dict[str, Runner]:
    return {name: part.source.reference() for name, part in parts.items()}


def _moved(staged: Staged, folder: Path) -> Written:
    folder.mkdir(parents=True, exist_ok=True)
    for path in staged.files:
        path.replace(folder / path.name)
    return dataclasses.replace(staged.written, path=folder / staged.written.path.name)


class _Completed(Runner):
    """The whole may need results that the file was told to leave out. The eager part gives those."""

    def __init__(self, file: Runner, eager: Runner) -> None:
        self._file = file
        self._eager = eager

    def call(self, method: str, sample: Sample) -> Results:
        return Results(self._eager.call(method, sample).values | self._file.call(method, sample).values)
