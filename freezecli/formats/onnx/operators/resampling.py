"""Resizing and sampling grids. `Resize` rounds sizes and positions otherwise than torch, unless the ratio is plain."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.exported import _torch
from freezecli.formats.onnx._torch import as_one_call
from freezecli.formats.onnx.operators.tools import is_fixed, number

SMALL_IMAGE = 128  # height plus width
# As `grid_sampler` numbers its modes.
BILINEAR, REPEAT_BORDER = 0, 1


@dataclass(frozen=True)
class Axis:
    index: int
    before: Any
    after: Any
    factor: float | None

    @property
    def grows_by_power_of_two(self) -> bool:
        if self.factor and not math.log2(self.factor).is_integer():
            return False
        return any(_torch.is_known(self.after == self.before * 2**power) for power in range(6))

    @property
    def has_plain_factor(self) -> bool:
        """Whether the factor, if there is one, gives the new size without any rounding."""
        if not self.factor or float(self.factor).is_integer():
            return True
        return is_fixed(self.before) and self.before * self.factor == self.after

    def step(self, x: Tensor, *, align_corners: bool = False) -> Tensor:
        """How far apart the new positions lie in the old tensor, rounded as torch does it."""
        dtype = torch.promote_types(x.dtype, torch.float32) if x.is_floating_point() else torch.float32
        if align_corners:
            return number(self.before - 1, dtype, x) / number(self.after - 1, dtype, x).clamp(min=1)
        if self.factor:
            return number(1 / self.factor, dtype, x)
        return self.ratio(x, dtype)

    def ratio(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return number(self.before, dtype, x) / number(self.after, dtype, x)

    def step_unless_kept(self, x: Tensor, *, align_corners: bool) -> Tensor:
        """Some of torch's kernels copy an axis that keeps its size, whatever the factor."""
        step = self.step(x, align_corners=align_corners)
        return step.where(self.ratio(x, step.dtype) != 1, 1)

    def positions(self, like: Tensor) -> Tensor:
        return torch.arange(self.after, device=like.device).to(like.dtype)


def _axes(x: Tensor, sizes: Sequence[int] | None, factors: Sequence[Any]) -> list[Axis]:
    """From the arguments of either overload: a list of factors, or one for each axis. The last axis comes first."""
    if len(factors) == 1 and isinstance(factors[0], list | tuple | None):
        factors = factors[0] or ()
    factors = [*factors, *[None] * (x.dim() - 2 - len(factors))]
    lengths = x.shape[2:]
    if sizes is None:
        sizes = [_scaled(length, factor) for length, factor in zip(lengths, factors, strict=True)]
    return [Axis(index, *each) for index, each in enumerate(zip(lengths, sizes, factors, strict=True), start=2)][::-1]


def _scaled(length: Any, factor: float) -> Any:
    return length * int(factor) if float(factor).is_integer() else torch.sym_int(length * factor)


def _nearest(offset: float) -> Callable[..., Any]:
    def form(x: Tensor, sizes: Sequence[int] | None, *factors: Any) -> Any:
        axes = _axes(x, sizes, factors)
        if not offset and all(axis.grows_by_power_of_two for axis in axes):
            return NotImplemented
        for axis in axes:
            step = axis.step(x).float()
            if len(axes) == 2 and axis.factor and not offset:
                # torch's kernel for small images ignores the factor of an axis that keeps or doubles its size.
                ratio = axis.ratio(x, step.dtype)
                is_small = number(axes[0].after + axes[1].after, torch.int64, x) <= SMALL_IMAGE
                step = torch.where(is_small & ((ratio == 1) | (ratio == 0.5)), ratio, step)
            sources = ((axis.positions(step) + offset) * step).floor().long()
            x = x.index_select(axis.index, sources.minimum(number(axis.before - 1, torch.int64, x)))
        return x

    return form


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def _cubic(sharpness: float) -> Callable[[Tensor], Tensor]:
    def weight(distance: Tensor) -> Tensor:
        near = ((sharpness + 2) * distance - (sharpness + 3)) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * sharpness
        return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))

    return weight


