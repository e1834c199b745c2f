"""The table of runtimes. A row names its code by module, so that only the runtimes that a job uses are imported."""

import importlib
from dataclasses import dataclass

from freezecli.base.file_formats import Format
from freezecli.core.runtime import Runtime


@dataclass(frozen=True)
class Row:
    name: str
    runs: Format
    # The module beside this one, and the class in it.
    module: str
    cls: str

    def load(self) -> Runtime:
        runtime: Runtime = getattr(importlib.import_module(f"{__package__}.{self.module}"), self.cls)()
        return runtime


RUNTIMES = (
    Row("torch", Format.TORCHSCRIPT, "torch", "ScriptRuntime"),
    Row("torch", Format.EXPORTED, "torch", "ProgramRuntime"),
    Row("onnxruntime", Format.ONNX, "onnxruntime", "OnnxRuntime"),
)


def main_runtime(file_format: Format) -> Runtime:
    """The one in which every file of this format is verified: the first in the table."""
    return next(row for row in RUNTIMES if row.runs is file_format).load()
