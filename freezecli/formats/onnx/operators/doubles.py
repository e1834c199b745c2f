"""Operators for which onnxruntime has no float64 kernel, from those for which it has one."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx.operators.elementary import expm1, log1p
from freezecli.formats.onnx.operators.special import polynomial, scaled_erfc
from freezecli.formats.onnx.operators.tools import per_axis, window_count

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
ERF_SERIES = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) * 2 / math.sqrt(math.pi) for k in range(13)]


def _of_doubles(function: Callable[..., Any]) -> Callable[..., Any]:
    def form(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(x, *args, **kwargs) if x.dtype is torch.float64 else NotImplemented

    return form


def _arctangent(x: Tensor) -> Tensor:
    """The float32 angle, plus the tangent of what is left."""
    rough, slope = x.float().atan().double(), x.clamp(-1e300, 1e300)
    return rough + (slope * rough.cos() - rough.sin()) / (rough.cos() + slope * rough.sin())


def _hyperbolic_sine(x: Tensor) -> Tensor:
    return (expm1(x) - expm1(-x)) / 2


def _area_sine(x: Tensor) -> Tensor:
    size = x.abs()
    near = log1p(size + size * size / (1 + (1 + size * size).sqrt()))
    return torch.where(size < 1e100, near, size.log() + math.log(2)) * x.sign()


def _erfc(x: Tensor) -> Tensor:
    tail = scaled_erfc(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


def _erf(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, x * polynomial(x * x, ERF_SERIES), 1 - _erfc(x))


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh()) / 2
    return x * _erfc(x * -math.sqrt(0.5)) / 2


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, log1p((x * beta).exp()) / beta)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return torch.where(x > 0, x, expm1(x * input_scale) * alpha) * scale


def _prelu(x: Tensor, weight: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * (weight.reshape(-1, *[1] * (x.dim() - 2)) if x.dim() > 1 else weight.reshape(())))


def _taps(x: Tensor, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """For each place in a window that slides over the last axes, the elements under it, along a new third axis."""
    for offset, (size, step, gap) in enumerate(zip(window, stride, dilation, strict=True)):
        axis = x.dim() - len(window) + offset
        count = (x.shape[axis] - gap * (size - 1) - 1) // step + 1
        places = torch.arange(size, device=x.device)[:, None] * gap + torch.arange(count, device=x.device) * step
        x = x.index_select(axis, places.flatten()).unflatten(axis, (size, count)).movedim(axis, 2 + offset)
    return x.flatten(2, 1 + len(window))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    return functional.pad(x, list(itertools.chain(*reversed(list(zip(before, after, strict=True))))))


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """A matrix product with the elements under each window. A transposed one first spreads its input out."""
    window, (is_transposed, groups) = weight.shape[2:], settings[3::2]
    stride, before, dilation, extra = (per_axis(settings[index], len(window)) for index in (0, 1, 2, 4))
    after, weight = before, weight.unflatten(0, (groups, -1))
    if is_transposed:
        for axis, step in enumerate(stride, start=2):
            places = torch.arange((x.shape[axis] - 1) * step + 1, device=x.device)
            is_filled = (places % step == 0).reshape(-1, *[1] * (x.dim() - 1 - axis))
            x = x.index_select(axis, places // step).where(is_filled, 0)
        before = [gap * (size - 1) - cut for gap, size, cut in zip(dilation, window, before, strict=True)]
        after, stride = [sum(pair) for pair in zip(before, extra, strict=True)], [1] * len(window)
        weight = weight.transpose(1, 2).flip(list(range(3, weight.dim())))
    taps = _taps(_padded(x, before, after), window, stride, dilation)
    products = weight.flatten(2) @ taps.reshape(x.shape[0], groups, -1, math.prod(taps.shape[3:]))
    result = products.reshape(x.shape[0], groups * weight.shape[1], *taps.shape[3:])
    return result if bias is None else result + bias.reshape(-1, *[1] * len(window))


def _average_pool(axes: int) -> Callable[..., Tensor]:
    def form(
        x: Tensor,
        window: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        window, stride, padding = (per_axis(each, axes) for each in (window, stride or window, padding))
        shape = [*x.shape[:-axes], *map(window_count, x.shape[-axes:], window, stride, padding, [ceil_mode] * axes)]

        def sums(values: Tensor, counted_padding: float) -> Tensor:
            values = functional.pad(
                values, [each for each in reversed(padding) for _ in range(2)], value=counted_padding
            )
            totals = _taps(_padded(values, [0] * axes, stride), window, stride, [1] * axes).sum(2)
            for axis in range(-axes, 0):
                totals = totals.index_select(axis, torch.arange(shape[axis], device=x.device))
            return totals

        counts = divisor_override or sums(x.new_ones(1, 1, *x.shape[-axes:]), float(count_include_pad))
        return (sums(x.reshape(-1, 1, *x.shape[-axes:]), 0.0) / counts).reshape(shape)

    return form


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "tan": lambda x: x.sin() / x.cos(),
    "atan": _arctangent,
    "asin": lambda x: _arctangent(x / ((1 - x) * (1 + x)).sqrt()),
    "acos": lambda x: 2 * _arctangent(((1 - x) / (1 + x)).sqrt()),
    "sinh": _hyperbolic_sine,
    "cosh": lambda x: (x.exp() + (-x).exp()) / 2,
    "asinh": _area_sine,
    "acosh": lambda x: _area_sine((x - 1).sqrt() * (x + 1).sqrt()),
    "atanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    **dict.fromkeys(("erf", "special_erf"), _erf),
    **dict.fromkeys(("erfc", "special_erfc"), _erfc),
    "sinc": lambda x: torch.where(x == 0, 1, (x * math.pi).sin() / (x * math.pi)),
    "nonzero.default": lambda x: (x != 0).nonzero(),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda x: x * _softplus(x, threshold=40).tanh(),
    "elu": _elu,
    "selu": lambda x: _elu(x, SELU_ALPHA, SELU_SCALE),
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "leaky_relu": lambda x, negative_slope=0.01: torch.where(x > 0, x, x * negative_slope),
    "prelu": _prelu,
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "convolution": _convolution,
    # torch takes these apart into `convolution`.
    **{f"conv{axes}d.default": getattr(torch, f"conv{axes}d") for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": _average_pool(axes) for axes in (1, 2, 3)},
}
FORMS = {name: _of_doubles(function) for name, function in FUNCTIONS.items()}
