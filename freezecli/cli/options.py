"""The options that several commands share."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

if TYPE_CHECKING:
    from freezecli.commands.inspect.facts import Facts

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
FILE = click.Path(path_type=Path)


def offering(*words: str) -> Callable[..., list[str]]:
    """Shell completion for a value that the recipe's schema checks."""
    return lambda _context, _option, typed: [word for word in words if word.startswith(typed)]


def offering_from_model(names_in: Callable[["Facts"], Iterable[str]]) -> Callable[..., list[str]]:
    """Shell completion with a model's own names. Only a .pt2 can be read quickly enough."""

    def offer(context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
        from freezecli.base.errors import FreezeError
        from freezecli.base.file_formats import Format, detect_format
        from freezecli.commands.inspect.exported import exported_facts
        from freezecli.recipe.locate import find_model, gather_settings

        try:
            named = context.params.get("model") or next(iter(context.args), None)
            model = Path(named) if named else find_model(gather_settings(context.params.get("recipe"), {}))
            names = names_in(exported_facts(model)) if detect_format(model) is Format.EXPORTED else []
        except FreezeError:
            return []
        return [name for name in names if name.startswith(typed) and name.isprintable()]

    return offer


INPUTS: list[Decorator] = [
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="SPEC",
        help="As in ids:batch=2,9:int64 or sr=16000. Named axes stay free.",
    ),
    click.option(
        "--input-file",
        "input_files",
        multiple=True,
        type=FILE,
        help="Real inputs, by name or position: .npz, .npy, or saved by torch.",
    ),
]
TOLERANCES: list[Decorator] = [
    click.option("--rtol", type=float, help="Relative tolerance. [default: 1e-4, more with --dtype]"),
    click.option("--atol", type=float, help="Tolerance as a share of the output's typical size. [default: as --rtol]"),
]
DEVICE: Decorator = click.option(
    "--device",
    metavar="cpu|cuda[:N]",
    shell_complete=offering("cpu", "cuda"),
    help="Where to work, and where the output's tensors live. [default: cpu]",
)
VERIFY: Decorator = click.option(
    "--verify/--no-verify", default=True, help="Compare the output with the source before publishing it."
)
REPORT: Decorator = click.option(
    "--report", multiple=True, type=FILE, help="Also write the report to a .json, .md or .html file."
)
TRUST: Decorator = click.option(
    "--trust", is_flag=True, help="Allow a file that needs unpickling or evaluating, and a hub model's own code."
)
IMPORT: Decorator = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="A module, .py file or shared library that registers the model's operators.",
)
SOURCE: list[Decorator] = [
    click.option("--arg", "args", multiple=True, metavar="NAME=VALUE", help="For net.py:Net: call it with this."),
    # As text, so that ./random stays the name of a file.
    click.option(
        "--weights",
        type=click.Path(),
        metavar="FILE|random",
        help="For net.py:Net: safetensors, a state_dict or a checkpoint. `random` allows untrained weights.",
    ),
    click.option("--weights-key", metavar="KEY", help="Which set of weights in the checkpoint, as in ema.module."),
    click.option("--task", metavar="TASK", help="For hf:OWNER/NAME: the head, as in text-classification."),
]


def dtype_option(help_text: str) -> Decorator:
    dtypes = ("float32", "float16", "bfloat16")
    return click.option("--dtype", metavar="|".join(dtypes), shell_complete=offering(*dtypes), help=help_text)


def with_options(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user typed, which override the recipe."""
    source_of = click.get_current_context().get_parameter_source
    return {key: value for key, value in options.items() if source_of(key) is not ParameterSource.DEFAULT}
