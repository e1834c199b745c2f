"""Norms over groups of channels: in float64, which onnxruntime's kernel lacks, and where a free axis may be empty."""

import math
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.onnx.operators.tools import can_be_zero, number, onnx_node


def _has_no_kernel(x: Tensor) -> bool:
    """On an empty side, the kernel ends the process."""
    return x.dtype is torch.float64 or any(map(can_be_zero, x.shape[2:]))


def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    """The library leaves one size for Reshape to work out, which it cannot in an empty batch."""
    if not (_has_no_kernel(x) or can_be_zero(x.shape[0])):
        return NotImplemented
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    if _has_no_kernel(x):
        centred = grouped - grouped.mean(2, keepdim=True)
        normalized = centred / (centred.square().mean(2, keepdim=True) + number(eps, x.dtype, x)).sqrt()
    else:
        ones = x.new_ones(groups)
        normalized = onnx_node(
            "InstanceNormalization", grouped, ones, torch.zeros_like(ones), like=grouped, epsilon=eps
        )
    result = normalized.reshape(x.shape)
    per_channel = [x.shape[1]] + [1] * (x.dim() - 2)
    if weight is not None:
        result = result * weight.reshape(per_channel)
    if bias is not None:
        result = result + bias.reshape(per_channel)
    return result


def _instance_norm(x: Tensor, weight: Any, bias: Any, _: Any, __: Any, uses_input: bool, *settings: Any) -> Any:
    if not (uses_input and _has_no_kernel(x)):
        return NotImplemented
    return _group_norm(x, x.shape[1], weight, bias, settings[1])


FORMS = {"group_norm": _group_norm, "instance_norm": _instance_norm}
