"""The recipe's JSON Schema, for editors. It allows the short forms that the reader does."""

from typing import Any

from freezecli.base.dtypes import aliases_of
from freezecli.recipe.pass_table import BUILT_IN_PASSES, PASSES, TUNING_PASSES
from freezecli.recipe.reading import KEY_ALIASES, NEGATED_KEYS
from freezecli.recipe.schema import Recipe

TEXT = {"type": "string"}
# YAML hands an editor's validator a number or a boolean for a name such as `0` or `no`.
NAME = {"type": ["string", "number", "boolean"]}


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    definitions = schema["$defs"]
    for section in [schema, *(definitions[name] for name in ("Target", "FunctionRule", "Gates", "Checks"))]:
        _allow_short_forms(section["properties"])
    for name in ("Target", "FunctionRule"):
        definitions[name] = {"anyOf": [TEXT, definitions[name]]}
    names = [*BUILT_IN_PASSES, *TUNING_PASSES]
    pass_name = {"anyOf": [{"enum": names}, {"type": "string", "pattern": ".:."}]}
    with_options = {
        "type": "object",
        "minProperties": 1,
        "maxProperties": 1,
        "propertyNames": pass_name,
        "properties": {name: {"anyOf": [PASSES[name].options.model_json_schema(), {"type": "null"}]} for name in names},
        "additionalProperties": {"type": ["object", "null"]},
    }
    nested = {"type": "array", "items": {"$ref": "#/$defs/PassStep"}}
    definitions["PassStep"] = {"anyOf": [pass_name, with_options, definitions["PassStep"], nested]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "freezecli recipe"}


def _allow_short_forms(keys: dict[str, Any]) -> None:
    for key, rule in list(keys.items()):
        rule.pop("title", None)
        if rule.get("type") == "array":
            item = NAME if rule["items"] == TEXT else rule["items"]
            rule = {
                "anyOf": [item, {"type": ["array", "null"], "items": item}],
                "description": rule.get("description", ""),
            }
        elif key == "dtype":
            rule["anyOf"].append({"enum": aliases_of("float16", "bfloat16", "float32")})
        elif key in ("rtol", "atol"):
            rule["anyOf"].append({"type": "string", "pattern": r"^[0-9.]+[eE][-+]?[0-9]+$"})
        keys[key] = rule
    if "verify" in keys:
        keys |= {alias: keys[key] for alias, key in KEY_ALIASES.items()}
        keys |= {
            alias: {"type": "boolean", "description": f"The opposite of {key}."} for alias, key in NEGATED_KEYS.items()
        }
    keys |= {key.replace("_", "-"): rule for key, rule in keys.items()}
