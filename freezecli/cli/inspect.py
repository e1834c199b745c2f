"""The `inspect` command."""

import json
from pathlib import Path

import click

from freezecli.cli.terminal import debug_option, running


@click.command()
@click.argument("model", required=False, type=click.Path(path_type=Path))
@click.option("--code", is_flag=True, help="Print the model's code instead.")
@click.option("--functions", multiple=True, metavar="SELECTOR", help="With --code: show these modules as submodules.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing shortened.")
@click.option("--recipe", type=click.Path(path_type=Path), help="Take the model from this recipe.")
@debug_option
def inspect(
    model: Path | None, code: bool, functions: tuple[str, ...], as_json: bool, recipe: Path | None, debug: bool
) -> None:
    """Show a model's modules, classes, inputs and attributes.

    MODEL is a TorchScript, torch.export or ONNX file.
    """
    from rich.console import Console
    from rich.syntax import Syntax

    from freezecli.formats import detect_format
    from freezecli.guard import explained
    from freezecli.recipe.locate import find_model, gather_settings

    if functions and not code:
        raise click.UsageError("--functions goes with --code.")
    with running(debug) as progress, explained(lambda: "reading the model"):
        settings = gather_settings(recipe, {"functions": functions} | ({"model": model} if model else {}))
        path = find_model(settings)
        source_format = detect_format(path)
        progress(f"loading {path}")
        from freezecli.inspection.facts import gather_facts
        from freezecli.inspection.view import print_facts
        from freezecli.jobs.choose import device_named, load_source

        source = load_source(path, source_format, device_named("cpu"))
        facts = gather_facts(source)
        if code:
            from freezecli.inspection.code import code_of

            facts["code"], lexer = code_of(source, settings)
    console = Console(highlight=False)
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    elif code and console.is_terminal:
        console.print(Syntax(facts["code"], lexer, theme="ansi_dark", word_wrap=True))
    elif code:
        click.echo(facts["code"])
    else:
        print_facts(facts, console)
