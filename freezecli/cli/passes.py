"""The `passes` command."""

import click


@click.command()
def passes() -> None:
    """List the built-in passes in their default order."""
    from freezecli.recipe.schema import BUILT_IN_PASSES, TUNING_PASSES

    formatter = click.HelpFormatter()
    with formatter.section("Passes, in their default order"):
        formatter.write_dl(list(BUILT_IN_PASSES.items()))
    with formatter.section("Passes that `freeze --tune` tries, which are not run by default"):
        formatter.write_dl(list(TUNING_PASSES.items()))
    formatter.write_paragraph()
    formatter.write_text("Choose and order them with `passes` in a recipe. Name your own as package.module:function.")
    click.echo(formatter.getvalue(), nl=False)
