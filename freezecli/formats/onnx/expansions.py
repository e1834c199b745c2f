"""Steps that the operator library lacks or gets wrong, written as functions of tensors for torch to trace."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from freezecli.formats.exported import _torch as exported
from freezecli.formats.exported.graph import SCALARS
from freezecli.formats.onnx import _torch

# The library computes these as Python does, as long as all operands are integers.
RIGHT_ON_INTEGERS = {getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")}
RIGHT_ON_SIZES = {operator.floordiv, operator.mod, torch.sym_max, torch.sym_min}
ON_NUMBERS: dict[Any, Callable[..., Tensor]] = {
    **{function: function for function in (*RIGHT_ON_INTEGERS, operator.neg, operator.abs, operator.pow, operator.mod)},
    operator.floordiv: functools.partial(torch.div, rounding_mode="floor"),
    operator.truediv: lambda left, right: left.double() / right.double(),
    operator.and_: torch.bitwise_and,
    operator.or_: torch.bitwise_or,
    **dict.fromkeys((operator.not_, torch.sym_not), torch.logical_not),
    **dict.fromkeys((math.trunc, torch.sym_int, torch.sym_float), lambda number: number),  # the final cast does it
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    round: torch.round,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_ite: lambda condition, left, right: torch.where(condition.bool(), left, right),
    torch.sym_sqrt: lambda number: number.double().sqrt(),
}


def dtype_of_number(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def on_tensors(node: fx.Node) -> Callable[..., Tensor] | None:
    """An operation on Python numbers as one on tensors without axes. The library would use float32 and C's division."""
    if not isinstance(node.meta.get("val"), SCALARS):
        return None
    dtype = dtype_of_number(node.meta["val"])
    if node.target in _torch.ITEMS:
        return lambda tensor: (tensor.reshape(()) if tensor.dim() else tensor).to(dtype)
    operands = [each.meta["val"] if isinstance(each, fx.Node) else each for each in node.args]
    if node.target not in ON_NUMBERS or _is_right_in_library(node.target, operands):
        return None
    function, common = ON_NUMBERS[node.target], functools.reduce(torch.promote_types, map(dtype_of_number, operands))

    def as_tensor(number: Any) -> Tensor:
        return number.to(common) if isinstance(number, Tensor) else torch.tensor(number, dtype=common)

    return lambda *numbers: function(*map(as_tensor, numbers)).to(dtype)


def _is_right_in_library(target: Any, operands: list[Any]) -> bool:
    if any(dtype_of_number(each) is not torch.int64 for each in operands):
        return False
    return target in RIGHT_ON_INTEGERS or (
        target in RIGHT_ON_SIZES and all(exported.is_known(n >= 0) for n in operands)
    )


def _attention(
    inputs: tuple[Tensor, ...], heads: int, weights: tuple[Tensor, ...], mask: Tensor | None, mask_type: int | None
) -> tuple[Tensor, Tensor]:
    qkv_weight, qkv_bias, out_weight, out_bias = weights
    query, key, value = (
        functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for parts in zip(inputs, qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    )
    scores = query @ key.transpose(-1, -2) / math.sqrt(query.shape[-1])
    if mask is not None:
        is_padding = mask_type == 1 and mask.dim() == 2
        scores = scores.masked_fill((mask[:, None, None, :] if is_padding else mask).bool(), -math.inf)
    attention = scores.softmax(-1)
    return functional.linear((attention @ value).transpose(1, 2).flatten(2), out_weight, out_bias), attention


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, _: int, heads: int, *rest: Any
) -> tuple[Tensor, Tensor]:
    defaults: tuple[Any, ...] = (None, True, True, None)
    mask, _, average, mask_type = rest[4:] + defaults[len(rest) - 4 :]
    output, attention = _attention((query, key, value), heads, rest[:4], mask, mask_type)
    return output, attention.mean(1) if average else attention


def _fused_encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    (use_gelu, norm_first, eps), norms, feed_forward = rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    activation: Callable[[Tensor], Tensor] = functional.gelu if use_gelu else functional.relu
    steps: tuple[Callable[[Tensor], Tensor], ...] = (
        lambda y: _attention((y, y, y), heads, rest[:4], mask, mask_type)[0],
        lambda y: functional.linear(activation(functional.linear(y, *feed_forward[:2])), *feed_forward[2:]),
    )
    for step, weight, bias in zip(steps, norms[::2], norms[1::2], strict=True):
        norm = functools.partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=eps)
        x = x + step(norm(x)) if norm_first else norm(x + step(x))
    return x


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *_: Any) -> Tensor:
    slope = torch.rand_like(x) * (upper - lower) + lower if training else (lower + upper) / 2
    return torch.where(x >= 0, x, x * slope)


def squeezes_nothing(node: fx.Node) -> bool:
    """Whether a `squeeze` names an axis that is not 1. torch then leaves the axis, where ONNX would fail."""
    if node.target not in (torch.ops.aten.squeeze.dim, torch.ops.aten.squeeze.dims):
        return False
    axes: Any = node.args[1]
    removed = node.all_input_nodes[0].meta["val"].dim() - node.meta["val"].dim()
    return bool(removed != (1 if isinstance(axes, int) else len(axes)))


def squeeze_ones(x: Tensor, axes: int | list[int]) -> Tensor:
    named = [axes] if isinstance(axes, int) else axes
    ones = [axis for axis in named if x.dim() and exported.is_known(x.shape[axis] == 1)]
    return x.squeeze(ones) if ones else x


def adaptive_maximum(x: Tensor, sizes: list[int]) -> tuple[Tensor, None]:
    """Without the indices. torch's decomposition needs sizes that are fixed and divide evenly."""
    for axis, size in enumerate(sizes, start=x.dim() - len(sizes)):
        length = x.shape[axis]
        bounds = [(index * length // size, ((index + 1) * length + size - 1) // size) for index in range(size)]
        windows = [torch.ops.aten.slice(x, axis, start, end) for start, end in bounds] if size > 1 else [x]
        x = torch.cat([window.amax(axis, keepdim=True) for window in windows], axis)
    return x, None


ADAPTIVE_MAXIMA = {getattr(torch.ops.aten, f"adaptive_max_pool{axes}d").default for axes in (1, 2, 3)}
# Operators that torch cannot take apart. Tracing its attention layers in eval mode records the fused ones.
SPELT_OUT: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.rrelu.default: _rrelu,
    _torch.FUSED_ATTENTION: _fused_attention,
    _torch.FUSED_ENCODER_LAYER: _fused_encoder_layer,
}
