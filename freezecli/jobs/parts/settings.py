"""Share a recipe's settings out among the parts."""

from collections.abc import Callable, Mapping
from pathlib import Path

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean, matching
from freezecli.core.pipeline import Pipeline
from freezecli.core.results import is_chosen
from freezecli.formats.python.source import CapturedSource
from freezecli.recipe.preprocess_spec import parse_preprocess_spec
from freezecli.recipe.schema import Recipe

Has = Callable[[CapturedSource, str], bool]


def part_path(output: Path, part: str) -> Path:
    if not part:
        return output
    return output.with_name(f"{output.stem}.{part}{output.suffix}")


def settings_by_part(pipeline: Pipeline, sources: Mapping[str, CapturedSource], recipe: Recipe) -> dict[str, Recipe]:
    if isinstance(recipe.quantize, dict):
        for name in recipe.quantize.keys() - sources.keys():
            hint = f"{did_you_mean(name, sources)}Its parts: {', '.join(sources)}."
            raise UsageError(f"quantize: the model has no part '{name}'", hint)
    return {name: _settings_for(name, pipeline, sources, recipe) for name in sources}


def _settings_for(part: str, pipeline: Pipeline, sources: Mapping[str, CapturedSource], recipe: Recipe) -> Recipe:
    """The recipe without what names something of another part only. A name that no part has stays, and is refused."""

    def is_for_it(name: str, has: Has) -> bool:
        return has(sources[part], name) or not any(has(other, name) for other in sources.values())

    own: dict[str, object] = {
        "rename": {old: new for old, new in recipe.rename.items() if is_for_it(old, _has_input_or_output)},
        "keep_outputs": [name for name in recipe.keep_outputs if is_for_it(name, _has_output)],
        "keep_float32": [pattern for pattern in recipe.keep_float32 if is_for_it(pattern, _has_module)],
        "preserve": [pattern for pattern in recipe.preserve if is_for_it(pattern, _has_attribute)],
        "functions": [rule for rule in recipe.functions if is_for_it(rule.module, _calls_module)],
        "preprocess": [
            text for text in recipe.preprocess if is_for_it(parse_preprocess_spec(text).name, _has_input_or_output)
        ],
        # It scores the whole.
        "metric": None,
        "gates": recipe.gates.model_copy(update={"max_metric_drop": None}),
    }
    if isinstance(recipe.quantize, dict):
        own["quantize"] = recipe.quantize.get(part)
    if recipe.baseline:
        own["baseline"] = part_path(recipe.baseline, part)
    if part != pipeline.entry:
        own |= {"inputs": [], "input_files": [], "data": []}
    return recipe.model_copy(update=own)


def _has_input_or_output(source: CapturedSource, name: str) -> bool:
    return name in source.interface()


def _has_output(source: CapturedSource, pattern: str) -> bool:
    return any(is_chosen(name, [pattern]) for name in source.output_names())


def _has_module(source: CapturedSource, pattern: str) -> bool:
    return bool(matching(pattern, source.module_classes()))


def _has_attribute(source: CapturedSource, pattern: str) -> bool:
    return bool(matching(pattern, [*source.module_classes(), *source.weight_bytes()]))


def _calls_module(source: CapturedSource, selector: str) -> bool:
    used = {path: cls for path, cls in source.module_classes().items() if cls}
    return bool(matching(selector, list(used))) or any(f".{cls}".endswith(f".{selector}") for cls in used.values())
