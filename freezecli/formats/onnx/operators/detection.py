"""torchvision's operators, in standard ONNX. `roi_align` is the library's."""

from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx.operators.tools import being_traced, number, onnx_node

# In units of half the image: far enough outside that nothing of it is read, however small it is.
OUTSIDE = 4


def _deformable_convolution(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *settings: Any
) -> Tensor:
    """The image sampled under each tap of each window, and then a plain convolution. Few runtimes have `DeformConv`."""
    stride, padding, dilation = settings[0:2], settings[2:4], settings[4:6]
    groups, offset_groups, has_mask = settings[6:]
    (batch, channels), window, (height, width) = x.shape[:2], weight.shape[2:], offset.shape[2:]
    taps = window[0] * window[1]
    shifts, coordinates = offset.reshape(batch * offset_groups, *window, 2, height, width), []
    for axis, count in enumerate((height, width)):
        trailing = [1] * (1 - axis)
        starts = (torch.arange(count, device=x.device) * stride[axis] - padding[axis]).reshape(-1, *trailing)
        within = (torch.arange(window[axis], device=x.device) * dilation[axis]).reshape(-1, *trailing, 1, 1)
        places = shifts[:, :, :, axis] + (starts + within).to(x.dtype)
        coordinates.append(((2 * places + 1) / number(x.shape[2 + axis], x.dtype, x) - 1).clamp(-OUTSIDE, OUTSIDE))
    grid = torch.stack(coordinates[::-1], -1).reshape(batch * offset_groups, taps * height, width, 2)
    images = x.reshape(batch * offset_groups, channels // offset_groups, *x.shape[2:])
    samples = functional.grid_sample(images, grid, align_corners=False)
    if has_mask:
        samples = samples * mask.reshape(batch * offset_groups, 1, taps * height, width)
    columns = samples.reshape(batch, channels * taps, height, width)
    return functional.conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=groups)


def _roi_pool(x: Tensor, regions: Tensor, spatial_scale: float, height: int, width: int) -> Any:
    if not being_traced().reads_only(0):
        return NotImplemented
    like = x.new_empty(regions.shape[0], x.shape[1], height, width)
    return onnx_node(
        "MaxRoiPool", x, regions, like=like, pooled_shape=[height, width], spatial_scale=spatial_scale
    ), None


def _suppress(boxes: Tensor, scores: Tensor, threshold: float) -> Any:
    """For torchvision a box that ends before it starts overlaps nothing. ONNX would swap its corners."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    ordered = torch.cat([starts, torch.maximum(starts, ends)], 1)
    return torch.ops.torchvision.nms(ordered, scores, _float32_at_or_below(threshold))


def _float32_at_or_below(threshold: float) -> float:
    """torchvision compares with a double. The nearest float32 may lie above it, and keep an overlap of just 3 / 5."""
    nearest = numpy.float32(threshold)
    if float(nearest) > threshold:
        return float(numpy.nextafter(nearest, numpy.float32(-numpy.inf)))
    return float(nearest)


FORMS = {
    "torchvision::nms": _suppress,
    "torchvision::deform_conv2d": _deformable_convolution,
    "torchvision::roi_pool": _roi_pool,
}
