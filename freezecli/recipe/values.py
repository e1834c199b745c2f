"""The types of the settings' values, with the checks and conversions that belong to each."""

import ast
import contextlib
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from freezecli.base.dtypes import canonical_name
from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.recipe.input_spec import parse_input_spec
from freezecli.recipe.preprocess_spec import parse_preprocess_spec
from freezecli.recipe.runtime_table import RUNTIME_NAMES

Item = TypeVar("Item")
RANDOM_WEIGHTS = "random"
QuantizeMode = Literal["int8", "int8-static", "int4"]
QUANTIZE_MODES = get_args(QuantizeMode)


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | Path | dict) else value


def _pairs(value: Any) -> Any:
    """A mapping, or texts such as `NAME=VALUE`, as flags give them."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs: dict[str, str] = {}
    for text in as_list(value):
        name, has_value, rest = str(text).partition("=")
        if not has_value or name.strip() in pairs:
            raise ValueError(
                f"'{text}' is {'given twice' if has_value else 'not NAME=VALUE'}\nGive each name once, as in depth=3."
            )
        pairs[name.strip()] = rest.strip()
    return pairs


def _arguments(value: Any) -> Any:
    pairs = _pairs(value)
    return pairs if pairs is value else {name: typed_value(text) for name, text in pairs.items()}


def typed_value(text: str) -> Any:
    """For what has no schema: numbers, booleans and lists as JSON or Python writes them, and else the text itself."""
    for read in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text


def _input_spec(text: str) -> str:
    try:
        parse_input_spec(text)
    except UsageError as error:
        raise ValueError(f"{error.message}\n{error.hint}") from error
    return text


def _preprocess_spec(text: str) -> str:
    try:
        parse_preprocess_spec(text)
    except UsageError as error:
        raise ValueError(f"{error.message}\n{error.hint}") from error
    return text


def _function_name(text: str) -> str:
    if not re.fullmatch(r"[\w.]+:\w+", text):
        raise ValueError(f"'{text}' names no function\nWrite it as package.module:function.")
    return text


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise ValueError(f"unknown device '{text}'\nUse cpu, cuda or cuda:N.")
    return text


def _runtime(name: str) -> str:
    if name not in RUNTIME_NAMES:
        nearest = did_you_mean(name, RUNTIME_NAMES)
        raise ValueError(f"unknown runtime '{name}'\n{nearest}Name each alone, from: {', '.join(RUNTIME_NAMES)}.")
    return name


def _without_repeats(names: list[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _dtype(value: Any) -> Any:
    if isinstance(value, str):
        return canonical_name(value)
    return value


def _modes(value: Any, _: ValidatorFunctionWrapHandler) -> Any:
    """One mode, or one for each of some parts. pydantic would name both halves of the union in an error."""
    if isinstance(value, str) and "=" in value:
        value = _pairs(value.split(","))
    if value is None or value == {}:
        return None
    for mode in value.values() if isinstance(value, dict) else [value]:
        if mode not in QUANTIZE_MODES:
            nearest = did_you_mean(str(mode), QUANTIZE_MODES)
            raise ValueError(f"'quantize' cannot be {mode!r}\n{nearest}Choose from: {', '.join(QUANTIZE_MODES)}.")
    if isinstance(value, dict):
        return {str(part): mode for part, mode in value.items()}
    return value


def _path(path: Path) -> Path:
    if "\0" in str(path) or not path.name:
        raise ValueError(f"{str(path)!r} is not the name of a file\nGive a file's path.")
    return path


def _file_or_folder(path: Path) -> Path:
    if "\0" in str(path):
        raise ValueError(f"{str(path)!r} is not a path\nGive that of a file or a folder.")
    return path


def _file_or_random(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Only the bare word is no file. pydantic would name both halves of the union in an error."""
    if value == RANDOM_WEIGHTS:
        return value
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"'weights' cannot be {value!r}\nGive a file's path, or `random`.")
    return validate(_path(Path(value)))


Several = Annotated[list[Item], BeforeValidator(as_list)]
File = Annotated[Path, AfterValidator(_path)]
Place = Annotated[Path, AfterValidator(_file_or_folder)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Text = Annotated[str, Field(min_length=1)]
TextOrNumber = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]
Renames = Annotated[dict[str, Text], BeforeValidator(_pairs)]
Weights = Annotated[Path | Literal["random"], WrapValidator(_file_or_random)]
InputSpec = Annotated[str, AfterValidator(_input_spec)]
PreprocessSpec = Annotated[str, AfterValidator(_preprocess_spec)]
FunctionName = Annotated[str, AfterValidator(_function_name)]
Device = Annotated[str, AfterValidator(_device)]
RuntimeName = Annotated[str, AfterValidator(_runtime), Field(json_schema_extra={"enum": list(RUNTIME_NAMES)})]
Runtimes = Annotated[list[RuntimeName], BeforeValidator(as_list), AfterValidator(_without_repeats)]
Quantize = Annotated[QuantizeMode | dict[str, QuantizeMode] | None, WrapValidator(_modes)]
Precision = Annotated[Literal["float32", "float16", "bfloat16"] | None, BeforeValidator(_dtype)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class FunctionRule(Settings):
    """Which modules become an ONNX function, and how it is presented."""

    module: Text
    name: Identifier | None = None
    domain: Text | None = None
    attributes: Several[str] = []
    max_definitions: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_selector(cls, value: Any) -> Any:
        return {"module": value} if isinstance(value, str) else value
