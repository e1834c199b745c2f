"""The jobs as Python functions. Importing this loads neither torch nor pydantic.

Each takes the keys of a recipe as keyword arguments, which override the recipe. `recipe/keys.py` lists them.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from freezecli.base.guard import silenced
from freezecli.jobs.runs import run_job
from freezecli.report.data import Report

PathLike = str | os.PathLike[str]


def freeze(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: object,
) -> Report:
    """Freeze a TorchScript or torch.export file. Raises a FreezeError if nothing was written."""
    return _call("freeze", model, output, recipe, options)


def export_onnx(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: object,
) -> Report:
    """Export to ONNX, with selected modules as functions. Raises a FreezeError if nothing was written."""
    return _call("export-onnx", model, output, recipe, options)


def convert(
    model: PathLike | None = None,
    output: PathLike | None = None,
    *,
    recipe: PathLike | None = None,
    **options: object,
) -> Report:
    """Convert a TorchScript file to a torch.export file. Raises a FreezeError if nothing was written."""
    return _call("convert", model, output, recipe, options)


def build_targets(
    recipe: PathLike | None = None, *, force: bool = False, check: bool = False, **options: object
) -> Report:
    """Write a recipe's stale targets. Raises a FreezeError if one fails or, with `check`, is stale."""
    from freezecli.commands.build.building import build_recipe

    with silenced():
        return build_recipe(Path(recipe) if recipe else None, options, force=force, check=check)


def _call(
    command: str,
    model: PathLike | None,
    output: PathLike | None,
    recipe: PathLike | None,
    options: Mapping[str, object],
) -> Report:
    paths = {key: Path(value) for key, value in (("model", model), ("output", output)) if value is not None}
    with silenced():
        return run_job(command, Path(recipe) if recipe else None, {**options, **paths})
