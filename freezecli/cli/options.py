"""Make flags from the table of settings."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from freezecli.recipe.keys import SETTINGS
from freezecli.recipe.setting import Setting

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


# The settings whose values are names in the model.
NAMES_IN_MODEL: dict[str, Callable[["Facts"], Iterable[str]]] = {
    "functions": lambda facts: [module_class.name for module_class in facts.classes()],
    "preserve": lambda facts: [attribute.name for attribute in facts.attributes],
    "keep_float32": lambda facts: facts.modules,
}


def flags_of(command_name: str) -> Decorator:
    """Give a command a flag for each setting that names it."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for name, row in reversed(SETTINGS.items()):
            if command_name in row.commands:
                command = flag(name)(command)
        return command

    return decorate


def flag(name: str, help_text: str | None = None) -> Decorator:
    """The flag for a setting. A command in which it means something else gives its own `help_text`."""
    row = SETTINGS[name]
    dashed = name.replace("_", "-")
    spellings = row.flags or (f"--{dashed}",)
    help_text = help_text or row.help
    if row.shown_default:
        help_text += f" [default: {row.shown_default}]"
    if row.default is True:
        return click.option(f"--{dashed}/--no-{dashed}", name, default=True, help=help_text)
    if row.default is False:
        return click.option(*spellings, name, is_flag=True, help=help_text)
    return click.option(
        *spellings,
        name,
        type=_type_of(row),
        multiple=isinstance(row.default, list | dict),
        metavar=row.metavar or "|".join(row.choices) or None,
        shell_complete=_completion_of(name),
        help=help_text,
    )


def _type_of(row: Setting) -> click.Path | type | None:
    if row.is_path:
        return click.Path(path_type=row.flag_type or Path)
    return row.flag_type


def _completion_of(name: str) -> Callable[..., list[str]] | None:
    if name in NAMES_IN_MODEL:
        return offering_from_model(NAMES_IN_MODEL[name])
    if SETTINGS[name].choices:
        return offering(*SETTINGS[name].choices)
    return None


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the user typed, which override the recipe."""
    source_of = click.get_current_context().get_parameter_source
    return {key: value for key, value in options.items() if source_of(key) is not ParameterSource.DEFAULT}
