"""The commands that write a model: freeze, export-onnx and convert."""

from pathlib import Path
from typing import Any

import click

from freezecli.cli.options import FILE, flags_of, given
from freezecli.cli.terminal import debug_option, quiet_option, running
from freezecli.jobs.runs import run_job

model_argument = click.argument("model", required=False, type=FILE)
recipe_option = click.option(
    "--recipe", type=FILE, help="YAML settings, which flags override. [default: freezecli.yaml]"
)


@click.command()
@model_argument
@recipe_option
@flags_of("freeze")
@quiet_option
@debug_option
def freeze(**options: Any) -> None:
    """Make weights constants and fold what can be folded.

    MODEL is a TorchScript or torch.export file; the output has the same format. Or it is net.py:Net or
    hf:OWNER/NAME, which become a torch.export file.
    """
    _run("freeze", **options)


@click.command("export-onnx")
@model_argument
@recipe_option
@flags_of("export-onnx")
@quiet_option
@debug_option
def export_onnx(**options: Any) -> None:
    """Export to ONNX, with chosen modules as functions.

    MODEL is a TorchScript or torch.export file, net.py:Net, hf:OWNER/NAME, a transformers folder, or a flat ONNX file.
    """
    _run("export-onnx", **options)


@click.command()
@model_argument
@recipe_option
@flags_of("convert")
@quiet_option
@debug_option
def convert(**options: Any) -> None:
    """Convert TorchScript to a torch.export file.

    The result keeps MODEL's parameters, module hierarchy and control flow.
    """
    _run("convert", **options)


def _run(command: str, recipe: Path | None, quiet: bool, debug: bool, **options: Any) -> None:
    from rich.console import Console

    from freezecli.report.terminal import print_report

    with running(debug, quiet=quiet, logs=True) as progress:
        report = run_job(command, recipe, given(options), progress)
    print_report(report, Console(highlight=False))
