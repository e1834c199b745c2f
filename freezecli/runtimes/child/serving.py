"""The child process of a runtime that is a Python package. It holds one model at a time, and imports no torch."""

import contextlib
import os
import sys
import time
from typing import IO

import numpy

from freezecli.runtimes.child.messages import receive, send
from freezecli.runtimes.further import FurtherRuntime, Loading, Run
from freezecli.runtimes.table import further_runtime


def _answer(runtime: FurtherRuntime, requests: IO[bytes], replies: IO[bytes]) -> None:
    send(replies, {"version": runtime.version()})
    run: Run | None = None
    while True:
        request, arrays = receive(requests)
        results = []
        try:
            started = time.perf_counter()
            if "load" in request:
                run = None  # frees the last model first
                run = runtime.load(Loading(**request["load"]))
            else:
                assert run is not None
                results = list(map(numpy.asarray, run(dict(zip(request["names"], arrays, strict=True)))))
        except Exception as error:  # each runtime has classes of its own; the parent judges what the failure means
            send(replies, {"error": str(error) or type(error).__name__})
        else:
            send(replies, {"seconds": time.perf_counter() - started}, results)


def serve(runtime: FurtherRuntime) -> None:
    # Runtimes print to standard output, so the replies get a copy of it that nothing else knows.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # an abort is an answer, and is to leave no file
    with contextlib.suppress(EOFError):
        _answer(runtime, sys.stdin.buffer, replies)


if __name__ == "__main__":
    serve(further_runtime(sys.argv[1]))
