"""A log has a line for each stage and is never silent for long, and a terminal has a bar."""

import io
import re
import threading

from torch import nn

from freezecli.cli import progress
from tests.support import X, cli, save


def texts_in(log):
    return re.findall(r"^\[\d+:\d\d\] (.*)$", log, re.MULTILINE)


def test_a_log_has_each_stage_once_unless_it_is_to_be_quiet(capfd):
    save(nn.Linear(4, 2), "export", [X])

    assert cli("freeze", "model.pt2").exit_code == 0
    stages = texts_in(capfd.readouterr().err)
    assert cli("freeze", "model.pt2", "--quiet").exit_code == 0

    assert capfd.readouterr().err == ""
    assert {"loading model.pt2", "running passes", "verifying"} <= set(stages)
    assert stages.count("running passes") == 1


class Watched(io.StringIO):
    def __init__(self):
        super().__init__()
        self.has_repeated = threading.Event()

    def write(self, text):
        if "still quantizing" in text:
            self.has_repeated.set()
        return super().write(text)


def test_a_silent_stage_repeats_its_latest_count(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    log = Watched()

    with progress.in_log(log) as tell:
        tell("quantizing: layer 3 of 9")
        assert log.has_repeated.wait(60)

    assert {"quantizing", "still quantizing: layer 3 of 9"} <= set(texts_in(log.getvalue()))


def test_a_terminal_shows_a_bar_with_the_count(monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()

    with progress.on_terminal(terminal) as tell:
        tell("quantizing: [bold]layer 3 of 9")

    assert all(part in terminal.getvalue() for part in ("[bold]layer 3 of 9", "━", "left"))
