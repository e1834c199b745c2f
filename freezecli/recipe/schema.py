"""The settings of a job. Flags, recipe keys and API arguments all end up here."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from freezecli.errors import UsageError
from freezecli.names import did_you_mean
from freezecli.recipe.input_spec import parse_input_spec

Item = TypeVar("Item")
BUILT_IN_PASSES = {
    "remove_dropout": "Remove dropout that is switched off.",
    "remove_no_ops": "Remove casts, detaches and checks that change nothing.",
    "fold_constants": "Compute what depends on constants alone, unless the file would grow.",
    "fold_batch_norm": "Fold batch norm into the convolution or linear layer before it.",
    "fold_arithmetic": "Fold a constant add, subtract, multiply or divide into the layer before it.",
    "remove_dead_code": "Remove work whose result nothing reads.",
}


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | Path | dict) else value


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [entry for part in value for entry in _flattened(part)]


def _input_spec(text: str) -> str:
    try:
        parse_input_spec(text)
    except UsageError as error:
        raise ValueError(f"{error.message}\n{error.hint}") from error
    return text


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise ValueError(f"unknown device '{text}'\nUse cpu, cuda or cuda:N.")
    return text


Several = Annotated[list[Item], BeforeValidator(_as_list)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class FunctionRule(Settings):
    """Which modules become an ONNX function, and how it is presented."""

    module: Annotated[str, Field(min_length=1)]
    name: Identifier | None = None
    domain: Annotated[str, Field(min_length=1)] | None = None
    attributes: Several[str] = []
    max_definitions: Annotated[int, Field(ge=1)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_selector(cls, value: Any) -> Any:
        return {"module": value} if isinstance(value, str) else value


class PassStep(Settings):
    """A pass, written as `name` or as `name: {option: value}`."""

    name: str
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"name": value}
        if isinstance(value, dict) and len(value) == 1 and "name" not in value:
            [(name, options)] = value.items()
            return {"name": name, "options": options or {}}
        return value

    @model_validator(mode="after")
    def _is_known(self) -> "PassStep":
        if ":" not in self.name and self.name not in BUILT_IN_PASSES:
            raise ValueError(
                f"unknown pass '{self.name}'\n{did_you_mean(self.name, BUILT_IN_PASSES)}"
                "`freezecli passes` lists them; name your own as package.module:function."
            )
        return self


class Checks(Settings):
    when: Literal["each", "end"] = "each"
    on_failure: Literal["error", "warn"] = "error"


class Recipe(Settings):
    model: Path | None = None
    output: Path | None = None
    inputs: Several[Annotated[str, AfterValidator(_input_spec)]] = []
    input_files: Several[Path] = []
    preserve: Several[str] = []
    preserve_parameters: bool = False
    freeze_interfaces: bool = True
    functions: Several[FunctionRule] = []
    passes: Annotated[list[PassStep], BeforeValidator(lambda value: _flattened(_as_list(value)))] = [
        PassStep(name=name) for name in BUILT_IN_PASSES
    ]
    checks: Checks = Checks()
    device: Annotated[str, AfterValidator(_device)] = "cpu"
    verify: bool = True
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    opset: Annotated[int, Field(ge=1)] = 20
    report: Several[Path] = []
    # Where the recipe file lies, and so where its own passes are looked for first. Not a key.
    _folder: Path = Path()

    @property
    def folder(self) -> Path:
        return self._folder

    def placed_in(self, folder: Path) -> "Recipe":
        """The recipe with its paths taken as relative to `folder`."""
        placed = self.model_copy(
            update={
                "model": self.model and folder / self.model.expanduser(),
                "output": self.output and folder / self.output.expanduser(),
                "input_files": [folder / path.expanduser() for path in self.input_files],
                "report": [folder / path.expanduser() for path in self.report],
            }
        )
        placed._folder = folder
        return placed
