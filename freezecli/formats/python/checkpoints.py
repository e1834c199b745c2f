"""Read the file that --weights names."""

import pickle
import types
from pathlib import Path
from typing import Any

import torch

from freezecli.base.archives import FETCH_AGAIN, Records
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.file_formats import is_safetensors, read_head

# By words in torch's error.
NEED_TRUST = {
    "GLOBAL": "holds objects other than tensors",
    "not in the zipfile format": "is in the format from before torch 1.6, which this torch reads only by unpickling",
}


def read_checkpoint(path: Path, code: types.ModuleType | None, *, trust: bool) -> object:
    """`code` is the module that the user named, if any. It may be the script that saved the file."""
    head = read_head(path)
    if head.startswith(b"PK"):
        Records(path).check_sums()
    try:
        if is_safetensors(head):
            from safetensors.torch import load_file

            return load_file(path)
        if trust:
            return torch.load(path, map_location="cpu", weights_only=False, pickle_module=_pickle_module_for(code))
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything, and so can the code that a trusted one runs
        if is_out_of_memory(error):
            raise
        raise _explained(error, path, trust) from error


def _explained(error: Exception, path: Path, trust: bool) -> UsageError:
    if isinstance(error, pickle.UnpicklingError) and not trust:
        for words, cause in NEED_TRUST.items():
            if words in str(error):
                hint = "Unpickling it can run any code. If you trust the file, add --trust."
                return UsageError(f"{path} {cause}", hint)
    hint = FETCH_AGAIN
    if trust and isinstance(error, ImportError | AttributeError):
        hint = (
            "It needs the code that saved it. Make that importable, "
            f"or name the file that defines the class, as in net.py:Net --weights {path}."
        )
    return UsageError(f"cannot read the weights in {path}: {cause_of(error)}", hint)


def _pickle_module_for(code: types.ModuleType | None) -> types.ModuleType:
    """A stand-in for `pickle` that looks for the classes of a training script in the named code."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if code and module in ("__main__", code.__name__) and hasattr(code, name):
                return getattr(code, name)
            return super().find_class(module, name)

    stand_in = types.ModuleType("pickle")
    vars(stand_in).update(Unpickler=Unpickler, load=lambda file, **options: Unpickler(file, **options).load())
    return stand_in
