"""Pooling over windows that follow free sizes, or hold values that are not finite."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.tools import being_traced, is_fixed, per_axis, window_count

aten = torch.ops.aten


def _adaptive_maximum(x: Tensor, sizes: list[int]) -> Any:
    """torch's decomposition needs sizes that are fixed and divide evenly. The last axis goes first, for ties."""
    sides, places = x.shape[-len(sizes) :], None
    if not being_traced().reads_only(0):
        places = torch.arange(math.prod(sides), device=x.device).reshape(sides).expand(x.shape)
    for axis, size in reversed(list(enumerate(sizes, start=x.dim() - len(sizes)))):
        windows = _windows(x, axis, size)
        x = torch.cat([window.amax(axis, keepdim=True) for window in windows], axis)
        if places is not None:
            pairs = zip(_windows(places, axis, size), windows, strict=True)
            places = torch.cat([own.gather(axis, window.argmax(axis, keepdim=True)) for own, window in pairs], axis)
    return x, places


def _windows(x: Tensor, axis: int, count: int) -> list[Tensor]:
    length = x.shape[axis]
    bounds = [(index * length // count, ((index + 1) * length + count - 1) // count) for index in range(count)]
    return [aten.slice(x, axis, start, end) for start, end in bounds] if count > 1 else [x]


def _adaptive_average(x: Tensor, sizes: list[int]) -> Any:
    """Along each axis, a product with the matrix that says which window each position lies in."""
    has_fixed_windows = is_fixed(*x.shape[-len(sizes) :]) and x.dtype is not torch.float64  # no kernel for that
    if has_fixed_windows and is_fixed(*sizes) and len(sizes) == 3:
        # torch has no decomposition for uneven windows in a volume.
        has_fixed_windows = not any(length % size for length, size in zip(x.shape[-3:], sizes, strict=True))
    if is_fixed(*sizes) and (has_fixed_windows or set(sizes) == {1}):
        return NotImplemented
    for axis, size in enumerate(sizes, start=x.dim() - len(sizes)):
        length = x.shape[axis]
        windows, positions = torch.arange(size, device=x.device), torch.arange(length, device=x.device)[:, None]
        starts, ends = windows * length // size, ((windows + 1) * length + size - 1) // size
        members = ((positions >= starts) & (positions < ends)).to(x.dtype)
        x = (x.movedim(axis, -1) @ members / (ends - starts).to(x.dtype)).movedim(-1, axis)
    return x


def _maximum(pool: Any) -> Callable[..., Any]:
    def form(x: Tensor, *settings: Any, **named: Any) -> Any:
        """onnxruntime skips NaN, and starts from the lowest finite number rather than from -infinity.

        Mending that takes a second pooling. After a layer, only overflow gives such values, so there it is left.
        """
        if being_traced().has_finite_operands or not x.is_floating_point():
            return NotImplemented
        kinds = torch.where(x.isnan(), 2, (x > -math.inf).to(x.dtype))
        largest, kind = (_torch.as_one_call(pool, each, *settings, **named) for each in (x, kinds))
        return torch.where(kind == 1, largest, torch.where(kind == 0, -math.inf, math.nan).to(x.dtype))

    return form


def _average(axes: int) -> Callable[..., Any]:
    def form(
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        """The library ignores a divisor. With zeros all round, every window is whole."""
        if divisor_override is None:
            return NotImplemented
        pool = getattr(functional, f"avg_pool{axes}d")
        kernel, stride, padding = (per_axis(each, axes) for each in (kernel, stride or kernel, padding))
        amounts: list[int] = []
        for length, size, step, before in zip(x.shape[-axes:], kernel, stride, padding, strict=True):
            count = window_count(length, size, step, before, ceil_mode)
            amounts[:0] = [before, (count - 1) * step + size - length - before]
        return pool(functional.pad(x, amounts), kernel, stride) * (math.prod(kernel) / divisor_override)

    return form


FORMS = {
    **{f"adaptive_max_pool{axes}d": _adaptive_maximum for axes in (1, 2, 3)},
    **{f"{start}adaptive_avg_pool{axes}d": _adaptive_average for axes in (1, 2, 3) for start in ("", "_")},
    **{f"max_pool{axes}d": _maximum(getattr(aten, f"max_pool{axes}d").default) for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": _average(axes) for axes in (2, 3)},
}
