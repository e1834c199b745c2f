"""Run whole commands and measure them. This process stays small: a child's peak memory starts from it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parent.parent
FREEZECLI = (sys.executable, "-m", "freezecli")


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gigabytes: float
    output: str
    # With those of its children.
    cpu_seconds: float


def measure(*command: object, folder: Path | None = None) -> Measurement:
    # With the checkout on the path, the benchmark also runs where freezecli is not installed.
    search = [str(SCRIPTS), str(SCRIPTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(search)}
    words = list(map(str, command))
    with (
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
        tempfile.TemporaryDirectory() as cache,
    ):
        environment["FREEZECLI_CACHE_DIR"] = cache  # no run gains from an earlier one
        started = time.perf_counter()
        with subprocess.Popen(words, cwd=folder, env=environment, stdout=output, stderr=errors) as process:
            _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise SystemExit(f"{' '.join(words)} failed:\n{errors.read()[-2000:]}")
        peak_gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return Measurement(seconds, peak_gigabytes, output.read(), usage.ru_utime + usage.ru_stime)


def part(module: str, *arguments: object) -> Measurement:
    """Run one of this package's modules that import torch."""
    return measure(sys.executable, "-m", f"benchmarks.{module}", *arguments)


def answer(module: str, *arguments: object) -> Any:
    return json.loads(part(module, *arguments).output.splitlines()[-1])


def model_file(folder: Path, name: str, suffix: str, batch: int = 8) -> Path:
    path = folder / f"{name}-batch-{batch}{suffix}"
    if not Path(f"{path}.npz").exists():
        part("models", name, path, batch)
    return path
