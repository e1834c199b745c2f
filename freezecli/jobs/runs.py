"""What surrounds every job: its stages, errors and report files. Importing this loads neither torch nor pydantic."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from freezecli.base.announcements import announce
from freezecli.base.destination import output_path, refuse_overwriting
from freezecli.base.digests import forget_digests, stamp_of
from freezecli.base.errors import FreezeError, UsageError
from freezecli.base.file_formats import CAPTURED, Format, detect_format
from freezecli.base.guard import collector_relaxed, explained, room_for_nesting
from freezecli.base.origins import code_name, settings_in
from freezecli.base.reads import Reads
from freezecli.base.staging import check_writable
from freezecli.base.versions import library_versions
from freezecli.report.data import ErrorRecord, FileRecord, Report
from freezecli.report.verdict import conclude

if TYPE_CHECKING:
    from freezecli.core.model import Source
    from freezecli.recipe.schema import Recipe

Progress = Callable[[str], None]
FIRST_STAGE = "reading the settings"


class Run:
    """One command. It may do several jobs, which share the models that it has loaded."""

    def __init__(self, progress: Progress = lambda _: None) -> None:
        self.sources: dict[Hashable, list[Source]] = {}
        # What the code of the last job's model opened.
        self.reads = Reads()
        self._progress = progress
        self._stage = FIRST_STAGE
        forget_digests()

    def enter(self, stage: str) -> None:
        self._stage = stage
        announce(stage=stage)
        self._progress(stage)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Whatever is raised inside comes out as a FreezeError."""
        with explained(lambda: self._stage), collector_relaxed(), room_for_nesting():
            yield

    @contextlib.contextmanager
    def reporting(self, report: Report, early: Sequence[Path] = ()) -> Iterator[Callable[[Sequence[Path]], None]]:
        """Write the report on leaving, on failure too. Yields a function that sets the files to write it to.

        `early` has those that are known before the recipe is read, so that a mistake in the recipe is reported too.
        """
        from freezecli.report.files import check_report_path, write_report

        paths: list[Path] = []

        def report_to(wanted: Sequence[Path]) -> None:
            paths[:] = map(check_report_path, wanted)
            announce(report=id(report), command=report.command, paths=[str(path.absolute()) for path in paths])

        report_to(early)
        try:
            with self.guarded():
                yield report_to
        except FreezeError as error:
            if not (error.step or report.targets) and self._stage != FIRST_STAGE:
                error.step = self._stage.partition(": ")[0]  # without the count of a loop
            report.error = ErrorRecord(error.exit_code, error.message, error.hint, error.step, error.place)
            error.report = report
            raise
        finally:
            conclude(report)
            for path in paths:
                write_report(report, path)
            report_to([])

    def job(self, recipe: "Recipe", model: Path, report: Report) -> None:
        self.reads = Reads()
        source_format = detect_format(model, trust=recipe.trust)
        if source_format not in CAPTURED:
            report.source = FileRecord.of(model, source_format)
        output = output_path(report.command, model, source_format, recipe.output)
        check_writable(output)
        _check_source_settings(recipe, model, source_format)
        self.enter("importing torch")
        import torch

        report.versions = library_versions() | {"torch": str(torch.__version__)}
        from freezecli.jobs.choose import new_job, shared_sources
        from freezecli.jobs.feeding import with_files_to_verify
        from freezecli.jobs.produce import produce

        recipe = with_files_to_verify(recipe, output)
        if source_format in CAPTURED:
            from freezecli.jobs.bundles import produce_bundle

            self.enter(f"capturing {model}")
            parts: Any = shared_sources(
                model, source_format, recipe, self.sources, for_onnx=report.command == "export-onnx", output=output
            )
            report.source = dataclasses.replace(FileRecord.of(parts[0].files[0], source_format), path=str(model))
            self.reads = parts[0].blueprint.reads
            report.weights = parts[0].blueprint.weights
            produce_bundle(parts, recipe, output, report, self.enter)
            return
        self.enter(f"loading {model}")
        stamp = stamp_of(model)
        [source] = shared_sources(model, source_format, recipe, self.sources)
        produce(new_job(report.command, source, recipe), stamp, output, report, self.enter)


def _check_source_settings(recipe: "Recipe", model: Path, source_format: Format) -> None:
    """Going on without them would write another model than the user has in mind."""
    is_pickled = source_format is Format.PYTHON and not code_name(model)
    if (recipe.args or recipe.weights) and (is_pickled or source_format is not Format.PYTHON):
        raise UsageError(f"--arg and --weights are for Python code, and {model} is none", "Leave them out.")
    if recipe.weights_key and not (recipe.weights_file or is_pickled):
        raise UsageError("--weights-key chooses within a checkpoint, and none was given", "Add --weights FILE.")
    if recipe.parts and source_format not in CAPTURED:
        hint = "Name the model's class, as in net.py:Net, or leave it out."
        raise UsageError(f"--part runs the model's Python code, and {model} has none", hint)
    if isinstance(recipe.quantize, dict) and source_format not in CAPTURED:
        raise no_parts_to_quantize(model)
    if recipe.task and source_format is not Format.HUB:
        raise UsageError(f"--task is for a transformers model, and {model} is none", "Leave it out.")


def no_parts_to_quantize(model: Path) -> UsageError:
    return UsageError(f"`quantize` names parts, and {model} becomes one file", "Give it one mode, such as int8.")


def run_job(
    command: str, recipe_path: Path | None, options: Mapping[str, Any], progress: Progress = lambda _: None
) -> Report:
    from freezecli.recipe.locate import find_model, gather_settings

    run, report = Run(progress), Report(command)
    with run.reporting(report, paths_in(options.get("report"))) as report_to:
        recipe = gather_settings(recipe_path, options)
        model = find_model(recipe)
        report_to([])
        named = filter(None, [recipe_path, recipe.output, recipe.weights_file, recipe.baseline])
        refuse_overwriting(recipe.report, [model, *settings_in(model), *recipe.input_files, *recipe.data, *named])
        report_to(recipe.report)
        if recipe.note:
            report.warn(recipe.note)
        run.job(recipe, model, report)
    return report


def paths_in(value: Any) -> list[Path]:
    if isinstance(value, str | os.PathLike):
        return [Path(value)]
    return [Path(each) for each in value or []]
