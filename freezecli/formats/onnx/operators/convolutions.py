"""Convolutions and sliding windows with settings that the library or onnxruntime gets wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.tools import per_axis

aten = torch.ops.aten


def _in_a_volume(x: Tensor, weight: Tensor, bias: Tensor | None = None, *settings: Any) -> Any:
    """The library makes up a missing bias in a wrong shape. torch takes the call apart into `convolution`."""
    return torch.conv3d(x, weight, None, *settings) if bias is None else NotImplemented


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    """onnxruntime takes no output padding as large as the stride, which torch allows with a dilation."""
    axes = weight.dim() - 2
    stride, padding, extra = (per_axis(each, axes) for each in (stride, padding, output_padding))
    if not is_transposed or all(more < step for more, step in zip(extra, stride, strict=True)):
        return NotImplemented
    whole = aten.convolution(x, weight, None, stride, [0] * axes, dilation, True, [0] * axes, groups)
    cuts = [amount for cut, more in zip(padding[::-1], extra[::-1], strict=True) for amount in (-cut, more - cut)]
    result = functional.pad(whole, cuts)
    return result if bias is None else result + bias.reshape(-1, *[1] * axes)


def _as_a_batch(operator: Any, unbatched_rank: int) -> Callable[..., Any]:
    """The library takes only a batch."""

    def form(x: Tensor, *settings: Any) -> Any:
        return _torch.as_one_call(operator, x[None], *settings)[0] if x.dim() == unbatched_rank else NotImplemented

    return form


FORMS = {
    "conv3d.default": _in_a_volume,
    "convolution.default": _convolution,
    "im2col.default": _as_a_batch(aten.im2col.default, 3),
    "col2im.default": _as_a_batch(aten.col2im.default, 2),
}
