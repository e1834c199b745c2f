"""A runtime's process, as the job sees it. If it dies or hangs, the call fails and the next starts it anew."""

import contextlib
import dataclasses
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from freezecli.base.errors import LONGEST_CAUSE, UsageError
from freezecli.runtimes.child.messages import receive, send
from freezecli.runtimes.further import Array, FurtherRuntime, Loading

# For one load or one call. A large file gets more.
LEAST_SECONDS = 120
BYTES_PER_SECOND = 1 << 20
# Where a runtime was built, and the headings of its messages.
NOISE = re.compile(
    r"Exception from \S+|Check '.*?' failed at \S+|OpenCV\(\S+\) \S+ error:|in function '\w+'|Caused by:"
    r"|Stack backtrace:.*|note: run with .*|thread '.*?' .*?panicked at \S+|^\s*(>|\d+:)",
    re.MULTILINE,
)


class RuntimeFailure(Exception):
    """The runtime raised, ended its process or gave no answer."""


class ProcessEnded(RuntimeFailure):
    pass


class Child:
    def __init__(self, name: str, runtime: FurtherRuntime) -> None:
        self.name = name
        self.runtime = runtime
        self._process: subprocess.Popen[bytes] | None = None
        self._loaded: Loading | None = None
        self._seconds_allowed = float(LEAST_SECONDS)
        self._version = ""
        self._loads = 0
        # How long the last call took inside the child.
        self.seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def version(self) -> str:
        if self.runtime.why_not_run:
            return self.runtime.version()
        if not self._version:
            self._start()
        return self._version

    def load(self, loading: Loading) -> None:
        if self._loaded is loading:
            return
        if self._process is None:
            self._start()
        path = Path(loading.path)
        size = sum(file.stat().st_size for file in [path, *map(path.parent.joinpath, loading.data_files)])
        self._seconds_allowed = LEAST_SECONDS + size / BYTES_PER_SECOND
        self._loaded = None
        self._loads += 1
        has_run_others = self._loads > 1
        try:
            self._ask({"load": dataclasses.asdict(loading)})
        except ProcessEnded:
            if not has_run_others:
                raise
            self.load(loading)
        self._loaded = loading

    def run(self, loading: Loading, feeds: Mapping[str, Array]) -> list[Array]:
        self.load(loading)
        has_run_others = self._loads > 1
        # A call that fails, or that comes to nothing, may leave the model unfit for the next. It is then loaded anew.
        self._loaded = None
        try:
            reply, results = self._ask({"names": list(feeds)}, list(feeds.values()))
        except ProcessEnded:
            if not has_run_others:
                raise
            return self.run(loading, feeds)  # an earlier model may have damaged the process
        if all(result.size for result in results):
            self._loaded = loading
        self.seconds = reply["seconds"]
        return results

    def stop(self) -> None:
        """Frees what the runtime holds. A later call starts it again."""
        if self._process is None:
            return
        with contextlib.suppress(BrokenPipeError), self._process, self._log:
            self._process.kill()
        self._process = None
        self._loaded = None
        self._loads = 0

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        pipes = subprocess.PIPE
        command = self.runtime.command(self.name)
        self._process = subprocess.Popen(command, stdin=pipes, stdout=pipes, stderr=self._log, env=_environment())
        try:
            self._version = self._ask(None)[0]["version"]
        except RuntimeFailure as failure:
            hint = f"Install it again: {self.runtime.install}"
            raise UsageError(f"{self.name} does not start: {failure}", hint) from None

    def _ask(
        self, request: Mapping[str, object] | None, arrays: Sequence[Array] = ()
    ) -> tuple[dict[str, Any], list[Array]]:
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        logged = self._log.seek(0, os.SEEK_END) if request else 0
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(self._seconds_allowed, give_up)
        timer.start()
        try:
            if request is not None:
                send(process.stdin, request, arrays)
            reply, results = receive(process.stdout)
        except (EOFError, BrokenPipeError):
            process.wait()
            self._log.seek(logged)
            last_words = _in_short(self._log.read().decode(errors="replace").partition("panic in a function")[0])
            self.stop()
            if is_late.is_set():
                raise RuntimeFailure(f"no answer in {self._seconds_allowed:.0f} seconds") from None
            raise ProcessEnded(f"the process ends: {last_words or f'status {process.returncode}'}") from None
        finally:
            timer.cancel()
        if "error" in reply:
            raise RuntimeFailure(_in_short(reply["error"]))
        return reply, results


def _environment() -> dict[str, str]:
    """The child is to find this very copy of freezecli, installed or not."""
    folders = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders)), "RUST_BACKTRACE": "0"}


def _in_short(message: str) -> str:
    """Runtimes wrap a cause in layers of context, and put it last."""
    text = " ".join(NOISE.sub("", message).split())
    if len(text) <= LONGEST_CAUSE:
        return text
    return "..." + text[-LONGEST_CAUSE:]
