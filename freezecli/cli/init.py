"""The `init` command."""

from pathlib import Path
from typing import Any

import click

from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.names import printable
from freezecli.cli.options import FILE, flag, flags_of, given
from freezecli.cli.terminal import debug_option, running


@click.command()
@click.argument("model", required=False, type=FILE)
@click.option("-o", "--output", type=FILE, default="freezecli.yaml", show_default=True, help="Where to write.")
@click.option("--force", is_flag=True, help="Replace a recipe that is there.")
@flag("verify", "Try each target, and comment out one that fails.")
@flags_of("init")
@debug_option
def init(output: Path, force: bool, debug: bool, **options: Any) -> None:
    """Write a commented recipe for a model, ready for `build`."""
    from freezecli.base.destination import refuse_overwriting
    from freezecli.base.staging import check_writable, write_text
    from freezecli.jobs.runs import Run
    from freezecli.recipe.locate import DEFAULT_RECIPE, find_model
    from freezecli.recipe.reading import with_options
    from freezecli.recipe.schema import Recipe

    with running(debug) as progress, (run := Run(progress)).guarded():
        settings = with_options(Recipe(), given(options))
        model = find_model(settings)
        refuse_overwriting([output], [model, *settings.input_files])
        if output.exists() and not force:
            raise UsageError(f"{output} exists already", "Add --force to replace it, or name another with -o.")
        check_writable(output)
        run.enter("importing torch")
        from freezecli.commands.init import plan_recipe, recipe_text

        starter = plan_recipe(model, settings, run)
        if all(starter.targets.values()):
            reasons = "\n".join(f"{name}: {problem}" for name, problem in starter.targets.items())
            hint = f"{reasons}\nAdd --no-verify to write a recipe anyway."
            raise UnsupportedError(f"no target works for {model}", hint)
        write_text(output, recipe_text(starter, output.parent))
    click.echo(f"wrote {output}")
    for name, problem in starter.targets.items():
        state = "works" if settings.verify else "not tried"
        if problem:
            state = f"left out, since {problem}"
        click.echo(printable(f"  dist/{name}: {state}"))
    if not starter.has_inputs:
        click.echo(printable(f"The output will be NOT VERIFIED. {starter.inputs_note}"))
    click.echo("Next: freezecli build" if output == DEFAULT_RECIPE else f"Next: freezecli build {output}")
