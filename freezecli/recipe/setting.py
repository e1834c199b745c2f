"""How a row in the table of settings is written."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    """A recipe's key, which is also an argument of the API and a flag of some commands."""

    # A list or a dictionary makes a flag that can be repeated, and a boolean makes a switch.
    default: object
    help: str
    # The commands that have it as a flag.
    commands: tuple[str, ...] = ()
    # The flag's spellings, where they are not the key's name with dashes.
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    # What the flag's text is turned into. The key's type checks the value afterwards.
    flag_type: type | None = None
    # The values that --help shows and the shell completes.
    choices: tuple[str, ...] = ()
    # What --help says that the default is.
    shown_default: str = ""
    # In a recipe it is relative to the recipe's folder. The build cache leaves it out of the settings that it
    # compares, and must be told to watch the file.
    is_path: bool = False
    # It is dropped when the recipe in the current folder is used for another model.
    is_models_own: bool = False


def setting(default: object, help_text: str, commands: tuple[str, ...] = (), **details: Any) -> Any:
    """A `Setting` that type checkers take for a value of the key's type, as with `dataclasses.field`."""
    return Setting(default, help_text, commands, **details)
