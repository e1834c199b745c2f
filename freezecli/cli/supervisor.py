"""Run the command in a child process, so that a crash in native code still ends with a message and a clean folder."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from freezecli.base.announcements import Announced, announce, announce_to
from freezecli.cli.terminal import STOP_SIGNALS

CRASH_HINT = (
    "That is a fault in torch, onnxruntime or a custom pass, and earlier outputs are as they were.\n"
    "Run again with --debug to see where. Another release of that library may not have it."
)
KILL_HINT = "Most often the system has run out of memory. Earlier outputs are as they were."


def supervised(command: Callable[[], int | None]) -> NoReturn:
    if not hasattr(os, "fork"):
        sys.exit(command())
    news, to_parent = os.pipe()
    lifeline, held = os.pipe()  # nothing is written to it: it closes when the parent dies
    child = os.fork()
    if not child:
        os.close(news)
        os.close(held)
        _work(command, to_parent, lifeline)
    os.close(to_parent)
    os.close(lifeline)
    stops = _forward_signals(child)
    announced = Announced()
    reader = threading.Thread(target=announced.follow, args=[news], daemon=True)
    reader.start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # With a limit, since a process that a custom pass started may still hold the pipe.
    reader.join(1)
    if announced.done:
        sys.exit(code)
    sys.exit(_explain_death(code, announced, stops))


def _work(command: Callable[[], int | None], to_parent: int, lifeline: int) -> NoReturn:
    def stop_when_orphaned() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    announce_to(to_parent)
    threading.Thread(target=stop_when_orphaned, daemon=True).start()
    code = 0
    try:
        command()
    except SystemExit as leaving:
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:  # anything at all: the process must end here, and as a failure
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    announce(done=True)
    # Taking torch's objects apart one by one would add seconds.
    os._exit(code)


def _forward_signals(child: int) -> list[int]:
    """Pass stop signals on, and list them. A child inside a long native call cannot answer, so a second kills it."""
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if received else number)
        received.append(number)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, forward)
    return received


def _explain_death(code: int, announced: Announced, stops: list[int]) -> int:
    from freezecli.base.errors import FreezeError
    from freezecli.base.staging import failed_write, recover
    from freezecli.report.data import ErrorRecord, Report
    from freezecli.report.files import write_report

    folders = set(announced.folders)
    full_disk = None
    if code == -signal.SIGABRT:
        full_disk = next(filter(None, map(failed_write, folders)), None)
    for folder in folders:
        recover(folder)
    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the spinner's line and the hidden cursor
    if stops or -code in STOP_SIGNALS:
        return 128 + (stops[0] if stops else -code)
    if full_disk:
        error = ErrorRecord(full_disk.exit_code, full_disk.message, full_disk.hint)
    elif code == -signal.SIGKILL:
        error = ErrorRecord(128 + signal.SIGKILL, f"the process was killed while {announced.stage}", KILL_HINT)
    else:
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        error = ErrorRecord(3, f"native code crashed ({cause}) while {announced.stage}", CRASH_HINT)
    error.step = announced.stage
    print(f"error: {FreezeError(error.message, error.hint)}", file=sys.stderr)
    for command, paths in list(announced.reports.values()):
        for path in paths:
            with contextlib.suppress(FreezeError):
                write_report(Report(command, error=error), Path(path))
    return error.exit_code
