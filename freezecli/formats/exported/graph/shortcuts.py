"""The result shapes of the commonest layers in their plainest case: floats of one type, stored row by row.

torch takes most of these apart to find a shape, which costs tens of milliseconds on free sizes, and leaves guards on
its choice of kernel. A rule here returns None for any call that is out of the ordinary or invalid, and torch decides.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Shape = Sequence[Any]
ELEMENTWISE = ("relu", "relu6", "hardtanh", "gelu", "silu", "sigmoid", "tanh", "hardswish", "hardsigmoid", "leaky_relu")
ARITHMETIC = ("add", "sub", "mul", "div")


def quick_shape(target: Any, args: Sequence[Any], kwargs: Any) -> Shape | None:
    if target not in RULES or kwargs or not isinstance(first := args[0], Tensor):
        return None
    tensors = [each for each in args if isinstance(each, Tensor)]
    if not first.is_floating_point() or torch.is_autocast_enabled(first.device.type):
        return None
    if all(each.dtype is first.dtype and each.device == first.device and is_row_major(each) for each in tensors):
        return RULES[target](*args)
    return None


def is_row_major(tensor: Tensor) -> bool:
    """Judged on the example: the order of the axes in memory does not change with their sizes."""
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if on_example(stride) != expected or not on_example(size):
            return False
        expected *= on_example(size)
    return True


def on_example(size: Any) -> Any:
    return size if isinstance(size, int) else size.node.hint


def _are_equal(first: Shape, second: Shape) -> bool:
    """Without asking torch, which would add a guard."""
    left, right = ([size if isinstance(size, int) else size.node.expr for size in each] for each in (first, second))
    return left == right


def _all_have(shape: Shape, *tensors: Tensor | None) -> bool:
    return all(each is None or _are_equal(each.shape, shape) for each in tensors)


def _elementwise(x: Tensor, *settings: Any) -> Shape | None:
    return x.shape if all(type(each) in (int, float) for each in settings) else None


def _arithmetic(x: Tensor, other: Any, *_: Any) -> Shape | None:
    if isinstance(other, Tensor):
        return x.shape if _are_equal(x.shape, other.shape) else None
    return _elementwise(x, other)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> Shape | None:
    is_plain = x.dim() > 1 and not training and mean is not None and variance is not None
    return x.shape if is_plain and _all_have(x.shape[1:2], weight, bias, mean, variance) else None


def _layer_norm(x: Tensor, shape: Shape, weight: Any = None, bias: Any = None, *_: Any) -> Shape | None:
    return x.shape if shape and _are_equal(x.shape[-len(shape) :], shape) and _all_have(shape, weight, bias) else None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Shape | None:
    fits = weight.dim() == 2 and _are_equal(x.shape[-1:], weight.shape[1:]) and _all_have(weight.shape[:1], bias)
    return [*x.shape[:-1], weight.shape[0]] if fits else None


def _convolution(
    x: Tensor, weight: Tensor, bias: Any, strides: Shape, paddings: Shape, dilations: Shape, *rest: Any
) -> Shape | None:
    is_transposed, _, groups = rest
    settings = x.shape[2:], weight.shape[2:], strides, paddings, dilations
    if is_transposed or x.dim() < 3 or len({len(each) for each in settings}) > 1:
        return None
    if not all(type(each) is int for each in (*weight.shape, *strides, *paddings, *dilations, groups)):
        return None
    if min(*strides, *dilations, groups) < 1 or min(paddings) < 0 or weight.shape[0] % groups:
        return None
    sizes = [
        (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, padding, dilation in zip(*settings, strict=True)
    ]
    fits = _are_equal(x.shape[1:2], [weight.shape[1] * groups]) and _all_have(weight.shape[:1], bias)
    return [x.shape[0], weight.shape[0], *sizes] if fits and min(map(on_example, sizes)) > 0 else None


def _plain_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    strides: Shape = (1,),
    paddings: Shape = (0,),
    dilations: Shape = (1,),
    groups: int = 1,
) -> Shape | None:
    """`conv1d`, `conv2d` and `conv3d`, which take one setting for all axes too."""
    settings = []
    for setting in (strides, paddings, dilations):
        if len(setting) == 1:
            setting = list(setting) * (weight.dim() - 2)
        settings.append(setting)
    return _convolution(x, weight, bias, *settings, False, (), groups)


def _pad(x: Tensor, widths: Shape, mode: str = "constant", _: Any = None) -> Shape | None:
    if mode != "constant" or len(widths) % 2 or len(widths) > 2 * x.dim():
        return None
    if not all(type(width) is int and width >= 0 for width in widths):
        return None
    shape = list(x.shape)
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), start=1):
        shape[-back] += before + after
    return shape


# These return their first operand.
IN_PLACE = {
    **{getattr(aten, f"{name}_").default: _elementwise for name in ELEMENTWISE},
    **{getattr(aten, f"{name}_").Tensor: _arithmetic for name in ARITHMETIC},
}
RULES: dict[Any, Callable[..., Shape | None]] = {
    **{getattr(aten, name).default: _elementwise for name in ELEMENTWISE},
    **{getattr(aten, name).Tensor: _arithmetic for name in ARITHMETIC},
    **IN_PLACE,
    aten.batch_norm.default: _batch_norm,
    aten.layer_norm.default: _layer_norm,
    aten.linear.default: _linear,
    aten.convolution.default: _convolution,
    **dict.fromkeys((aten.conv1d.default, aten.conv2d.default, aten.conv3d.default), _plain_convolution),
    aten.pad.default: _pad,
}
