"""The command line. It imports little but click until a command runs, so that --help is quick."""

import gc
import io
import sys

import click

from freezecli.base.guard import RARE_COLLECTIONS
from freezecli.cli.build import build
from freezecli.cli.diff import diff
from freezecli.cli.editors import completion, schema
from freezecli.cli.init import init
from freezecli.cli.inspect import inspect
from freezecli.cli.jobs import convert, export_onnx, freeze
from freezecli.cli.operators import operators
from freezecli.cli.passes import passes
from freezecli.cli.supervisor import supervised
from freezecli.cli.terminal import debug_option


@click.group(
    commands=[freeze, export_onnx, convert, build, init, inspect, diff, passes, operators, schema, completion],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="freezecli")
@debug_option
def main(debug: bool) -> None:
    """Turn a saved PyTorch model into a file fit to ship, verified against its source.

    \b
    Exit codes: 0 written, 1 verification or a gate failed,
    2 the command, recipe, inputs or file are at fault, 3 unsupported model.
    """


def run() -> None:
    """The console script."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # names need not fit the terminal's encoding
    # For good: going back to the usual threshold after a job would set off a search of all that it has made.
    gc.set_threshold(*RARE_COLLECTIONS)
    supervised(lambda: main(prog_name="freezecli"))
