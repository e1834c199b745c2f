"""Show how far a command is: with a bar on a terminal, and line by line in a log.

A job says what it is doing as text, such as `quantizing: fitting layer 3 of 210`. The part before a colon is the stage.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TextIO

from freezecli.base.names import printable

Progress = Callable[[str], None]
# CI services take a log that stays silent for a job that hangs.
SECONDS_BETWEEN_LINES = 20.0
COUNT = re.compile(r"\b(\d+) of (\d+)\b")


@dataclass(frozen=True)
class Count:
    # The text before the numbers, which stays the same while one thing is counted.
    subject: str
    done: int
    total: int


def count_in(text: str) -> Count | None:
    match = COUNT.search(text)
    if match is None:
        return None
    return Count(text[: match.start()], int(match[1]), int(match[2]))


def stage_of(text: str) -> str:
    if text.startswith("running pass "):
        return "running passes"
    return COUNT.sub("", text.partition(": ")[0]).strip()


class Log:
    """Prints a line when a stage begins, and repeats the latest news when it has been silent for long."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._started = time.monotonic()
        self._last_printed = self._started
        self._stage: str | None = None
        self._news = "starting"
        self._lock = threading.Lock()

    def tell(self, text: str) -> None:
        self._news = text
        stage = stage_of(text)
        if stage != self._stage:
            self._stage = stage
            self._print(stage)

    def keep_alive(self, ended: threading.Event) -> None:
        while not ended.wait(SECONDS_BETWEEN_LINES / 4):
            if time.monotonic() - self._last_printed >= SECONDS_BETWEEN_LINES:
                self._print(f"still {self._news}")

    def _print(self, text: str) -> None:
        # A reader that has gone away, as `head` does, is no reason to lose the job.
        with self._lock, contextlib.suppress(OSError):
            self._last_printed = time.monotonic()
            minutes, seconds = divmod(int(self._last_printed - self._started), 60)
            self._stream.write(f"[{minutes}:{seconds:02}] {printable(text)}\n")
            self._stream.flush()


@contextlib.contextmanager
def in_log(stream: TextIO) -> Iterator[Progress]:
    log = Log(stream)
    ended = threading.Event()
    keeper = threading.Thread(target=log.keep_alive, args=[ended], daemon=True)
    keeper.start()
    try:
        yield log.tell
    finally:
        ended.set()
        keeper.join()


@contextlib.contextmanager
def on_terminal(stream: TextIO) -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console, Group
    from rich.live import Live

    console = Console(file=stream)
    description = bars.TextColumn("{task.description}", markup=False)
    headline = bars.Progress(bars.SpinnerColumn(), description, bars.TimeElapsedColumn(), console=console)
    counter = bars.Progress(bars.BarColumn(), bars.TimeRemainingColumn(), bars.TextColumn("left"), console=console)
    stage = headline.add_task("starting")
    bar = counter.add_task("", visible=False)
    counted_subject = None

    def tell(text: str) -> None:
        nonlocal counted_subject
        headline.update(stage, description=printable(text))
        count = count_in(text)
        if count is None:
            counted_subject = None
            counter.update(bar, visible=False)
            live.refresh()
            return
        if count.subject != counted_subject:
            counted_subject = count.subject
            counter.reset(bar)  # the pace of one loop says nothing of the next
        counter.update(bar, completed=count.done, total=count.total, visible=True)

    shown = Group(headline, counter)
    with Live(shown, console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as live:
        yield tell
