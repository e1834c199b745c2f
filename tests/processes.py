"""Run the console script in a process of its own, forked from one that has imported torch already."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["freezecli.jobs.produce", "freezecli.jobs.export_onnx", "freezecli.jobs.freeze"])


class Command:
    """`before` is called in the new process first. The process leads a group of its own, as a shell's job does."""

    def __init__(self, *arguments, before=None):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115 (it lives as long as this object)
        self._process = CONTEXT.Process(target=_run, args=(list(map(str, arguments)), self._log.name, before))
        self._process.start()
        self.pid = self._process.pid

    def wait(self):
        """The exit code, and all that it printed."""
        self._process.join(120)
        return self._process.exitcode, self._log.read()


def _run(arguments, log, before):
    import torch

    from freezecli.cli import run

    os.setsid()
    # A test run in the background, or under nohup, inherits these as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    torch.set_num_threads(1)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.argv = ["freezecli", *arguments]
    if before:
        before()
    run()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def files_here():
    """Every file with its content, and every folder, hidden ones too."""
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}
