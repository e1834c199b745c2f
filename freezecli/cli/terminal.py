"""Keep the terminal clear while a command runs, and print its error if it fails."""

import contextlib
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import TextIO

import click

from freezecli.base.errors import FreezeError
from freezecli.base.guard import native_output_discarded, silenced
from freezecli.base.names import printable
from freezecli.cli import progress

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
debug_option = click.option("--debug", is_flag=True, help="Show tracebacks, and torch's own warnings.")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")


@contextlib.contextmanager
def running(
    debug: bool, then: Callable[[], None] = lambda: None, *, quiet: bool = False, logs: bool = False
) -> Iterator[progress.Progress]:
    """Yields a function that shows the current stage. A FreezeError ends the process with its exit code.

    `then` is called once the terminal is free again, before any error is printed. A command that `logs` shows its
    progress also where standard error is no terminal.
    """
    debug = debug or click.get_current_context().find_root().params.get("debug", False)
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(then)
            for number in STOP_SIGNALS:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    stack.callback(signal.signal, number, signal.signal(number, _stop))
            if debug:
                faulthandler.enable(sys.__stderr__ or sys.stderr)
                yield lambda stage: click.echo(f"{stage}...", err=True)
                return
            stack.enter_context(silenced())
            descriptor = stack.enter_context(native_output_discarded())
            stream = stack.enter_context(_text_stream(descriptor))
            if not quiet and stream.isatty():
                yield stack.enter_context(progress.on_terminal(stream))
            elif not quiet and logs:
                yield stack.enter_context(progress.in_log(stream))
            else:
                yield lambda _: None
    except FreezeError as error:
        if debug:
            traceback.print_exc()
        colour = None if "NO_COLOR" in os.environ else "red"
        click.echo(f"{click.style('error:', fg=colour)} {printable(str(error))}", err=True)
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        sys.exit(128 + signal.SIGINT)


def _stop(number: int, _: object) -> None:
    """Leave by an exception, which removes the staging folder. A terminal and the supervisor may both signal."""
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def _text_stream(descriptor: int) -> Iterator[TextIO]:
    stream = os.fdopen(descriptor, "w", encoding=sys.stderr.encoding, errors="replace", closefd=False)
    try:
        yield stream
    finally:
        with contextlib.suppress(OSError):  # a log whose reader has gone away
            stream.close()
