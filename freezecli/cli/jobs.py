"""The commands that write a model: freeze, export-onnx and convert."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from freezecli.api import run_job
from freezecli.cli.terminal import debug_option, running

Decorator = Callable[[Callable[..., None]], Callable[..., None]]
FILE = click.Path(path_type=Path)

COMMON: list[Decorator] = [
    click.option("-o", "--output", type=FILE, help="Where to write. By default, beside the model."),
    click.option("--recipe", type=FILE, help="YAML settings, which flags override. [default: freezecli.yaml]"),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="SPEC",
        help="As in ids:batch=2,9:int64 or sr=16000. Named axes stay free.",
    ),
    click.option(
        "--input-file", "input_files", multiple=True, type=FILE, help="An .npz file of real inputs, by argument name."
    ),
    click.option(
        "--device", metavar="cpu|cuda[:N]", help="Where to work, and where the output's tensors live. [default: cpu]"
    ),
    click.option("--verify/--no-verify", default=True, help="Compare the output with the source before publishing it."),
    click.option("--rtol", type=float, help="Relative tolerance. [default: 1e-4]"),
    click.option("--atol", type=float, help="Tolerance as a share of the output's typical size. [default: 1e-4]"),
    click.option("--report", multiple=True, type=FILE, help="Also write the report to a .json or .md file."),
    debug_option,
]
PRESERVING: list[Decorator] = [
    click.option(
        "--preserve",
        multiple=True,
        metavar="NAME",
        help="Keep this attribute, submodule or method live. Globs allowed.",
    ),
    click.option("--preserve-parameters", is_flag=True, help="Keep every parameter and buffer."),
    click.option(
        "--freeze-interfaces/--no-freeze-interfaces",
        default=True,
        help="Inline calls through module interfaces, or refuse them.",
    ),
]
ONNX: list[Decorator] = [
    click.option(
        "--functions",
        multiple=True,
        metavar="SELECTOR",
        help="Keep these modules as functions: a class or a path glob.",
    ),
    click.option("--opset", type=int, help="ONNX opset. [default: 20]"),
]


def job_options(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed([click.argument("model", required=False, type=FILE), *options, *COMMON]):
            command = option(command)
        return command

    return decorate


@click.command()
@job_options(*PRESERVING)
def freeze(**options: Any) -> None:
    """Make weights constants and fold what can be folded.

    MODEL is a TorchScript or torch.export file; the output has the same format.
    """
    _run("freeze", **options)


@click.command("export-onnx")
@job_options(*ONNX, *PRESERVING)
def export_onnx(**options: Any) -> None:
    """Export to ONNX, with chosen modules as functions.

    MODEL is a TorchScript or torch.export file, or a flat ONNX file to extract functions from.
    """
    _run("export-onnx", **options)


@click.command()
@job_options()
def convert(**options: Any) -> None:
    """Convert TorchScript to a torch.export file.

    The result keeps MODEL's parameters, module hierarchy and control flow.
    """
    _run("convert", **options)


def _run(command: str, recipe: Path | None, debug: bool, **options: Any) -> None:
    from rich.console import Console

    from freezecli.report.terminal import print_report

    context = click.get_current_context()
    given = {
        key: value for key, value in options.items() if context.get_parameter_source(key) is not ParameterSource.DEFAULT
    }
    with running(debug) as progress:
        report = run_job(command, recipe, given, progress)
    print_report(report, Console(highlight=False))
