"""Compare two model files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format, detect_format
from freezecli.core.model import Inputs, Source
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.choose import load_source
from freezecli.jobs.comparing.outputs import compare_outputs, not_compared
from freezecli.jobs.comparing.weights import compare_weights
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Difference, FileRecord, Side
from freezecli.runtimes.table import check_runtimes_named
from freezecli.verify.inputs.given import wanted_by
from freezecli.verify.inputs.samples import dtype_name


def compare_files(a: Path, b: Path, recipe: Recipe, progress: Callable[[str], None]) -> Difference:
    check_runtimes_named(recipe.further_runtimes)
    sources = []
    for path in (a, b):
        progress(f"loading {path}")
        sources.append(load_source(path, detect_format(path, trust=recipe.trust), recipe))
    if recipe.further_runtimes and all(source.format is not Format.ONNX for source in sources):
        raise UsageError("--runtime is for ONNX files, and neither of these is one", "Leave it out.")
    return compare_sources(sources[0], sources[1], recipe, progress)


def compare_sources(
    first: Source, second: Source, recipe: Recipe, progress: Callable[[str], None], inputs: Inputs | None = None
) -> Difference:
    """`inputs` are used if both files accept them."""
    progress("comparing weights")
    has_onnx = Format.ONNX in (first.format, second.format)
    weights = compare_weights(first.weights(), second.weights(), has_onnx=has_onnx)
    difference = Difference(_side(first), _side(second), weights)
    if recipe.verify:
        progress("comparing outputs")
        compare_outputs(first, second, recipe, difference, inputs)
    else:
        difference.outputs = not_compared("--no-verify was given")
    return difference


def _side(source: Source) -> Side:
    file = dataclasses.replace(FileRecord.of(source.files[0], source.format), path=str(source.path))
    file.companions = [FileRecord.of(path, path.suffix[1:]) for path in source.files[1:]]
    summary = source.summary()
    summary.bytes = file.total_bytes
    return Side(file, summary, [f"{name}: {text}" for name, text in input_types(source, "forward").items()])


def input_types(source: Source, method: str) -> dict[str, str]:
    """By name. A traced file records the shapes that it was traced with."""
    if isinstance(source, ScriptSource) and source.is_traced and not (hints := source.hints(method)).guessed:
        return {
            name: f"{dtype_name(dtype)} of shape {list(shape)}" for name, [(shape, dtype)] in hints.candidates.items()
        }
    return {argument.name: wanted_by(argument) for argument in source.signature(method) or []}
