"""Run the command in a child process, so that a crash in native code still ends with a message and a clean folder."""

import atexit
import contextlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from freezecli.base.announcements import announce, announce_to

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")
CRASH_HINT = (
    "That is a fault in torch, onnxruntime or a custom pass, and earlier outputs are as they were.\n"
    "Run again with --debug to see where. Another release of that library may not have it."
)
KILL_HINT = "Most often the system has run out of memory. Earlier outputs are as they were."


def supervised(command: Callable[[], Any]) -> NoReturn:
    if not hasattr(os, "fork"):
        sys.exit(command())
    (news, to_parent), (lifeline, held) = os.pipe(), os.pipe()
    child = os.fork()
    if not child:
        os.close(news)
        os.close(held)
        _work(command, to_parent, lifeline)
    os.close(to_parent)
    os.close(lifeline)
    stops = _forward_signals(child)
    facts: list[dict[str, Any]] = []
    reader = threading.Thread(target=lambda: facts.extend(_read(news)), daemon=True)
    reader.start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    # With a limit, since a process that a custom pass started may still hold the pipe.
    reader.join(1)
    if facts and facts[-1].get("done"):
        sys.exit(code)
    sys.exit(_explain_death(code, facts, stops))


def _work(command: Callable[[], Any], to_parent: int, lifeline: int) -> NoReturn:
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
    except BaseException:
        traceback.print_exc()
        code = 1
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    announce(done=True)
    # Taking torch's objects apart one by one would add seconds.
    os._exit(code)


def _read(descriptor: int) -> Any:
    with os.fdopen(descriptor, "rb") as pipe:
        yield from (json.loads(line) for line in pipe if line.endswith(b"\n"))


def _forward_signals(child: int) -> list[int]:
    """The child is asked to stop. It cannot answer inside a long native call, so a second signal kills it."""
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if received else number)
        received.append(number)

    for number in (getattr(signal, name) for name in STOP_SIGNALS):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, forward)
    return received


def _explain_death(code: int, facts: list[dict[str, Any]], stops: list[int]) -> int:
    from freezecli.base.errors import FreezeError
    from freezecli.base.staging import failed_write, recover
    from freezecli.report.data import ErrorRecord, Report
    from freezecli.report.files import write_report

    folders = {Path(each["folder"]) for each in facts if "folder" in each}
    full_disk = next(filter(None, map(failed_write, folders)), None) if code == -signal.SIGABRT else None
    for folder in folders:
        recover(folder)
    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # the spinner's line and the hidden cursor
    if stops or -code in [getattr(signal, name) for name in STOP_SIGNALS]:
        return 128 + (stops[0] if stops else -code)
    stage = next((each["stage"] for each in reversed(facts) if "stage" in each), "starting")
    if full_disk:
        error = ErrorRecord(full_disk.exit_code, full_disk.message, full_disk.hint)
    elif code == -signal.SIGKILL:
        error = ErrorRecord(128 + signal.SIGKILL, f"the process was killed while {stage}", KILL_HINT)
    else:
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        error = ErrorRecord(3, f"native code crashed ({cause}) while {stage}", CRASH_HINT)
    print(f"error: {FreezeError(error.message, error.hint)}", file=sys.stderr)
    for unfinished in {each["report"]: each for each in facts if "report" in each}.values():
        for path in unfinished["paths"]:
            with contextlib.suppress(FreezeError):
                write_report(Report(unfinished["command"], error=error), Path(path))
    return error.exit_code
