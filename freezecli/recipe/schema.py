"""The settings of a job. Flags, recipe keys and API arguments all end up here."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean
from freezecli.base.origins import is_a_place
from freezecli.recipe.input_spec import parse_input_spec
from freezecli.recipe.pass_table import BUILT_IN_PASSES, PASSES, TUNING_PASSES, Level, Options

Item = TypeVar("Item")
PATH_KEYS = ("model", "output", "input_files", "report", "weights", "baseline")
MODELS_OWN_KEYS = ("output", "report", "trust", "args", "weights", "weights_key", "task", "baseline")
RANDOM_WEIGHTS = "random"
DTYPE_SPELLINGS = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str | Path | dict) else value


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [entry for part in value for entry in _flattened(part)]


def _pairs(value: Any) -> Any:
    """A mapping, or texts such as `NAME=VALUE`, as flags give them."""
    if not isinstance(value, str | list | tuple):
        return value
    pairs: dict[str, str] = {}
    for text in _as_list(value):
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


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", text):
        raise ValueError(f"unknown device '{text}'\nUse cpu, cuda or cuda:N.")
    return text


def _dtype(value: Any) -> Any:
    return DTYPE_SPELLINGS.get(name := value.removeprefix("torch."), name) if isinstance(value, str) else value


def _path(path: Path) -> Path:
    if "\0" in str(path) or not path.name:
        raise ValueError(f"{str(path)!r} is not the name of a file\nGive a file's path.")
    return path


def _file_or_random(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Only the bare word is no file. pydantic would name both halves of the union in an error."""
    if value == RANDOM_WEIGHTS:
        return value
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"'weights' cannot be {value!r}\nGive a file's path, or `random`.")
    return validate(_path(Path(value)))


Several = Annotated[list[Item], BeforeValidator(_as_list)]
File = Annotated[Path, AfterValidator(_path)]
Identifier = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
Tolerance = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]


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
    level: Level | None = Field(default=None, description="The graph that your own pass takes. By default, program.")

    @property
    def is_custom(self) -> bool:
        return ":" in self.name

    @property
    def levels(self) -> list[Level]:
        return [self.level or Level.PROGRAM] if self.is_custom else list(PASSES[self.name].modules)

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
        if self.is_custom:
            return self
        known = [*BUILT_IN_PASSES, *TUNING_PASSES]
        if self.name not in known:
            raise ValueError(
                f"unknown pass '{self.name}'\n{did_you_mean(self.name, known)}"
                "`freezecli passes` lists them; name your own as package.module:function."
            )
        if self.level:
            raise ValueError(f"pass '{self.name}' is built in, and has its own levels\nRemove `level`.")
        self._check_options(PASSES[self.name].options)
        return self

    def _check_options(self, types: type[Options]) -> None:
        try:
            types.model_validate(self.options)
        except ValidationError as error:
            option, known = str(error.errors()[0]["loc"][0]), list(types.model_fields)
            nearest = "" if option in known else did_you_mean(option, known)
            raise ValueError(
                f"pass '{self.name}' cannot take {option}: {self.options.get(option)!r}\n"
                f"{nearest}Its options: {', '.join(known) or 'none'}."
            ) from error


class Checks(Settings):
    """When the graph is checked while passes run, and what a failed check does."""

    when: Literal["each", "end"] = "each"
    on_failure: Literal["error", "warn"] = "error"


class Gates(Settings):
    """Conditions on an output. One that fails exits 1, and nothing is written."""

    max_size: Annotated[ByteSize, Field(gt=0)] | None = Field(
        default=None, description="With companion files, as in 50MB."
    )
    forbid_operators: Several[str] = Field(default=[], description="Names or globs, as the report lists operators.")
    min_cosine: Share | None = Field(default=None, description="For quantize. With int8, 0.99 by default.")
    min_top1: Share | None = Field(default=None, description="For quantize: how often the largest score must agree.")
    max_kl: Tolerance | None = Field(default=None, description="For quantize: the KL divergence from the source.")
    same_signature: bool = Field(default=False, description="The inputs and results must be those of the baseline.")
    max_size_ratio: Ratio | None = Field(default=None, description="The output's size over the baseline's.")
    max_slowdown: Ratio | None = Field(default=None, description="Its time over the baseline's, or else the source's.")
    require_verification: bool = Field(default=False, description="Fail rather than write a file that is NOT VERIFIED.")


