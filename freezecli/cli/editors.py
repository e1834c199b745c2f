"""The commands that serve shells and editors: `completion` and `schema`."""

from pathlib import Path

import click
from click.shell_completion import get_completion_class

SCHEMA = Path(__file__).parent.parent / "recipe" / "recipe.schema.json"


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes freezecli's command lines.

    \b
    For bash or zsh:  eval "$(freezecli completion bash)"
    For fish:         freezecli completion fish | source
    """
    completer = get_completion_class(shell)
    assert completer is not None
    click.echo(
        completer(click.get_current_context().find_root().command, {}, "freezecli", "_FREEZECLI_COMPLETE").source()
    )


@click.command()
def schema() -> None:
    """Print the JSON Schema of a recipe, for your editor."""
    click.echo(SCHEMA.read_text(encoding="utf-8"), nl=False)
