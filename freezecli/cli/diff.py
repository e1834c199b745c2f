"""The `diff` command."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import click

from freezecli.base.errors import UsageError
from freezecli.cli.options import FILE, flag, flags_of, given
from freezecli.cli.terminal import debug_option, quiet_option, running


@click.command()
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option("--recipe", type=FILE, help="Take inputs and tolerances from this recipe.")
@flag("verify", "Run both files, or compare their structure only.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with nothing shortened.")
@flag("dtype", "Use the default tolerances for this precision.")
@flags_of("diff")
@quiet_option
@debug_option
def diff(
    a: Path,
    b: Path,
    recipe: Path | None,
    as_json: bool,
    report: tuple[Path, ...],
    quiet: bool,
    debug: bool,
    **options: Any,
) -> None:
    """Compare two model files. Exits 1 if their outputs differ.

    A and B may have different formats.
    """
    from rich.console import Console

    from freezecli.base.destination import refuse_overwriting
    from freezecli.base.file_formats import detect_format
    from freezecli.base.staging import write_text
    from freezecli.commands.diff import markdown, print_difference
    from freezecli.jobs.runs import Run
    from freezecli.recipe.reading import read_recipe, with_options
    from freezecli.recipe.schema import Recipe
    from freezecli.report.files import check_report_path, is_markdown

    with running(debug, quiet=quiet, logs=True) as progress, (run := Run(progress)).guarded():
        settings = with_options(read_recipe(recipe) if recipe else Recipe(), given(options))
        settings = settings.model_copy(update={"report": list(report)})  # a runtime's fault is saved beside it
        refuse_overwriting(list(map(check_report_path, report)), [a, b])
        if pages := [path for path in report if path.suffix.lower() == ".html"]:
            raise UsageError(f"`diff` writes no page such as {pages[0]}", "End its name with .json or .md.")
        for path in (a, b):
            detect_format(path, trust=settings.trust)
        run.enter("importing torch")
        from freezecli.jobs.comparing.files import compare_files

        difference = compare_files(a, b, settings, run.enter)
        data = json.dumps(dataclasses.asdict(difference), indent=2)
        for path in report:
            write_text(path, markdown(difference) if is_markdown(path) else data + "\n")
    if as_json:
        click.echo(data)
    else:
        print_difference(difference, Console(highlight=False))
    if difference.outputs.status == "skipped" and settings.verify:
        with running(debug):
            hint = "Exit 0 would say that they agree. Add --no-verify to compare the structure only."
            raise UsageError(f"the outputs were not compared: {difference.outputs.reason}", hint)
    sys.exit(int(difference.outputs.status == "failed"))
