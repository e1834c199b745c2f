"""What a runtime that `--runtime` names has to provide. A child process imports this, so it needs only numpy."""

import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy

if TYPE_CHECKING:
    import onnx_ir as ir

Array: TypeAlias = numpy.ndarray[Any, Any]
# From the inputs by name to the results in the file's order.
Run: TypeAlias = Callable[[Mapping[str, Array]], Sequence[Array]]


@dataclass(frozen=True)
class Loading:
    """A file to load."""

    path: str
    # Those that hold its weights, relative to its folder.
    data_files: list[str]
    # The names, in the file's order.
    inputs: list[str]
    outputs: list[str]
    threads: int


class FurtherRuntime:
    """A runtime beside onnxruntime. One that is a Python package sets `package` and `install`, and has `load`."""

    # What to import, and the command that installs it.
    package = ""
    install = ""
    reads_functions = False
    # Why a file cannot be run in it here. It is then only held to `objection`.
    why_not_run: str | None = None
    # Whether it takes integers only as signed int8 with a zero point of 0, and only to dequantize them.
    only_dequantizes = False

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def objection(self, node: "ir.Node") -> str | None:
        """Why it is known not to take a node. A runtime that can be run need not know: running it shows that."""
        return None

    def has_objections(self) -> bool:
        return type(self).objection is not FurtherRuntime.objection

    def command(self, name: str) -> list[str]:
        """Starts the child process. With -P, no file in the user's folder can stand in for a package."""
        return [sys.executable, "-P", "-m", "freezecli.runtimes.child.serving", name]

    def version(self) -> str:
        """Called in the child process, before any load."""
        return str(importlib.import_module(self.package).__version__)

    def load(self, loading: Loading) -> Run:
        """Called in the child process."""
        raise NotImplementedError
