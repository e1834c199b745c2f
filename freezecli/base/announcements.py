"""Tell the supervising process what this one is doing, so that it can explain a crash and clean up after it."""

import contextlib
import json
import os
from typing import Any

_channel: int | None = None


def announce_to(descriptor: int) -> None:
    global _channel
    _channel = descriptor


def announce(**facts: Any) -> None:
    """Does nothing in a process without a supervisor, such as one that calls the Python API."""
    if _channel is not None:
        with contextlib.suppress(OSError):
            os.write(_channel, json.dumps(facts).encode() + b"\n")
