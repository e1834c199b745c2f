"""The commands that serve shells and editors: `completion` and `schema`."""

import json

import click
from click.shell_completion import get_completion_class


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
    from freezecli.recipe.json_schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
