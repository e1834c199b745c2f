"""The `passes` command."""

import click


@click.command()
def passes() -> None:
    """List the built-in passes in their default order."""
    from freezecli.recipe.pass_table import PASSES, Kind

    titles = {
        Kind.EXACT: "Passes, in their default order",
        Kind.FUSION: "Fusions, which follow them where --opset or --runtime has the operator",
        Kind.TUNING: "Further passes, which --tune tries",
        Kind.LOSSY: "Passes that change results, which only their flag adds",
    }
    formatter = click.HelpFormatter()
    for kind, title in titles.items():
        rows = [row for row in PASSES.values() if row.kind is kind]
        with formatter.section(title):
            formatter.write_dl([(row.name, f"{row.summary} [{', '.join(row.modules)}]") for row in rows])
    formatter.write_paragraph()
    formatter.write_text("Choose and order them with `passes` in a recipe. Name your own as package.module:function.")
    click.echo(formatter.getvalue(), nl=False)
