"""Rotary frequencies that depend on the length, as `longrope` and `dynamic` do.

transformers keeps them in the module from call to call. Here each call works them out from its own positions, as the
first call of a freshly loaded model does.
"""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from freezecli.formats.python._torch import with_own_buffers

LONG, DYNAMIC = "longrope", "dynamic"


def forget_between_calls(model: nn.Module) -> None:
    for module in model.modules():
        if any(_switching(module)):
            module.forward = types.MethodType(_forward, module)


def switching_lengths(model: nn.Module) -> list[int]:
    """The lengths beyond which the frequencies are others."""
    lengths: set[int] = set()
    for module in model.modules():
        lengths.update(_switching_length(module, layer_type, kind) for layer_type, kind in _switching(module))
    return sorted(lengths)


def _switching(module: Any) -> Iterator[tuple[str | None, str]]:
    """The kinds of its frequencies that switch, each with the type of layer that it is for, if they differ."""
    kinds = getattr(module, "rope_type", {})
    if not (hasattr(module, "original_max_seq_len") and hasattr(type(module).forward, "__wrapped__")):
        return
    if isinstance(kinds, str):
        kinds = {None: kinds}
    for layer_type, kind in kinds.items():
        if kind == LONG or DYNAMIC in kind:
            yield layer_type, kind


def _switching_length(module: Any, layer_type: str | None, kind: str) -> int:
    if kind != LONG:
        return int(module.original_max_seq_len)
    parameters = module.config.rope_parameters
    if layer_type is not None:
        parameters = parameters[layer_type]
    return int(parameters["original_max_position_embeddings"])


def _forward(module: Any, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    stand_in: Any = with_own_buffers(module)
    if torch.compiler.is_exporting():
        _settle_dynamic_frequencies(stand_in, position_ids)
    return type(module).forward(stand_in, x, position_ids, *args, **kwargs)


def _settle_dynamic_frequencies(module: Any, position_ids: Tensor) -> None:
    """transformers branches on the positions, though its formula holds on both sides."""
    for layer_type, kind in list(_switching(module)):
        if kind == LONG:
            continue
        length = position_ids.max() + 1
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](module.config, length.device, seq_len=length, layer_type=layer_type)
        name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
        getattr(module, name).copy_(
            torch.where(length > module.original_max_seq_len, frequencies, getattr(module, name))
        )
        if layer_type is None:
            module.rope_type = "default"
        else:
            module.rope_type = module.rope_type | {layer_type: "default"}
