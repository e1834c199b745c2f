"""The settings of a job. Flags, recipe keys and API arguments all end up here."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from freezecli.base.names import did_you_mean
from freezecli.base.origins import is_a_place
from freezecli.recipe import keys, values
from freezecli.recipe.keys import MODELS_OWN_KEYS, PATH_KEYS, SETTINGS
from freezecli.recipe.pass_table import BUILT_IN_PASSES, PASSES, TUNING_PASSES, Level, Options
from freezecli.recipe.runtime_table import ONNXRUNTIME
from freezecli.recipe.values import Ratio, Settings, Several, Share, Tolerance, as_list


def _flattened(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return [value]
    return [entry for part in value for entry in _flattened(part)]


class PassStep(Settings):
    """A pass, written as `name` or as `name: {option: value}`."""

    name: str
    options: dict[str, Any] = Field(default={})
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
    max_error: Tolerance | None = Field(default=None, description="For a lossy file: its error over the spread.")
    max_kl: Tolerance | None = Field(default=None, description="For a lossy file: the KL divergence from the source.")
    min_cosine: Share | None = Field(default=None, description="For a lossy file: the cosine similarity.")
    min_top1: Share | None = Field(default=None, description="For a lossy file: how often the largest score agrees.")
    max_metric_drop: Tolerance | None = Field(default=None, description="How far `metric` may be below the source's.")
    same_signature: bool = Field(default=False, description="The inputs and results must be those of the baseline.")
    max_size_ratio: Ratio | None = Field(default=None, description="The output's size over the baseline's.")
    max_slowdown: Ratio | None = Field(default=None, description="Its time over the baseline's, or else the source's.")
    require_verification: bool = Field(default=False, description="Fail rather than write a file that is NOT VERIFIED.")


def _model_of_keys() -> type[Settings]:
    types = get_type_hints(keys.Keys, vars(keys), {"values": values}, include_extras=True)
    fields: dict[str, Any] = {}
    for name, row in SETTINGS.items():
        fields[name] = (types[name], Field(default=row.default, description=row.help))
    return create_model("Keys", __base__=Settings, **fields)


if TYPE_CHECKING:

    class _Keys(Settings, keys.Keys):
        """What a type checker needs to know of the model that is made below."""

else:
    _Keys = _model_of_keys()


class Target(_Keys):
    """The settings of one job."""

    # These sections have no flags. Every other key is a row in keys.py.
    passes: Annotated[list[PassStep], BeforeValidator(lambda value: _flattened(as_list(value)))] = Field(
        default=[PassStep(name=name) for name in BUILT_IN_PASSES],
        description="Passes in order. Nested lists are flattened.",
    )
    checks: Checks = Checks()
    gates: Gates = Gates()

    @model_validator(mode="before")
    @classmethod
    def _from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict) and "import" in value and "imports" not in value:
            return {"imports" if key == "import" else key: each for key, each in value.items()}  # as the flag has it
        return {"output": value} if isinstance(value, str) else value

    @property
    def is_for_onnxruntime_alone(self) -> bool:
        """Only then may the file hold that runtime's own operators."""
        return self.runtime == [ONNXRUNTIME]

    @property
    def is_for_gpu(self) -> bool:
        """float16 gains nothing on a CPU, so such a file is for a GPU wherever it is written."""
        return self.device.startswith("cuda") or self.dtype == "float16"

    @property
    def further_runtimes(self) -> list[str]:
        """Those that are named beside onnxruntime."""
        return [name for name in self.runtime if name != ONNXRUNTIME]

    @property
    def quantize_mode(self) -> values.QuantizeMode | None:
        """For one file. Modes by part have been shared out before any job sees them."""
        assert not isinstance(self.quantize, dict)
        return self.quantize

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
