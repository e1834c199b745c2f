"""Convolutions and sliding windows with settings that the library or onnxruntime gets wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.tools import may_be_empty, onnx_node, per_axis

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


def _summed_windows(x: Tensor, *settings: Any) -> Any:
    """The library takes only a batch."""
    return _torch.as_one_call(aten.col2im.default, x[None], *settings)[0] if x.dim() == 2 else NotImplemented


def _windows(
    x: Tensor, kernel_size: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Any:
    """The library takes only a batch. It leaves the number of windows to be inferred, which an empty batch forbids."""
    if x.dim() == 3:
        return _torch.as_one_call(aten.im2col.default, x[None], kernel_size, dilation, padding, stride)[0]
    if not may_be_empty(x, [0]):
        return NotImplemented
    kernel_size, dilation, padding, stride = (per_axis(pair, 2) for pair in (kernel_size, dilation, padding, stride))
    windows = functional.pad(x, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else x
    # The width first, so that the height keeps its place when an axis becomes two.
    for side in (1, 0):
        axis = 2 + side
        reach = dilation[side] * (kernel_size[side] - 1) + 1
        count = (windows.shape[axis] - reach) // stride[side] + 1
        starts = torch.arange(count, device=x.device) * stride[side]
        offsets = torch.arange(0, reach, dilation[side], device=x.device)
        shape = (*windows.shape[:axis], kernel_size[side], count, *windows.shape[axis + 1 :])
        windows = onnx_node("Gather", windows, offsets[:, None] + starts, like=x.new_empty(shape), axis=axis)
    batch, channels, height, rows, width, columns = windows.shape
    shape = (batch, channels * height * width, rows * columns)
    return _torch.as_one_call(aten.reshape.default, windows.transpose(3, 4), shape)


FORMS = {
    "conv3d.default": _in_a_volume,
    "convolution.default": _convolution,
    "im2col.default": _windows,
    "col2im.default": _summed_windows,
}
