"""The targets of a recipe, and the job that each one's extension picks."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freezecli.base.destination import FORMAT_NAMES, companions
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import CAPTURED, Format, detect_format
from freezecli.base.names import did_you_mean, matching
from freezecli.recipe.locate import MODEL_SUFFIXES, find_model
from freezecli.recipe.reading import with_options
from freezecli.recipe.schema import Recipe

OUTPUT_FORMATS = dict.fromkeys(MODEL_SUFFIXES, Format.TORCHSCRIPT) | {".pt2": Format.EXPORTED, ".onnx": Format.ONNX}


@dataclass(frozen=True)
class Target:
    place: str  # file.yaml:LINE
    recipe: Recipe
    model: Path
    output: Path

    @property
    def files(self) -> list[Path]:
        """All that it may write, but for reports."""
        return [self.output, *companions(self.output, OUTPUT_FORMATS[self.output.suffix.lower()])]

    def command(self) -> str:
        source = detect_format(self.model, trust=self.recipe.trust)
        output = OUTPUT_FORMATS[self.output.suffix.lower()]
        if output is Format.ONNX:
            return "export-onnx"
        if source is output or (source in CAPTURED and output is Format.EXPORTED):
            return "freeze"
        if source is Format.TORCHSCRIPT:
            return "convert"
        if source in CAPTURED:
            raise UsageError(
                f"{self.place}: {self.model} cannot become TorchScript", "End the output's name with .pt2 or .onnx."
            )
        hint = "End the output's name with " + (".onnx." if source is Format.ONNX else ".pt2 or .onnx.")
        raise UsageError(f"{self.place}: {FORMAT_NAMES[source]} file cannot become {FORMAT_NAMES[output]} file", hint)


def targets_of(recipe: Recipe, recipe_path: Path, flags: Mapping[str, Any]) -> list[Target]:
    """Each target with its settings and model. A recipe with an `output` and no `targets` has that as its one."""
    listed = list(recipe.each_target())
    if not listed and recipe.output:
        listed = [(f"{recipe_path}:1", recipe.model_copy(update={"report": []}))]
    if not listed:
        hint = "Add lines such as\n  targets:\n    - output: dist/model.onnx"
        raise UsageError(f"{recipe_path} has no targets", hint)
    outputs = [own.output for _, own in listed if own.output]
    targets = []
    for place, own in listed:
        if own.output is None:
            raise UsageError(f"{place}: this target has no `output`", "Add one; its extension picks the job.")
        if own.output.suffix.lower() not in OUTPUT_FORMATS:
            message = f"{place}: the extension of {own.output.name} picks no job"
            raise UsageError(message, "End its name with .pt, .pt2 or .onnx.")
        targets.append(Target(place, with_options(own, flags), find_model(own, recipe.folder, outputs), own.output))
    _refuse_clashes(targets, recipe_path)
    return targets


def chosen(targets: Sequence[Target], patterns: Sequence[str]) -> list[Target]:
    """The targets whose output, or the name of it, matches a glob. All of them if there is none."""
    names = {id(target): [os.path.normpath(target.output), target.output.name] for target in targets}
    known = [name for both in names.values() for name in both]
    patterns = [os.path.normpath(pattern) for pattern in patterns]
    for pattern in patterns:
        if not matching(pattern, known):
            hint = f"{did_you_mean(pattern, known)}Targets: {', '.join(known[::2])}."
            raise UsageError(f"no target matches '{pattern}'", hint)
    return [each for each in targets if not patterns or any(matching(one, names[id(each)]) for one in patterns)]


def _refuse_clashes(targets: Sequence[Target], recipe_path: Path) -> None:
    """Refuse to write what has been read or written before. A target may read what an earlier one writes."""
    taken = {recipe_path.resolve(): "the recipe"}
    for target in targets:
        for path in [
            target.model,
            *target.recipe.input_files,
            *target.recipe.data,
            *filter(None, [target.recipe.weights_file]),
        ]:
            taken.setdefault(path.resolve(), f"read by the target at {target.place}")
        for path in [*target.files, *target.recipe.report]:
            if path.resolve() in taken:
                raise UsageError(f"{target.place}: {path} is also {taken[path.resolve()]}", "Give it another name.")
            taken[path.resolve()] = f"written by the target at {target.place}"
