"""The `operators` command."""

import fnmatch
import json

import click

from freezecli.cli.terminal import debug_option, running

TITLES = {
    "own": "Forms of freezecli's own, for all calls or for those that the library lacks or gets wrong",
    "library": "From onnxscript's library",
    "decomposed": "Taken apart by torch. They go to ONNX if their parts do",
}


@click.command()
@click.argument("pattern", default="*")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@debug_option
def operators(pattern: str, as_json: bool, debug: bool) -> None:
    """List the operators that go to ONNX, and by which way.

    PATTERN is a glob on their names, such as 'linalg_*'.
    """
    with running(debug) as progress:
        progress("importing torch")
        from freezecli.formats.onnx.translating.supported import supported_operators

        ways = supported_operators()
    chosen = {way: fnmatch.filter(names, pattern) for way, names in ways.items()}
    if as_json:
        click.echo(json.dumps(chosen, indent=2))
        return
    formatter = click.HelpFormatter()
    for way in filter(chosen.get, chosen):
        with formatter.section(f"{TITLES[way]} ({len(chosen[way])})"):
            formatter.write_text(" ".join(chosen[way]))
    click.echo(formatter.getvalue() or f"No supported operator matches '{pattern}'.\n", nl=False)
