"""The jobs as Python functions. Importing this loads neither torch nor pydantic."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from freezecli.destination import output_path, refuse_overwriting
from freezecli.errors import FreezeError
from freezecli.formats import detect_format
from freezecli.guard import explained, silenced
from freezecli.report.data import ErrorRecord, FileRecord, Report

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keys of a recipe, which these override."""

    inputs: Sequence[str]
    input_files: Sequence[PathLike]
    preserve: Sequence[str]
    preserve_parameters: bool
    freeze_interfaces: bool
    functions: Sequence[str | Mapping[str, Any]]
    passes: Sequence[Any]
    checks: Mapping[str, str]
    device: str
    verify: bool
    rtol: float
    atol: float
    opset: int
    report: Sequence[PathLike]


def freeze(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Freeze a TorchScript or torch.export file. Raises a FreezeError if nothing was written."""
    return _call("freeze", model, output, recipe, options)


def export_onnx(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Export to ONNX, with selected modules as functions. Raises a FreezeError if nothing was written."""
    return _call("export-onnx", model, output, recipe, options)


def convert(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: Unpack[Options],
) -> Report:
    """Convert a TorchScript file to a torch.export file. Raises a FreezeError if nothing was written."""
    return _call("convert", model, output, recipe, options)


def _call(
    command: str, model: PathLike | None, output: PathLike | None, recipe: PathLike | None, options: Options
) -> Report:
    paths = {key: Path(value) for key, value in (("model", model), ("output", output)) if value is not None}
    with silenced():
        return run_job(command, Path(recipe) if recipe else None, {**options, **paths})


def run_job(
    command: str, recipe_path: Path | None, options: Mapping[str, Any], progress: Callable[[str], None] = lambda _: None
) -> Report:
    from freezecli.recipe.locate import find_model, gather_settings
    from freezecli.report.files import check_report_path, write_report

    report = Report(command)
    # Known before the recipe is read, so that a mistake in the recipe is reported there too.
    report_paths = [check_report_path(Path(path)) for path in _as_list(options.get("report"))]
    stages = ["reading the settings"]

    def enter(stage: str) -> None:
        stages.append(stage)
        progress(stage)

    try:
        with explained(lambda: stages[-1]):
            recipe = gather_settings(recipe_path, options)
            model = find_model(recipe)
            report_paths = []
            refuse_overwriting(recipe.report, [model, *filter(None, [recipe_path, recipe.output])])
            report_paths = [check_report_path(path) for path in recipe.report]
            source_format = detect_format(model)
            report.source = FileRecord.of(model, source_format)
            output = output_path(command, model, source_format, recipe.output)
            enter("importing torch")
            from freezecli.build import build

            build(model, source_format, output, recipe, report, enter)
    except FreezeError as error:
        report.error, error.report = ErrorRecord(error.exit_code, error.message, error.hint), report
        raise
    finally:
        for path in report_paths:
            write_report(report, path)
    return report


def _as_list(paths: PathLike | Sequence[PathLike] | None) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths or []
