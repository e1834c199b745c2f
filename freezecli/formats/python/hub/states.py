"""Turn a cache of transformers into named tensors, and back.

Its layers hold keys and values, the states of convolutions and recurrences, and compressed keys for sparse attention.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

KEY, VALUE = "key", "value"
CONVOLUTION, RECURRENCE = "conv_state", "recurrent_state"
COMPRESSED, TAIL = "compressed_", "tail_"
Layer = Mapping[str, Tensor]
# It is a mapping, by the layers' numbers, if some of them keep nothing.
Layers = Sequence[Layer] | Mapping[str, Layer]


def growing_axis(name: str) -> int | None:
    """The axis of a cache's tensor that has a place for each token so far. None if its size is fixed."""
    kind = name.rpartition(".")[2]
    if kind in (KEY, VALUE):
        return 2
    if kind.startswith(COMPRESSED):
        return 1
    return None


def cache_for(config: Any, layers: Layers, past: int, length: int) -> Any:
    """The cache that has seen `past` tokens, for a call with `length` more. The given tensors are not written to."""
    cache = transformers.DynamicCache(config=config)
    for layer in cache.layers:
        if isinstance(layer, cache_utils.DynamicSlidingWindowLayer):
            cls: type = type(layer)
            layer.__class__ = _keeping_all_positions(cls)
    numbered = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    for number, tensors in numbered:
        # A model that runs its layers several times adds to those of its config.
        while len(cache.layers) <= int(number):
            cache.layers.append(cache_utils.DynamicLayer())
        if KEY in tensors:
            cache.update(tensors[KEY][:, :, :0], tensors[VALUE][:, :, :0], int(number))
        _fill(cache.layers[int(number)], tensors, past, length)
    return cache


def has_attention(cache: Any) -> bool:
    return not cache.layers or any(isinstance(layer, cache_utils.CacheLayerMixin) for layer in cache.layers)


def has_idle_recurrence(config: Any, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a layer that is meant to hold a state has none among the tensors."""
    filled = {int(name.split(".")[1]) for name in tensors}
    is_linear = transformers.DynamicCache(config=config).is_linear
    return any(linear and number not in filled for number, linear in enumerate(is_linear))


def common_window(config: Any) -> int | None:
    """The sliding window, if all layers that attend have the same."""
    cache = transformers.DynamicCache(config=config)
    layers = [layer for layer in cache.layers if isinstance(layer, cache_utils.CacheLayerMixin)]
    windows = {getattr(layer, "sliding_window", None) for layer in layers}
    return windows.pop() if len(windows) == 1 else None


@functools.cache
def _keeping_all_positions(cls: type) -> type:
    """With a sliding window, the mask does the cutting. All layers then have one length, which no call has to count."""
    methods = {name: getattr(cache_utils.DynamicLayer, name) for name in ("update", "get_mask_sizes", "get_seq_length")}
    return type(cls.__name__, (cls,), methods)


def _fill(layer: Any, tensors: Layer, past: int, length: int) -> None:
    if KEY in tensors:
        layer.keys = tensors[KEY]
        layer.values = tensors[VALUE]
    for name, tensor in tensors.items():
        if name.startswith(COMPRESSED):
            layer.compressed_states[name.removeprefix(COMPRESSED)] = _lengthened(tensor, length)
        elif name.startswith(TAIL):
            layer.compression_tails[name.removeprefix(TAIL)] = tensor
    if not isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin):
        return
    for index in range(layer.number_of_states):
        if (state := tensors.get(_numbered(CONVOLUTION, index))) is not None:
            layer.conv_states[index] = state.clone()
            layer.conv_kernel_size[index] = state.shape[-1]
            layer.is_conv_states_initialized[index] = True
        if (state := tensors.get(_numbered(RECURRENCE, index))) is not None:
            layer.recurrent_states[index] = state.clone()
            layer.is_recurrent_states_initialized[index] = True
        layer.has_previous_state[index] = True
    layer.cumulative_length_linear = torch.full((), past, dtype=torch.int64)


def _lengthened(compressed: Tensor, length: int) -> Tensor:
    """A place for each token, though a group of them may need only one, so that this too is as long as the past."""
    return torch.nn.functional.pad(compressed, (0, 0, 0, length))


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def tensors_of(cache: Any, prefix: str) -> dict[str, Tensor]:
    """Named `prefix.N.NAME`."""
    tensors = {}
    for number, layer in enumerate(cache.layers):
        for name, tensor in _held_by(layer).items():
            if tensor is not None:
                tensors[f"{prefix}.{number}.{name}"] = tensor
    return tensors


def _held_by(layer: Any) -> dict[str, Tensor | None]:
    held = {KEY: getattr(layer, "keys", None), VALUE: getattr(layer, "values", None)}
    for kind, states in ((CONVOLUTION, "conv_states"), (RECURRENCE, "recurrent_states")):
        held |= {_numbered(kind, index): state for index, state in getattr(layer, states, {}).items()}
    for kind, states in ((COMPRESSED, "compressed_states"), (TAIL, "compression_tails")):
        held |= {kind + name: state for name, state in getattr(layer, states, {}).items()}
    return held
