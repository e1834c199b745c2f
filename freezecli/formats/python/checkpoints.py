"""Read --weights, and put them into a model."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from freezecli.base.archives import FETCH_AGAIN, Records
from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.file_formats import is_safetensors, read_head
from freezecli.base.names import listing

# Where training scripts put the state dict.
STATE_KEYS = ("state_dict", "model", "model_state_dict", "model_state")
# What DistributedDataParallel and torch.compile put in front of each name.
WRAPPER_NAMES = {"module", "_orig_mod"}
# By words in torch's error.
NEED_TRUST = {
    "GLOBAL": "holds objects other than tensors",
    "not in the zipfile format": "is in the format from before torch 1.6, which this torch reads only by unpickling",
}


def load_weights(model: nn.Module, path: Path, *, trust: bool) -> None:
    own = model.state_dict(keep_vars=True)
    found = _unwrapped(_state_in(_read(path, trust), path), own)
    # safetensors stores a tied weight under one of its names.
    given = {id(own[name]) for name in found if name in own}
    problems = {
        "lacks": [name for name, tensor in own.items() if name not in found and id(tensor) not in given],
        "has no place in the model for": [name for name in found if name not in own],
        "has another shape for": [
            f"{name} ({list(found[name].shape)}, not {list(tensor.shape)})"
            for name, tensor in own.items()
            if _has_a_shape(tensor) and _has_a_shape(found.get(name)) and found[name].shape != tensor.shape
        ],
    }
    if any(problems.values()):
        message = "; ".join(f"{problem} {listing(names)}" for problem, names in problems.items() if names)
        raise UsageError(f"{path} {message}", "Check that --arg builds the model that was trained.")
    model.load_state_dict(found, strict=False)


def _has_a_shape(value: object) -> bool:
    return isinstance(value, Tensor) and not nn.parameter.is_lazy(value)


def _read(path: Path, trust: bool) -> Any:
    head = read_head(path)
    if head.startswith(b"PK"):
        Records(path).check_sums()
    try:
        if is_safetensors(head):
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        causes = [cause for words, cause in NEED_TRUST.items() if words in str(error)]
        if isinstance(error, pickle.UnpicklingError) and causes and not trust:
            hint = "Unpickling it can run any code. If you trust the file, add --trust."
            raise UsageError(f"{path} {causes[0]}", hint) from error
        raise UsageError(f"cannot read the weights in {path}: {cause_of(error)}", FETCH_AGAIN) from error


def _state_in(saved: Any, path: Path) -> Mapping[str, Any]:
    if isinstance(saved, nn.Module):
        return saved.state_dict()
    if isinstance(saved, Mapping):
        for key in STATE_KEYS:
            if isinstance(saved.get(key), Mapping | nn.Module):
                return _state_in(saved[key], path)
        if all(isinstance(name, str) for name in saved) and any(isinstance(each, Tensor) for each in saved.values()):
            return saved
    holds = f"the keys {listing(list(map(str, saved)))}" if isinstance(saved, Mapping) else f"a {type(saved).__name__}"
    raise UsageError(
        f"{path} holds {holds}, and no state dict", f"It may be the whole file, or under {listing(STATE_KEYS)}."
    )


def _unwrapped(state: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Each under the model's own name. A wrapper may be around any submodule, and the model may have one too."""

    def bare(name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)

    own_names = {bare(name): name for name in own}
    return {name if name in own else own_names.get(bare(name), bare(name)): value for name, value in state.items()}
