"""The command line. It imports little but click until a command runs, so that --help is quick."""

import click

from freezecli.cli.inspect import inspect
from freezecli.cli.jobs import convert, export_onnx, freeze
from freezecli.cli.passes import passes


@click.group(
    commands=[freeze, export_onnx, convert, inspect, passes], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="freezecli")
@click.option("--debug", is_flag=True, help="Show tracebacks, and torch's own warnings.")
def main(debug: bool) -> None:
    """Turn a saved PyTorch model into a file fit to ship, verified against its source.

    \b
    Exit codes: 0 written, 1 verification or a gate failed,
    2 the command, recipe, inputs or file are at fault, 3 unsupported model.
    """
