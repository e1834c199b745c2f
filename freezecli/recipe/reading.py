"""Read a recipe, so that every mistake is reported with its line.

Scalars stay text and the schema decides their type. YAML's own guesses would turn a module named `no` into False.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from freezecli.base import limits
from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.recipe.schema import Checks, Gates, PassStep, Recipe, Target
from freezecli.recipe.values import FunctionRule, Settings, typed_value

Location = tuple[str | int, ...]
KEY_ALIASES = {"input": "inputs", "input_file": "input_files", "arg": "args"}
NEGATED_KEYS = {"no_verify": "verify", "no_freeze_interfaces": "freeze_interfaces"}
SECTIONS: dict[str | int, type[Settings]] = {
    "functions": FunctionRule,
    "passes": PassStep,
    "checks": Checks,
    "gates": Gates,
    "targets": Target,
}
# What pasting leaves behind, and an editor does not show.
SYNTAX_TRAPS = {
    r"^ *\t": "is indented with a tab. Use spaces",
    "\xa0": "has a no-break space. Type an ordinary one",
    r"^```": "is a Markdown fence. Remove it",
}
LIST_KEYS = ("targets", "functions", "passes")


def read_recipe(path: Path) -> Recipe:
    reader = _Reader(path)
    try:
        recipe = Recipe.model_validate(reader.read())
    except ValidationError as error:
        location, message, hint = _first_problem(error)
        raise reader.error(reader.line_of(location), message, hint) from error
    places = [f"{path}:{reader.line_of(('targets', index))}" for index in range(len(recipe.targets))]
    return recipe.placed_in(path.parent, places)


def with_options(recipe: Recipe, options: Mapping[str, Any]) -> Recipe:
    """The recipe with flags or API arguments in place of its keys."""
    try:
        given = Recipe.model_validate(options)
    except ValidationError as error:
        raise UsageError(*_first_problem(error)[1:]) from error
    return recipe.model_copy(update={key: getattr(given, key) for key in options})


def _first_problem(error: ValidationError) -> tuple[Location, str, str]:
    problem = error.errors()[0]
    location = problem["loc"]
    key = ".".join(part for part in location if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        known = next((SECTIONS[part] for part in reversed(location[:-1]) if part in SECTIONS), Recipe).model_fields
        return location, f"unknown key '{key}'", f"{did_you_mean(str(location[-1]), known)}Keys: {', '.join(known)}."
    if problem["type"] == "value_error":
        message, _, hint = str(problem["ctx"]["error"]).partition("\n")
        return location, message, hint
    if "inputs" in location and isinstance(problem["input"], dict):
        return location, "an input is one piece of text", 'Write it without a space after the colon, as in "x:1,3".'
    if problem["type"] == "missing":
        return location, f"'{key}' is missing", "Add it."
    return location, f"'{key}' cannot be {problem['input']!r:.80}", problem["msg"].replace("Input", "It", 1) + "."


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[Location, int] = {(): 1}
        self.visited = 0

    def error(self, line: int, message: str, hint: str) -> UsageError:
        return UsageError(f"{self.path}:{line}: {message}", hint)

    def line_of(self, location: Location) -> int:
        while location not in self.lines:
            location = location[:-1]
        return self.lines[location]

    def read(self) -> dict[str, Any]:
        root = self._compose()
        settings = self._value(root, (), 0) if root else None
        if not isinstance(settings, dict | None):
            raise self.error(1, "a recipe is a mapping of keys to values", "Write lines such as `model: model.pt`.")
        return settings or {}

    def _compose(self) -> yaml.Node | None:
        try:
            with self.path.open("rb") as file:
                data = file.read(limits.RECIPE_BYTES + 1)
            if len(data) > limits.RECIPE_BYTES:
                hint = "Check that this is the recipe, and not the model."
                raise self.error(1, f"a recipe may have at most {limits.RECIPE_BYTES:,} bytes", hint)
            self._check_nesting(data)
            root: yaml.Node | None = yaml.compose(data, yaml.SafeLoader)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}", "Check the recipe's path.") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise self.error(line, f"not valid YAML: {error.problem}", _syntax_hint(error)) from error
        except (yaml.YAMLError, RecursionError) as error:
            raise self.error(1, "not readable as YAML text", "Save it as UTF-8.") from error
        return root

    def _check_nesting(self, data: bytes) -> None:
        """Refuse a deep recipe while parsing it, before it is built."""
        depth = 0
        for count, event in enumerate(yaml.parse(data, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if _exceeds_limits(depth, count):
                raise self._too_large(event.start_mark.line + 1 if event.start_mark else 1)

    def _too_large(self, line: int) -> UsageError:
        hint = f"The limits are {limits.RECIPE_VALUES:,} values and {limits.RECIPE_NESTING} levels, aliases expanded."
        return self.error(line, "the recipe is too large or too deeply nested", hint)

    def _value(self, node: yaml.Node, location: Location, depth: int) -> Any:
        self.lines.setdefault(location, node.start_mark.line + 1)
        self.visited += 1
        if _exceeds_limits(depth, self.visited):
            raise self._too_large(self.lines[location])
        key = _within_job(location)
        if len(key) == 1 and key[0] in LIST_KEYS and isinstance(node, yaml.MappingNode):
            return [self._value(node, (*location, 0), depth + 1)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth)
        if isinstance(node, yaml.SequenceNode):
            items = self._flattened(node, depth) if key == ("passes",) else node.value
            return [self._value(item, (*location, index), depth + 1) for index, item in enumerate(items)]
        if node.tag.endswith(":null"):
            return None
        is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return typed_value(node.value) if is_plain and _is_argument(key) else node.value

    def _flattened(self, node: yaml.Node, depth: int) -> list[yaml.Node]:
        self.visited += 1
        if not isinstance(node, yaml.SequenceNode) or _exceeds_limits(depth, self.visited):
            return [node]
        return [entry for item in node.value for entry in self._flattened(item, depth + 1)]

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        is_job = not _within_job(location)
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.error(line, "a key must be a plain name", "Check the brackets and the indentation.")
            if key_node.tag.endswith(":merge"):
                merged = self._merged(value_node, location, depth) | merged
                continue
            within = _within_job(location)
            # An option's name is a Python name, but the keys inside its value are data.
            is_data = within == ("rename",) or _is_argument(within)
            written: str = key_node.value if is_data else key_node.value.replace("-", "_")
            key = (KEY_ALIASES | NEGATED_KEYS).get(written, written) if is_job else written
            if key in mapping:
                first = self.lines[(*location, key)]
                raise self.error(line, f"the key '{key}' is repeated", f"Merge it with the one on line {first}.")
            self.lines[(*location, key)] = line
            value = self._value(value_node, (*location, key), depth + 1)
            mapping[key] = _negated(value) if is_job and written in NEGATED_KEYS else value
        # Among a job's settings, a key that is left empty counts as left out.
        return {key: value for key, value in (merged | mapping).items() if value is not None or not is_job}

    def _merged(self, node: yaml.Node, location: Location, depth: int) -> dict[str, Any]:
        """What YAML's `<<` brings in. Of several mappings, the first wins."""
        merged: dict[str, Any] = {}
        for part in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(part, yaml.MappingNode):
                raise self.error(part.start_mark.line + 1, "`<<` takes a mapping", "Point it at an anchor of one.")
            merged = self._value(part, location, depth + 1) | merged
        return merged


def _exceeds_limits(depth: int, values: int) -> bool:
    return depth > limits.RECIPE_NESTING or values > limits.RECIPE_VALUES


def _within_job(location: Location) -> Location:
    """A place in a target as if it were at the top."""
    return location[2:] if location[:1] == ("targets",) and len(location) > 1 else location


def _negated(value: Any) -> Any:
    try:
        return not TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return value  # the schema reports it, with its line


def _is_argument(location: Location) -> bool:
    """Of a pass or of the model. Its type is not known, and its keys are the user's own."""
    return (len(location) > 3 and location[0] == "passes") or (len(location) > 1 and location[0] == "args")


def _syntax_hint(error: yaml.MarkedYAMLError) -> str:
    text = (error.problem_mark and error.problem_mark.buffer) or ""
    for number, line in enumerate(text.splitlines(), 1):
        for pattern, advice in SYNTAX_TRAPS.items():
            if re.search(pattern, line.partition("#")[0]):
                return f"Line {number} {advice}."
    return "Check the indentation, and quote values that start with * or hold a colon and a space."
