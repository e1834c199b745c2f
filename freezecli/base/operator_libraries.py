"""Load the code that registers operators: a well-known package's when a file names one, and any other on request."""

import contextlib
import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from freezecli.base._torch import DECOMPOSED_QUANTIZATION, scoped_library
from freezecli.base.errors import UnsupportedError, UsageError, cause_of, is_out_of_memory

# By the namespace of their operators.
KNOWN_MODULES = {
    "torchvision": "torchvision",
    "torchaudio": "torchaudio",
    "transformers": "transformers.integrations.moe",
    "quantized_decomposed": DECOMPOSED_QUANTIZATION,
}
SHARED_LIBRARY = re.compile(r".*\.(so(\.\d+)*|dylib|dll)")


class UnknownOperator(UnsupportedError):
    def __init__(self, path: Path, operator: str) -> None:
        namespace = operator.partition("::")[0]
        if namespace in KNOWN_MODULES:
            package = KNOWN_MODULES[namespace].partition(".")[0]
            hint = f"Install a {package} that has it and fits torch {torch.__version__}, or add --import MODULE."
        elif namespace in ("aten", "prim"):
            hint = f"If a newer torch than {torch.__version__} wrote the file, use that one."
        else:
            hint = "Add --import with the Python module or the shared library that registers it."
        super().__init__(f"{path} uses the unknown operator {operator}", hint)
        self.operator = operator


def import_known(namespaces: Iterable[str]) -> None:
    """A package that is missing or broken shows later, as an operator that is unknown."""
    for namespace in KNOWN_MODULES.keys() & set(namespaces):
        try:
            importlib.import_module(KNOWN_MODULES[namespace])
        except Exception as error:  # a package that was built for another torch can raise anything
            if is_out_of_memory(error):
                raise


def import_requested(names: Iterable[str], folder: Path) -> None:
    """Each is a module, a Python file or a shared library. `folder` is searched first."""
    for name in names:
        path = folder / name
        try:
            if SHARED_LIBRARY.fullmatch(name):
                torch.ops.load_library(str(path))
            elif path.suffix == ".py":
                _import(path.stem, path.parent)
            else:
                _import(name, folder)
        except Exception as error:  # whatever the user's module raises
            hint = "Give a module that Python can import, or the path of a .py file or of a shared library."
            raise UsageError(f"cannot import {name}: {cause_of(error)}", hint) from error


def _import(module: str, folder: Path) -> None:
    sys.path.insert(0, entry := str(folder.resolve()))
    try:
        importlib.invalidate_caches()
        importlib.import_module(module)
    finally:
        sys.path.remove(entry)


@contextlib.contextmanager
def standing_in(operator: str, results: int) -> Iterator[None]:
    """Declare an operator that takes anything and returns tensors, so that code which calls it can be read."""
    namespace, _, name = operator.partition("::")
    with scoped_library(namespace) as library:
        library.define(f"{name}(...) -> ({', '.join(['Tensor'] * results)})")
        yield