class Target(Settings):
    """The settings of one job."""

    model: File | None = Field(default=None, description="A saved model, net.py:Net, or hf:OWNER/NAME.")
    args: Annotated[dict[str, Any], BeforeValidator(_arguments)] = Field(
        default={}, description="For Python code: what it is called with."
    )
    weights: Annotated[Path | Literal["random"], WrapValidator(_file_or_random)] | None = Field(
        default=None, description="For Python code: safetensors, a state_dict or a checkpoint, or `random`."
    )
    weights_key: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = Field(
        default=None, description="Which set of weights in the checkpoint, as in ema.module."
    )
    task: str | None = Field(default=None, description="For a transformers model: the head, as in text-classification.")
    rename: Annotated[dict[str, Annotated[str, Field(min_length=1)]], BeforeValidator(_pairs)] = Field(
        default={}, description="New names for ONNX inputs and outputs."
    )
    output: File | None = Field(default=None, description="Where to write. In a target, its extension picks the job.")
    method: Annotated[str, Field(min_length=1)] | None = Field(
        default=None, description="For ONNX and `convert`: the TorchScript method to write, in place of `forward`."
    )
    imports: Several[str] = Field(default=[], description="Modules or shared libraries that register operators.")
    inputs: Several[Annotated[str, AfterValidator(_input_spec)]] = Field(
        default=[], description="As in x:batch=2,3:float32."
    )
    input_files: Several[File] = Field(default=[], description=".npz files of real inputs, by argument name.")
    preserve: Several[str] = Field(
        default=[], description="Attributes, submodules and methods to keep live. Globs allowed."
    )
    preserve_parameters: bool = Field(default=False, description="Keep every parameter and buffer.")
    freeze_interfaces: bool = Field(default=True, description="Inline calls through module interfaces, or refuse them.")
    functions: Several[FunctionRule] = Field(default=[], description="Modules to keep as ONNX functions.")
    passes: Annotated[list[PassStep], BeforeValidator(lambda value: _flattened(_as_list(value)))] = Field(
        default=[PassStep(name=name) for name in BUILT_IN_PASSES],
        description="Passes in order. Nested lists are flattened.",
    )
    checks: Checks = Checks()
    no_checks: bool = Field(default=False, description="List the file's conditions, but leave their checks out of it.")
    gates: Gates = Gates()
    device: Annotated[str, AfterValidator(_device)] = Field(default="cpu", description="cpu, cuda or cuda:N.")
    dtype: Annotated[Literal["float32", "float16", "bfloat16"] | None, BeforeValidator(_dtype)] = Field(
        default=None, description="The precision of convolutions and matrix products. By default, the source's."
    )
    keep_float32: Several[str] = Field(
        default=[], description="Modules that dtype and quantize leave alone. Globs allowed."
    )
    tune: bool = Field(default=False, description="Time candidate rewrites, and keep those that win and verify.")
    baseline: File | None = Field(default=None, description="An earlier artifact to compare the output with.")
    bench: bool = Field(default=False, description="Time the source and the output.")
    verify: bool = Field(default=True, description="Compare the output with the source before publishing it.")
    rtol: Tolerance | None = Field(default=None, description="Relative tolerance.")
    atol: Tolerance | None = Field(default=None, description="Tolerance as a share of the output's typical size.")
    opset: Annotated[int, Field(ge=1)] = Field(default=20, description="The ONNX opset.")
    runtime: Literal["onnxruntime"] | None = Field(default=None, description="Allow that runtime's own operators.")
    quantize: Literal["int8", "int8-static", "int4"] | None = Field(
        default=None, description="For ONNX: store weights as integers, within the limits that the gates set."
    )
    trust: bool = Field(
        default=False, description="Allow a .pt2 that loads only by unpickling objects or evaluating text."
    )
    report: Several[File] = Field(default=[], description=".json, .md or .html files for the report.")

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict) and "import" in value and "imports" not in value:
            return {"imports" if key == "import" else key: each for key, each in value.items()}  # as the flag has it
        return {"output": value} if isinstance(value, str) else value

    @property
    def weights_file(self) -> Path | None:
        return self.weights if isinstance(self.weights, Path) else None

    def paths_in(self, folder: Path) -> dict[str, Any]:
        """The keys that hold paths, with those taken as relative to `folder`."""

        def placed(value: Any) -> Any:
            return list(map(placed, value)) if isinstance(value, list) else folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises on an unknown user)

        paths = {key: getattr(self, key) for key in PATH_KEYS}
        paths["weights"] = self.weights_file
        if self.model and not is_a_place(self.model):
            del paths["model"]
        return {key: placed(value) for key, value in paths.items() if value}


class Recipe(Target):
    """Settings for freezecli. Flags override them, and paths are relative to this file."""

    targets: Several[Target] = Field(
        default=[], description="What `build` writes. A target's keys override those above."
    )
    # Where the recipe file lies, and so where its own passes are looked for first. Not a key.
    _folder: Path = Path()
    # `file.yaml:LINE` for each target.
    _places: tuple[str, ...] = ()
    # A warning about how these settings came about.
    _note: str = ""

    @property
    def note(self) -> str:
        return self._note

    def for_another_model(self, note: str) -> "Recipe":
        """Without the keys that would overwrite its own model's files, or that only hold for that model."""
        own = self.model_fields_set & set(MODELS_OWN_KEYS)
        recipe = self.model_copy(update={key: Recipe.model_fields[key].default for key in own})
        recipe._note = f"{note}, so these keys were not used: {', '.join(sorted(own))}" if own else ""
        return recipe

    @property
    def folder(self) -> Path:
        return self._folder

    @property
    def has_custom_passes(self) -> bool:
        return any(step.is_custom for step in self.passes)

    def placed_in(self, folder: Path, places: Sequence[str] = ()) -> "Recipe":
        targets = [target.model_copy(update=target.paths_in(folder)) for target in self.targets]
        placed = self.model_copy(update=self.paths_in(folder) | {"targets": targets})
        placed._folder, placed._places = folder, tuple(places)
        return placed

    def each_target(self) -> Iterator[tuple[str, "Recipe"]]:
        """Where each target stands, and its settings. The output and report at the top are not handed down."""
        for place, target in zip(self._places, self.targets, strict=True):
            own = {key: getattr(target, key) for key in target.model_fields_set}
            yield place, self.model_copy(update={"targets": [], "output": None, "report": []} | own)
