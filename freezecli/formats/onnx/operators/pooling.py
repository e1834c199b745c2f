"""Pooling over windows that follow free sizes, or hold values that are not finite."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.onnx import _torch
from freezecli.formats.onnx.operators.tools import being_traced, is_fixed, per_axis

aten = torch.ops.aten
Margins = list[tuple[int, int]]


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
        # torch has no decomposition for a volume.
        kernel = [length // size for length, size in zip(x.shape[-3:], sizes, strict=True)]
        if set(sizes) != {1} and [*map(operator.mul, kernel, sizes)] == [*x.shape[-3:]]:
            return functional.avg_pool3d(x, kernel)
        has_fixed_windows = False
    if is_fixed(*sizes) and (has_fixed_windows or set(sizes) == {1}):
        return NotImplemented
    for axis, size in enumerate(sizes, start=x.dim() - len(sizes)):
        length = x.shape[axis]
        windows, positions = torch.arange(size, device=x.device), torch.arange(length, device=x.device)[:, None]
        starts, ends = windows * length // size, ((windows + 1) * length + size - 1) // size
        members = ((positions >= starts) & (positions < ends)).to(x.dtype)
        x = (x.movedim(axis, -1) @ members / (ends - starts).to(x.dtype)).movedim(-1, axis)
    return x


def _maximum(pool: Any, x: Tensor, *settings: Any) -> Tensor:
    """onnxruntime skips NaN, and starts from the lowest finite number rather than from -infinity.

    Mending that takes a second pooling. After a layer, the file checks for such values instead.
    """
    largest = _torch.as_one_call(pool, x, *settings)
    if being_traced().has_finite_operands:
        return largest
    kind = _torch.as_one_call(pool, torch.where(x.isnan(), 2, (x > -math.inf).to(x.dtype)), *settings)
    return torch.where(kind == 1, largest, torch.where(kind == 2, math.nan, -math.inf).to(x.dtype))


def _max_pool(axes: int, *, with_places: bool) -> Callable[..., Any]:
    pool = getattr(aten, f"max_pool{axes}d").default

    def form(
        x: Tensor,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> Any:
        kernel, stride, padding, gaps = (per_axis(each, axes) for each in (kernel, stride or kernel, padding, dilation))
        spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, kernel, strict=True)]
        if not x.is_floating_point():
            return NotImplemented
        if not (ceil_mode and _may_drop_a_window(x, spans, stride, padding)):
            is_library_right = with_places or being_traced().has_finite_operands
            return NotImplemented if is_library_right else _maximum(pool, x, kernel, stride, padding, gaps, ceil_mode)
        margins = _margins(spans, stride, padding, ceil_mode)
        padded = _padded(x, margins, -math.inf)
        if not with_places:
            return _maximum(pool, padded, kernel, stride, [0] * axes, gaps)
        largest, found = getattr(aten, f"max_pool{axes}d_with_indices")(padded, kernel, stride, [0] * axes, gaps)
        places = torch.arange(math.prod(x.shape[-axes:]), device=x.device).reshape(x.shape[-axes:])
        for axis, (before, after) in enumerate(margins):
            length = places.shape[axis]
            nearest = torch.arange(-before, length + after, device=x.device).clamp(0, length - 1)
            places = places.index_select(axis, nearest)
        return largest, places.flatten()[found]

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
        kernel, stride, padding = (per_axis(each, axes) for each in (kernel, stride or kernel, padding))
        if divisor_override is None and not (ceil_mode and _may_drop_a_window(x, kernel, stride, padding)):
            return NotImplemented
        pool, margins = getattr(functional, f"avg_pool{axes}d"), _margins(kernel, stride, padding, ceil_mode)
        means = pool(_padded(x, margins), kernel, stride)
        if divisor_override is not None:
            return means * (math.prod(kernel) / divisor_override)
        counted = x.new_ones(1, *x.shape[-axes:])
        if count_include_pad:
            counted = _padded(counted, [(before, before) for before in padding], 1)
            margins = [(0, after - before) for before, after in margins]
        return means / pool(_padded(counted, margins), kernel, stride)

    return form


def _may_drop_a_window(x: Tensor, spans: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> bool:
    """torch leaves out a last window that would start in the padding. Before opset 22, ONNX counts it."""
    for length, span, step, before in zip(x.shape[-len(spans) :], spans, stride, padding, strict=True):
        last_start = (length + 2 * before - span + step - 1) // step * step
        if before + step > span and not (is_fixed(length) and last_start < length + before):
            return True
    return False


def _margins(spans: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool) -> Margins:
    """With these before and after each axis, exactly torch's windows fit whole."""
    axes = zip(spans, stride, padding, strict=True)
    return [(before, min(before + step, span) - 1 if ceil_mode else before) for span, step, before in axes]


def _padded(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    return functional.pad(x, [amount for pair in reversed(margins) for amount in pair], value=value)


FORMS = {
    **{f"adaptive_max_pool{axes}d": _adaptive_maximum for axes in (1, 2, 3)},
    **{f"{start}adaptive_avg_pool{axes}d": _adaptive_average for axes in (1, 2, 3) for start in ("", "_")},
    **{f"max_pool{axes}d": _max_pool(axes, with_places=False) for axes in (1, 2, 3)},
    **{f"max_pool{axes}d_with_indices": _max_pool(axes, with_places=True) for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": _average(axes) for axes in (1, 2, 3)},
}
