"""Give made-up operands the structure that a kernel relies on.

Each function returns the arguments to replace, or None if no values can fit their shapes.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from freezecli.verify.watching.operands import Arguments

LONGEST_BOX = 12


def lengths(arguments: Arguments) -> Arguments:
    """Make the lengths of padded sequences fit the input, longest first."""
    time_axis = int(arguments["batch_first"])
    steps = arguments["input"].shape[time_axis]
    in_range = arguments["lengths"] % max(steps, 1) + 1
    return {"lengths": in_range.sort(descending=True).values}


def batch_sizes(arguments: Arguments) -> Arguments | None:
    """Say how many sequences are still running at each time: all at first, and at least one to the end."""
    rows = len(arguments["data"])
    steps = len(arguments["batch_sizes"])
    if not steps:
        return None
    hidden = arguments.get("hx")
    if hidden is None:
        batch = math.ceil(rows / steps)
    elif isinstance(hidden, list | tuple):
        batch = hidden[0].shape[1]
    else:
        batch = hidden.shape[1]
    if not (batch and batch + steps - 1 <= rows <= batch * steps):
        return None
    spare = rows - steps - torch.arange(steps) * (batch - 1)
    return {"batch_sizes": 1 + spare.clamp(0, batch - 1)}


def group_ends(arguments: Arguments) -> Arguments:
    """Put the groups in order, and end the last with the last row."""
    if arguments["offs"] is None:
        return {}
    first_operand = next(iter(arguments.values()))
    rows = first_operand.shape[0]
    ends = (arguments["offs"] % (rows + 1)).sort().values
    return {"offs": torch.cat([ends[:-1], ends.new_tensor([rows])])}


def far_from_singular(matrix_name: str, *, needs_pivots: bool = False) -> Callable[[Arguments], Arguments]:
    """A repair that gives a matrix a heavy diagonal, or a heavy shifted one to make the kernel pivot."""

    def repair(arguments: Arguments) -> Arguments:
        name = matrix_name
        if name not in arguments:
            name = "self"
        matrix = arguments[name]
        if not matrix.numel():
            return {}
        largest = float(matrix.abs().nan_to_num(0, 0, 0).max()) or 1
        weight = 2 * matrix.shape[-1] * largest
        diagonal = torch.eye(*matrix.shape[-2:]).roll(int(needs_pivots), 0)
        return {name: matrix + weight * diagonal}

    return repair


def quantization_grid(arguments: Arguments) -> Arguments:
    """Make the scale positive. A grid of int32 has no zero point."""
    scale = arguments["scale"].abs().nan_to_num(1, 1, 1).clamp(1e-3, 10)
    zero_point = arguments["zero_point"]
    if zero_point.dtype is torch.int32:
        zero_point = torch.zeros_like(zero_point)
    return {"scale": scale, "zero_point": zero_point}


def offsets(arguments: Arguments) -> Arguments:
    """Keep the offsets of a deformable convolution within a few pixels."""
    return {"offset": arguments["offset"].nan_to_num(0, 0, 0).fmod(3)}


def boxes(arguments: Arguments) -> Arguments:
    return {"dets": _as_corners(arguments["dets"])}


def regions(arguments: Arguments) -> Arguments:
    """Make each region the number of an image, followed by a box."""
    rois = arguments["rois"]
    image_numbers = torch.arange(len(rois))[:, None] % max(len(arguments["input"]), 1)
    corners = _as_corners(rois[:, 1:]) / arguments["spatial_scale"]
    return {"rois": torch.cat([image_numbers, corners], 1)}


def _as_corners(values: Tensor) -> Tensor:
    top_left = values[:, :2].nan_to_num(0, 0, 0) % LONGEST_BOX - 1
    extent = values[:, 2:].nan_to_num(0, 0, 0) % LONGEST_BOX
    return torch.cat([top_left, top_left + extent], 1)
