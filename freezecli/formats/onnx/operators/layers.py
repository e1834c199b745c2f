"""Attention, and layers that torch cannot take apart. Tracing its own in eval mode records the fused ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.loops import over_rows
from freezecli.formats.onnx.operators.sorting import search_sorted
from freezecli.formats.onnx.operators.tools import may_be_empty

# As the `reduction` of a loss.
MEAN = 1
SUM = 2


def _scaled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros.

    Such a row is let see every key, and its result is multiplied by zero. So the scores need no further pass over them,
    and the graph is the one that runtimes fuse.
    """
    if dropout_p or any(each.dim() != 4 for each in (query, key, value)):
        return NotImplemented
    if enable_gqa:
        key, value = (_with_heads(each, query.shape[1]) for each in (key, value))
    scores = _product(query * (query.shape[-1] ** -0.5 if scale is None else scale), key.transpose(-1, -2))
    if is_causal:
        queries, keys = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        is_earlier = keys <= queries[:, None]
        if attn_mask is None:
            return _product((scores + _as_bias(is_earlier, scores)).softmax(-1), value)
        attn_mask = torch.where(is_earlier, attn_mask, False if attn_mask.dtype is torch.bool else -math.inf)
    if attn_mask is None:
        return _product(scores.softmax(-1), value)
    mask = attn_mask[(None,) * (4 - attn_mask.dim())]
    is_visible = mask if mask.dtype is torch.bool else mask != -math.inf
    # Without any key the product is zero already, so this need not be right on an empty row.
    sees_any = _torch.as_one_call(torch.ops.aten.any.dim, is_visible, -1, True)
    bias = _as_bias(mask | ~sees_any, scores) if mask.dtype is torch.bool else torch.where(sees_any, mask, 0)
    return _product((scores + bias.to(scores.dtype)).softmax(-1), value) * sees_any.to(scores.dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """One MatMul. torch would flatten the leading axes around it."""
    return _torch.as_one_call(torch.ops.aten.matmul.default, left, right)


def _as_bias(is_visible: Tensor, scores: Tensor) -> Tensor:
    return torch.where(is_visible, 0.0, -math.inf).to(scores.dtype)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    batch, own, length, width = x.shape
    return x.unsqueeze(2).expand(batch, own, heads // own, length, width).reshape(batch, heads, length, width)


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


def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Any:
    """The library ignores label smoothing, and takes only a filled batch of classes. torch takes the call apart."""
    if not label_smoothing and not target.is_floating_point() and x.dim() > 1 and not may_be_empty(x):
        return NotImplemented
    return torch.ops.aten.cross_entropy_loss(x, target, weight, reduction, ignore_index, label_smoothing)


def _likelihood_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> Any:
    """onnxruntime's form raises on an empty batch."""
    if x.dim() < 2 or not may_be_empty(x):
        return NotImplemented
    is_counted = target != ignore_index
    classes = torch.where(is_counted, target.long(), 0)
    shares = is_counted.to(x.dtype)
    if weight is not None:
        shares = torch.where(is_counted, weight[classes], 0)
    losses = torch.where(is_counted, -x.gather(1, classes.unsqueeze(1)).squeeze(1) * shares, 0)
    if reduction == MEAN:
        return losses.sum() / shares.sum()
    if reduction == SUM:
        return losses.sum()
    return losses


def _squared_error(x: Tensor, target: Tensor, reduction: int = MEAN) -> Any:
    """The library's mean of nothing is 0, and torch's is NaN."""
    if reduction != MEAN or not (may_be_empty(x) or may_be_empty(target)):
        return NotImplemented
    return (x - target).square().mean()


def _grouped_product(
    rows: Tensor, weights: Tensor, offs: Tensor | None = None, bias: Any = None, dtype: Any = None
) -> Any:
    """Each expert's run of rows times its matrix, in a loop over the experts that have any. Further rows give zeros."""
    if offs is None:
        return rows @ weights
    if (rows.dim(), weights.dim()) != (2, 3):
        return NotImplemented

    def multiply(result: Tensor, expert: Tensor, owners: Tensor, rows: Tensor, weights: Tensor) -> list[Tensor]:
        own = (owners == expert).nonzero().flatten()
        return [result.index_put([own], rows[own] @ weights.index_select(0, expert[None])[0])]

    owners = search_sorted(offs.long(), torch.arange(rows.shape[0], device=rows.device), right=True)
    busy = (offs > torch.cat([offs.new_zeros(1), offs[:-1]])).nonzero().flatten()
    return over_rows(multiply, [rows.new_zeros(rows.shape[0], weights.shape[2])], [busy], owners, rows, weights)[0]


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: float) -> Any:
    """With all the results that torch's kernel has: the statistics that it saves, and the new running ones."""
    (momentum, eps), channels = settings, [-1] + [1] * (x.dim() - 2)
    others = [0, *range(2, x.dim())]
    centre, spread = (x.mean(others), x.var(others, correction=0)) if training else (mean, variance)
    result = (x - centre.reshape(channels)) * (spread + eps).rsqrt().reshape(channels)
    result = result if weight is None else result * weight.reshape(channels)
    result = result if bias is None else result + bias.reshape(channels)
    if not training:
        return result, x.new_zeros(0), x.new_zeros(0), mean, variance
    if mean is not None:
        mean, variance = mean.lerp(centre, momentum), variance.lerp(x.var(others), momentum)
    return result, centre, (spread + eps).rsqrt(), mean, variance


FORMS = {
    **dict.fromkeys(("_grouped_mm", "transformers::grouped_mm_fallback"), _grouped_product),
    "native_batch_norm.default": lambda *arguments: _batch_norm(*arguments)[:3],
    "_native_batch_norm_legit_functional": _batch_norm,
    "cross_entropy_loss": _cross_entropy,
    **dict.fromkeys(("nll_loss.default", "nll_loss2d.default", "nll_loss_nd.default"), _likelihood_loss),
    "mse_loss.default": _squared_error,
    "scaled_dot_product_attention": _scaled_attention,
    "rrelu": _rrelu,
    "_native_multi_head_attention": _fused_attention,
    "_transformer_encoder_layer_fwd": _fused_encoder_layer,
}
