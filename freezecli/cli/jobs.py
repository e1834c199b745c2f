"""The commands that write a model: freeze, export-onnx and convert."""

from pathlib import Path
from typing import Any

import click

from freezecli.cli import options as shared
from freezecli.cli.options import FILE, Decorator, dtype_option, given, offering, offering_from_model, with_options
from freezecli.cli.terminal import debug_option, running
from freezecli.jobs.runs import run_job

COMMON: list[Decorator] = [
    click.option("-o", "--output", type=FILE, help="Where to write. By default, beside the model."),
    click.option("--recipe", type=FILE, help="YAML settings, which flags override. [default: freezecli.yaml]"),
    with_options(*shared.SOURCE, *shared.INPUTS, shared.DEVICE, shared.VERIFY, *shared.TOLERANCES),
    click.option("--no-checks", is_flag=True, help="List the file's conditions, but leave their checks out of it."),
    click.option("--baseline", type=FILE, help="Compare the output with this earlier artifact, in the report."),
    click.option("--bench", is_flag=True, help="Time the source and the output, in the report."),
    with_options(shared.REPORT, shared.TRUST, shared.IMPORT, debug_option),
]
PRECISION: list[Decorator] = [
    dtype_option("Compute convolutions and matrix products in this precision. Inputs and outputs keep their dtypes."),
    click.option(
        "--keep-float32",
        multiple=True,
        metavar="MODULE",
        shell_complete=offering_from_model(lambda facts: facts.modules),
        help="Leave this module out of --dtype and --quantize. Globs allowed.",
    ),
]
TUNE: Decorator = click.option("--tune", is_flag=True, help="Time candidate rewrites; keep those that win and verify.")
METHOD: Decorator = click.option("--method", metavar="NAME", help="The TorchScript method to write. [default: forward]")
PRESERVING: list[Decorator] = [
    click.option(
        "--preserve",
        multiple=True,
        metavar="NAME",
        shell_complete=offering_from_model(lambda facts: [each.name for each in facts.attributes]),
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
        shell_complete=offering_from_model(lambda facts: [each.name for each in facts.classes()]),
        help="Keep these modules as functions: a class or a path glob.",
    ),
    click.option("--rename", multiple=True, metavar="OLD=NEW", help="Give an input or an output another name."),
    click.option("--opset", type=int, help="ONNX opset. [default: 20]"),
    click.option(
        "--runtime",
        metavar="onnxruntime",
        shell_complete=offering("onnxruntime"),
        help="Allow that runtime's own operators.",
    ),
    click.option(
        "--quantize",
        metavar="int8|int8-static|int4",
        shell_complete=offering("int8", "int8-static", "int4"),
        help="Store weights as integers. Layers that would break the accuracy gate stay wider.",
    ),
]


def job_options(*options: Decorator) -> Decorator:
    return with_options(click.argument("model", required=False, type=FILE), *options, *COMMON)


@click.command()
@job_options(*PRESERVING, *PRECISION, TUNE)
def freeze(**options: Any) -> None:
    """Make weights constants and fold what can be folded.

    MODEL is a TorchScript or torch.export file; the output has the same format. Or it is net.py:Net or
    hf:OWNER/NAME, which become a torch.export file.
    """
    _run("freeze", **options)


@click.command("export-onnx")
@job_options(METHOD, *ONNX, *PRESERVING, *PRECISION, TUNE)
def export_onnx(**options: Any) -> None:
    """Export to ONNX, with chosen modules as functions.

    MODEL is a TorchScript or torch.export file, net.py:Net, hf:OWNER/NAME, a transformers folder, or a flat ONNX file.
    """
    _run("export-onnx", **options)


@click.command()
@job_options(METHOD)
def convert(**options: Any) -> None:
    """Convert TorchScript to a torch.export file.

    The result keeps MODEL's parameters, module hierarchy and control flow.
    """
    _run("convert", **options)


def _run(command: str, recipe: Path | None, debug: bool, **options: Any) -> None:
    from rich.console import Console

    from freezecli.report.terminal import print_report

    with running(debug) as progress:
        report = run_job(command, recipe, given(options), progress)
    print_report(report, Console(highlight=False))
