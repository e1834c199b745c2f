"""Infer calls' results on fake values. That is slow with free sizes, and repeated layers ask the same questions."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported import _torch


class Inference:
    def __init__(self, mode: _torch.FakeMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, Any] = {}

    def result_of(self, call: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((call.args, call.kwargs), lambda each: each.meta["val"])
        key = call.target, _key(args), _key(list(kwargs.items()))
        if key in self._known:
            return self._known[key]
        result, new_sizes = _torch.fake_call(self._mode, call.target, args, kwargs)  # type: ignore[arg-type]
        # A size that depends on data is another in each call, and `t_` and its like change their operand's shape.
        if not new_sizes and isinstance(result, torch.Tensor) and _is_plain(call):
            self._known[key] = result
        return result


def _is_plain(call: fx.Node) -> bool:
    tags = set(getattr(call.target, "tags", ()))
    return bool(schema_of(call.target)) and not tags & {torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


def _key(value: object) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or getattr(value, "constant", None) is not None:
            return object()
        return value.dtype, value.device, _key([value.shape, value.stride(), value.storage_offset()])
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return type(value).__name__, _torch.expression_of(value)
    return type(value).__name__, repr(value)
