"""Compare two model files."""

from collections.abc import Callable
from pathlib import Path

from freezecli.base.file_formats import Format, detect_format
from freezecli.commands.diff.data import Difference, Side
from freezecli.commands.diff.outputs import compare_outputs
from freezecli.commands.diff.weights import compare_weights
from freezecli.commands.inspect.loaded import inputs_of
from freezecli.core.model import Source
from freezecli.jobs.choose import load_source
from freezecli.recipe.schema import Recipe
from freezecli.report.data import FileRecord


def compare_files(a: Path, b: Path, recipe: Recipe, progress: Callable[[str], None]) -> Difference:
    sources = []
    for path in (a, b):
        progress(f"loading {path}")
        sources.append(load_source(path, detect_format(path), recipe))
    progress("comparing weights")
    first, second = sources
    has_onnx = Format.ONNX in (first.format, second.format)
    weights = compare_weights(first.weights(), second.weights(), has_onnx=has_onnx)
    difference = Difference(_side(first), _side(second), weights)
    if recipe.verify:
        progress("comparing outputs")
        compare_outputs(first, second, recipe, difference)
    else:
        difference.outputs.reason = "--no-verify was given"
    return difference


def _side(source: Source) -> Side:
    file = FileRecord.of(source.path, source.format)
    file.companions = [FileRecord.of(path, path.suffix[1:]) for path in getattr(source, "files", [])[1:]]
    summary = source.summary()
    summary.bytes = file.total_bytes
    return Side(file, summary, [f"{each.name}: {each.type}" for each in inputs_of(source, "forward")])
