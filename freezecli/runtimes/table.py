"""The runtime in which each format is verified, and the loading of those in `recipe/runtime_table.py`.

A row names its code by module, so that only the runtimes that a job uses are imported.
"""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.recipe.runtime_table import FURTHER_RUNTIMES
from freezecli.runtimes.further import FurtherRuntime

if TYPE_CHECKING:  # it imports torch, which a child process does without
    from freezecli.core.runtime import Runtime


@dataclass(frozen=True)
class Row:
    name: str
    runs: Format
    # The module beside this one, and the class in it.
    module: str
    cls: str

    def load(self) -> "Runtime":
        runtime: Runtime = getattr(importlib.import_module(f"{__package__}.{self.module}"), self.cls)()
        return runtime


RUNTIMES = (
    Row("torch", Format.TORCHSCRIPT, "torch", "ScriptRuntime"),
    Row("torch", Format.EXPORTED, "torch", "ProgramRuntime"),
    Row("onnxruntime", Format.ONNX, "onnxruntime", "OnnxRuntime"),
)


def main_runtime(file_format: Format) -> "Runtime":
    """The one in which every file of this format is verified: the first in the table."""
    return next(row for row in RUNTIMES if row.runs is file_format).load()


def further_runtime(name: str) -> FurtherRuntime:
    row = FURTHER_RUNTIMES[name]
    runtime: FurtherRuntime = getattr(importlib.import_module(f"{__package__}.{row.module}"), row.cls)()
    return runtime


def check_runtimes_named(names: Sequence[str], *, has_functions: bool = False) -> None:
    """Refuse before any work is done."""
    for name in names:
        runtime = further_runtime(name)
        if has_functions and not runtime.reads_functions:
            hint = "Leave out --functions, or set `functions: []` in the recipe. Or write a file for each runtime."
            raise UsageError(f"--functions cannot go with --runtime {name}, which reads no ONNX functions", hint)
        if not runtime.is_installed():
            raise UsageError(f"--runtime {name} is not installed", f"Install it: {runtime.install}")
