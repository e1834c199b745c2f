"""Read the manual's examples, and replay them."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import cli

ROOT = Path(__file__).parent.parent


@dataclass
class Exchange:
    command: str
    shown: str


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def exchanges(page):
    """Yields the commands of `console` blocks. On the way, it saves each recipe whose first line names its file."""
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if language == "yaml" and (name := re.match(r"# (\S+\.yaml)\n", block)):
            Path(name[1]).write_text(block)
        elif language == "console":
            for exchange in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, shown = exchange.partition("\n")
                yield Exchange(command, shown)


def run(command):
    """Returns the exit code, and what a terminal would show."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "python":
        done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
        return done.returncode, done.stdout + (done.stderr if done.returncode else "")
    assert program == "freezecli"
    done = cli(*arguments)
    return done.exit_code, done.stdout + done.stderr


def without_figures(text):
    """Numbers vary with the machine, and so do the worst output and the places where lines wrap."""
    text = re.sub(r"allowed,\s+in\s+'.*?'", "allowed", text)
    return re.sub(r"[^\S\n]", "", re.sub(r"\d[\d.,]*(e[-+]\d+|\+\w+)?", "#", text))


def missing_from(output, shown):
    """The first of the shown lines that the output lacks, or has in another order."""
    rest = without_figures(output).replace("\n", "")
    for line in without_figures(shown).replace("...", "\n").splitlines():
        if line not in rest:
            return line
        rest = rest[rest.index(line) + len(line) :]
    return None