def _interpolated(weight: Callable[[Tensor], Tensor], reach: int) -> Callable[..., Any]:
    def form(x: Tensor, sizes: Sequence[int] | None, align_corners: bool, *factors: Any) -> Any:
        """The weighted sum of each new position's nearest neighbours."""
        axes = _axes(x, sizes, factors)
        if all(axis.has_plain_factor for axis in axes) or not x.is_floating_point():
            return NotImplemented
        for axis in axes:
            step = (axis.step_unless_kept if reach == 1 else axis.step)(x, align_corners=align_corners)
            centres = axis.positions(step) * step if align_corners else (axis.positions(step) + 0.5) * step - 0.5
            last, along = number(axis.before - 1, torch.int64, x), [-1] + [1] * (x.dim() - 1 - axis.index)
            terms = []
            for neighbour in (centres.floor() + shift for shift in range(1 - reach, reach + 1)):
                picked = x.index_select(axis.index, neighbour.long().clamp(min=0).minimum(last))
                terms.append(picked * weight((neighbour - centres).abs()).to(x.dtype).reshape(along))
            x = sum(terms[1:], terms[0])
        return x

    return form


def _antialiased(weight: Callable[[Tensor], Tensor]) -> Callable[..., Any]:
    def form(x: Tensor, sizes: Sequence[int] | None, align_corners: bool, *factors: Any) -> Any:
        """Along each axis, a product with the matrix of weights. The filter widens with the step."""
        axes = _axes(x, sizes, factors)
        if (all(axis.has_plain_factor for axis in axes) and not align_corners) or not x.is_floating_point():
            return NotImplemented
        for axis in axes:
            step = axis.step_unless_kept(x, align_corners=align_corners)
            old = torch.arange(axis.before, device=x.device).to(step.dtype)[:, None] + 0.5
            weights = weight((old - (axis.positions(step) + 0.5) * step).abs() / step.clamp(min=1))
            totals = weights.sum(0)
            x = (x.movedim(axis.index, -1) @ (weights / totals.where(totals != 0, 1)).to(x.dtype)).movedim(
                -1, axis.index
            )
        return x

    return form


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool) -> Any:
    """torch's decomposition fixes the sizes."""
    if is_fixed(*size[2:]):
        return NotImplemented
    axes = len(size) - 2
    coefficients = theta.reshape(-1, *[1] * axes, axes, axes + 1)
    grid = coefficients[..., axes]
    for axis, length in enumerate(size[2:]):
        count = number(length, theta.dtype, theta)
        steps = torch.arange(length, device=theta.device).to(theta.dtype) * 2 + 1 - count
        positions = steps / ((count - 1).clamp(min=1) if align_corners else count)
        grid = grid + positions.reshape(-1, *[1] * (axes - axis)) * coefficients[..., axes - 1 - axis]
    return grid


def _grid_sample(x: Tensor, grid: Tensor, interpolation: int, padding: int, align_corners: bool) -> Any:
    """onnxruntime weighs the border wrongly for positions that are millions of pixels beyond it."""
    grid = grid.clamp(-1, 1) if (interpolation, padding) == (BILINEAR, REPEAT_BORDER) else grid
    return as_one_call(torch.ops.aten.grid_sampler.default, x, grid, interpolation, padding, align_corners)


FORMS = {
    **{f"upsample_nearest{axes}d": _nearest(0.0) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": _nearest(0.5) for axes in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _interpolated(_triangle, 1)),
    "upsample_bicubic2d": _interpolated(_cubic(-0.75), 2),
    "_upsample_bilinear2d_aa": _antialiased(_triangle),
    "_upsample_bicubic2d_aa": _antialiased(_cubic(-0.5)),
    **dict.fromkeys(("grid_sampler", "grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    "affine_grid_generator": _affine_grid,
}
