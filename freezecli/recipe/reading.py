"""Read a recipe, so that every mistake is reported with its line.

Scalars stay text and the schema decides their type. YAML's own guesses would turn a module named `no` into False.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from freezecli.errors import UsageError
from freezecli.names import did_you_mean
from freezecli.recipe.schema import Checks, FunctionRule, PassStep, Recipe, Settings

Location = tuple[str | int, ...]
MOST_VALUES = 100_000
DEEPEST_NESTING = 32
KEY_ALIASES = {"input": "inputs", "input_file": "input_files"}
NEGATED_KEYS = {"no_verify": "verify", "no_freeze_interfaces": "freeze_interfaces"}
SECTIONS: dict[str | int, type[Settings]] = {"functions": FunctionRule, "passes": PassStep, "checks": Checks}


def read_recipe(path: Path) -> Recipe:
    reader = _Reader(path)
    try:
        return Recipe.model_validate(reader.read()).placed_in(path.parent)
    except ValidationError as error:
        location, message, hint = _first_problem(error)
        raise reader.error(reader.line_of(location), message, hint) from error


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
        known = (SECTIONS[location[0]] if len(location) > 1 else Recipe).model_fields
        return location, f"unknown key '{key}'", f"{did_you_mean(str(location[-1]), known)}Keys: {', '.join(known)}."
    if problem["type"] == "value_error":
        message, _, hint = str(problem["ctx"]["error"]).partition("\n")
        return location, message, hint
    if problem["type"] == "missing":
        return location, f"'{key}' is missing", "Add it."
    return location, f"'{key}' cannot be {problem['input']!r}", problem["msg"].replace("Input", "It", 1) + "."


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
        return {key: value for key, value in (settings or {}).items() if value is not None}

    def _compose(self) -> yaml.Node | None:
        try:
            root: yaml.Node | None = yaml.compose(self.path.read_bytes(), yaml.SafeLoader)
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}", "Check the path after --recipe.") from error
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            hint = "Check the indentation, and quote values that start with * or hold a colon and a space."
            raise self.error(line, f"not valid YAML: {error.problem}", hint) from error
        except (yaml.YAMLError, RecursionError) as error:
            raise self.error(1, "not readable as YAML text", "Save it as UTF-8.") from error
        return root

    def _value(self, node: yaml.Node, location: Location, depth: int) -> Any:
        self.lines.setdefault(location, node.start_mark.line + 1)
        self.visited += 1
        if depth > DEEPEST_NESTING or self.visited > MOST_VALUES:
            raise self.error(self.lines[location], "the recipe is too large or too deeply nested", "Check its aliases.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, location, depth)
        if isinstance(node, yaml.SequenceNode):
            items = self._flattened(node, depth) if location == ("passes",) else node.value
            return [self._value(item, (*location, index), depth + 1) for index, item in enumerate(items)]
        if node.tag.endswith(":null"):
            return None
        is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
        return _option_value(node.value) if is_plain and _is_pass_option(location) else node.value

    def _flattened(self, node: yaml.Node, depth: int) -> list[yaml.Node]:
        self.visited += 1
        if not isinstance(node, yaml.SequenceNode) or depth > DEEPEST_NESTING or self.visited > MOST_VALUES:
            return [node]
        return [entry for item in node.value for entry in self._flattened(item, depth + 1)]

    def _mapping(self, node: yaml.MappingNode, location: Location, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            line = key_node.start_mark.line + 1
            written = str(key_node.value).replace("-", "_")
            key = written if location else (KEY_ALIASES | NEGATED_KEYS).get(written, written)
            if key in mapping:
                first = self.lines[(*location, key)]
                raise self.error(line, f"the key '{key}' is repeated", f"Merge it with the one on line {first}.")
            self.lines[(*location, key)] = line
            value = self._value(value_node, (*location, key), depth + 1)
            mapping[key] = _negated(value) if not location and written in NEGATED_KEYS else value
        return mapping


def _negated(value: Any) -> Any:
    try:
        return not TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return value  # the schema reports it, with its line


def _is_pass_option(location: Location) -> bool:
    return len(location) > 3 and location[0] == "passes"


def _option_value(text: str) -> Any:
    """A pass's options have no schema, so numbers and booleans are read as JSON reads them."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
