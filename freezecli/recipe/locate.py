"""Find the recipe and the model when the command line names neither."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format, detect_format
from freezecli.base.staging import is_same_file
from freezecli.recipe.reading import read_recipe, with_options
from freezecli.recipe.schema import Recipe

DEFAULT_RECIPE = Path("freezecli.yaml")
MODEL_SUFFIXES = {".pt", ".pt2", ".pth", ".jit", ".ts", ".torchscript"}


def gather_settings(recipe_path: Path | None, options: Mapping[str, Any]) -> Recipe:
    """The named recipe, or the one in the current folder, overridden by `options`."""
    if recipe_path is not None or not DEFAULT_RECIPE.is_file():
        return with_options(read_recipe(recipe_path) if recipe_path else Recipe(), options)
    recipe = read_recipe(DEFAULT_RECIPE)
    if recipe.model and options.get("model") and not is_same_file(recipe.model, Path(options["model"])):
        recipe = recipe.for_another_model(f"{DEFAULT_RECIPE} is for {recipe.model}")
    return with_options(recipe, options)


def find_model(recipe: Recipe, folder: Path = Path(), outputs: Sequence[Path] = ()) -> Path:
    """`outputs` are the files that the recipe writes, which are not its model."""
    if recipe.model:
        return recipe.model
    files = [
        path for path in sorted(folder.iterdir()) if path.is_file() and not _is_set_aside(path) and path not in outputs
    ]
    models = [path for path in files if _is_model(path)]
    # With no sound model here, take a file that looks like one: loading it will say what is wrong with it.
    models = models or [path for path in files if path.suffix in MODEL_SUFFIXES]
    if not models:
        raise UsageError("no model was named, and this folder holds none", "Give its path after the command.")
    if len(models) > 1:
        listed = "".join(f"\n  {path}" for path in models)
        raise UsageError("no model was named, and this folder holds several", f"Name one of them:{listed}")
    return models[0]


def _is_set_aside(path: Path) -> bool:
    return ".frozen." in path.name or path.suffix == ".onnx" or path.name.startswith(".")


def _is_model(path: Path) -> bool:
    try:
        return detect_format(path) is not Format.ONNX
    except UsageError:
        return False
