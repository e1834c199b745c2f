"""Tell the supervising process what this one is doing, so that it can explain a crash and clean up after it."""

import contextlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

_channel: int | None = None


def announce_to(descriptor: int) -> None:
    global _channel
    _channel = descriptor


def announce(**facts: object) -> None:
    """Send facts to the supervisor, if there is one. A process that calls the Python API has none."""
    if _channel is not None:
        with contextlib.suppress(OSError):
            os.write(_channel, json.dumps(facts).encode() + b"\n")


@dataclass
class Announced:
    """What the supervisor has been told so far."""

    stage: str = "starting"
    folders: list[Path] = field(default_factory=list)  # where files are staged
    reports: dict[int, tuple[str, list[str]]] = field(default_factory=dict)  # each one's command and unwritten files
    done: bool = False

    def follow(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb") as pipe:
            for facts in (json.loads(line) for line in pipe if line.endswith(b"\n")):
                self.stage = facts.get("stage", self.stage)
                self.done = facts.get("done", False)
                if "folder" in facts:
                    self.folders.append(Path(facts["folder"]))
                if "report" in facts:
                    self.reports[facts["report"]] = facts["command"], facts["paths"]
