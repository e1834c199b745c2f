"""The jobs as Python functions. Importing this loads neither torch nor pydantic."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from freezecli.base.guard import silenced
from freezecli.jobs.runs import run_job
from freezecli.report.data import Report

__all__ = ["Options", "build_targets", "convert", "export_onnx", "freeze", "run_job"]

PathLike = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The keys of a recipe, which these override."""

    args: Mapping[str, Any]
    weights: PathLike  # or the text "random"
    weights_key: str
    task: str
    rename: Mapping[str, str]
    method: str
    imports: Sequence[str]
    inputs: Sequence[str]
    input_files: Sequence[PathLike]
    preserve: Sequence[str]
    preserve_parameters: bool
    freeze_interfaces: bool
    functions: Sequence[str | Mapping[str, Any]]
    passes: Sequence[Any]
    checks: Mapping[str, str]
    no_checks: bool
    gates: Mapping[str, Any]
    device: str
    dtype: str
    keep_float32: Sequence[str]
    tune: bool
    baseline: PathLike
    bench: bool
    trust: bool
    verify: bool
    rtol: float
    atol: float
    opset: int
    runtime: str
    quantize: str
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


def build_targets(
    recipe: PathLike | None = None, *, force: bool = False, check: bool = False, **options: Unpack[Options]
) -> Report:
    """Write a recipe's stale targets. Raises a FreezeError if one fails or, with `check`, is stale."""
    from freezecli.commands.build.building import build_recipe

    with silenced():
        return build_recipe(Path(recipe) if recipe else None, options, force=force, check=check)


def _call(
    command: str, model: PathLike | None, output: PathLike | None, recipe: PathLike | None, options: Options
) -> Report:
    paths = {key: Path(value) for key, value in (("model", model), ("output", output)) if value is not None}
    with silenced():
        return run_job(command, Path(recipe) if recipe else None, {**options, **paths})
