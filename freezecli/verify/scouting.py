"""Try calls in a copy of the process first. Some kernels meet an empty tensor by ending the process."""

import contextlib
import faulthandler
import os
import select
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from freezecli.base.mapping import trim_heap
from freezecli.core.model import IsolatedRunner, Runner
from freezecli.verify.calling import make_call
from freezecli.verify.plan import Call

# A copy may wait for a lock or a thread that was not copied, as `torch.jit.fork` does. That says nothing of the call.
SECONDS_FOR_A_CALL = 30
SECONDS_BETWEEN_LOOKS = 0.25
LOOKS_WHILE_ASLEEP = 4


def can_scout() -> bool:
    """Whether the process can be copied, and its libraries survive that."""
    return sys.platform == "linux" and not torch.cuda.is_initialized()


def fatal_calls(runner: Runner, calls: Sequence[Call]) -> list[Call]:
    """The calls that would end this process. The runner's state stays as it is."""
    if isinstance(runner, IsolatedRunner) or not can_scout():
        return []
    fatal = []
    remaining = list(calls)
    while remaining:
        survived = _count_survived(runner, remaining)
        if survived == len(remaining):
            break
        fatal.append(remaining[survived])
        remaining = remaining[survived + 1 :]
    return fatal


def _count_survived(runner: Runner, calls: Sequence[Call]) -> int:
    trim_heap()  # the less there is, the sooner it is copied
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside threads
        child = os.fork()
    if not child:
        try:
            _scout(runner, calls, writing)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        for survived in range(len(calls)):
            if not _answers(child, reading):
                break
            if not os.read(reading, 1):
                return survived
        return len(calls)
    finally:
        os.close(reading)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _answers(child: int, reading: int) -> bool:
    """Wait until the copy has written or ended. False if it is stuck."""
    looks_asleep = 0
    for _ in range(int(SECONDS_FOR_A_CALL / SECONDS_BETWEEN_LOOKS)):
        if select.select([reading], [], [], SECONDS_BETWEEN_LOOKS)[0]:
            return True
        if b"\nState:\tS" in Path(f"/proc/{child}/status").read_bytes():
            looks_asleep += 1
        else:
            looks_asleep = 0
        if looks_asleep == LOOKS_WHILE_ASLEEP:
            break
    return False


def _scout(runner: Runner, calls: Sequence[Call], progress: int) -> None:
    import resource  # Windows has none

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)  # the other threads were not copied
    for call in calls:
        with contextlib.suppress(Exception):  # whatever is raised here is raised again in the real call
            make_call(runner, call)
        os.write(progress, b".")
