"""The `build` command."""

from pathlib import Path
from typing import Any

import click

from freezecli.cli.options import FILE, flags_of, given
from freezecli.cli.terminal import debug_option, quiet_option, running
from freezecli.report.data import Report


@click.command()
@click.argument("recipe", required=False, type=FILE)
@click.option("--recipe", "named_recipe", type=FILE, hidden=True)
@click.option("--force", is_flag=True, help="Build targets that are up to date too.")
@click.option("--check", is_flag=True, help="Build nothing, and exit 1 if a target is stale.")
@click.option("--only", multiple=True, metavar="OUTPUT", help="Only the targets with this output. Globs allowed.")
@flags_of("build")
@quiet_option
@debug_option
def build(
    recipe: Path | None,
    named_recipe: Path | None,
    force: bool,
    check: bool,
    only: tuple[str, ...],
    quiet: bool,
    debug: bool,
    **options: Any,
) -> None:
    """Write a recipe's targets, skipping those that are up to date.

    RECIPE is freezecli.yaml by default.
    """
    from rich.console import Console

    from freezecli.commands.build.building import build_recipe
    from freezecli.report.terminal import print_targets

    finished: list[Report] = []

    def show() -> None:
        print_targets(finished, Console(highlight=False))

    with running(debug, then=show, quiet=quiet, logs=True) as progress:
        build_recipe(
            recipe or named_recipe,
            given(options),
            force=force,
            check=check,
            only=only,
            progress=progress,
            finished=finished.append,
        )
