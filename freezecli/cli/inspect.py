"""The `inspect` command."""

import contextlib
import json
from pathlib import Path
from typing import Any

import click

from freezecli.base.file_formats import Format, detect_format
from freezecli.base.names import printable
from freezecli.cli.options import FILE, flag, flags_of, given
from freezecli.cli.terminal import debug_option, running
from freezecli.jobs.runs import Run


@click.command()
@click.argument("model", required=False, type=FILE)
@click.option("--code", is_flag=True, help="Print the model's code instead.")
@flag("functions", "With --code: show these modules as submodules.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing shortened.")
@click.option("--recipe", type=FILE, help="Take the model from this recipe.")
@flags_of("inspect")
@debug_option
def inspect(
    model: Path | None,
    code: bool,
    functions: tuple[str, ...],
    as_json: bool,
    recipe: Path | None,
    debug: bool,
    **options: Any,
) -> None:
    """Show a model's modules, classes, inputs and attributes.

    MODEL is a TorchScript, torch.export or ONNX file, net.py:Net or hf:OWNER/NAME.
    """
    from rich.console import Console

    from freezecli.commands.inspect.exported import exported_facts
    from freezecli.commands.inspect.view import print_facts
    from freezecli.recipe.locate import find_model, gather_settings

    if functions and not code:
        raise click.UsageError("--functions goes with --code.")
    with running(debug) as progress, (run := Run(progress)).guarded(), contextlib.ExitStack() as stack:
        flags = given({"model": model, **options})
        settings = gather_settings(recipe, {"functions": functions} | flags)
        path = find_model(settings)
        source_format = detect_format(path, trust=settings.trust)
        run.enter(f"loading {path}")
        if source_format is Format.EXPORTED and not code:
            facts = exported_facts(path)
        else:
            from freezecli.commands.inspect.loaded import gather_facts, opened

            source = stack.enter_context(opened(path, source_format, settings))
            facts = gather_facts(source)
        data = facts.as_dict()
        if code:
            from freezecli.commands.inspect.code import code_of

            text, lexer = code_of(source, settings)
            data["code"] = text
    console = Console(highlight=False)
    if as_json:
        click.echo(json.dumps(data, indent=2))
    elif code and console.is_terminal:
        from rich.syntax import Syntax

        console.print(Syntax(printable(text), lexer, theme="ansi_dark", word_wrap=True))
    elif code:
        click.echo(printable(text))
    else:
        print_facts(facts, console)
