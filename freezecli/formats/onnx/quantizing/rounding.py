"""Round a weight to integers. A weight here is a matrix with a row for each input and a column for each channel."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

# x86 CPUs without VNNI add pairs of 8-bit products in 16 bits. With codes up to 64 the sum cannot overflow, so the
# file gives the same answers on every CPU. The kernels for blocks see to that themselves.
LARGEST_MULTIPLIED = 64
LARGEST_STORED = 127
LOWEST_INT4 = -8
LARGEST_INT4 = 7
BLOCK = 32
# The shares of a weight's range that are tried. A narrower one clips a few numbers and rounds the rest more finely.
CLIPPINGS = (1.0, 0.93, 0.86, 0.79)
BLOCK_CLIPPINGS = (1.0, 0.94, 0.88)
# Without a zero point also a wider one, which suits a block that reaches far on both sides.
SYMMETRIC_BLOCK_CLIPPINGS = (1.07, 1.0, 0.93, 0.86)
SMALLEST_SCALE = 1e-30
# Within these, float16 has at least 7 bits for a scale.
SMALLEST_HALF_SCALE = 2.0**-17
LARGEST_HALF_SCALE = 2.0**15
SMALLEST_HALF = 2.0**-24


@dataclass(frozen=True)
class Grid:
    """The numbers that can be stored: (code - zero) * scale. Scales and zeros have a row for each block of inputs."""

    scales: Tensor
    block: int
    lowest: int
    highest: int
    zeros: Tensor | None = None

    def encode(self, weight: Tensor) -> Tensor:
        codes = (in_blocks(weight, self.block) / self.scales[:, None]).round_()
        if self.zeros is not None:
            codes += self.zeros[:, None]
        return codes.clamp_(self.lowest, self.highest).to(torch.int8).flatten(0, 1)[: len(weight)]

    def decode(self, codes: Tensor) -> Tensor:
        steps = in_blocks(codes, self.block).float()
        if self.zeros is not None:
            steps -= self.zeros[:, None]
        return steps.mul_(self.scales[:, None]).flatten(0, 1)[: len(codes)]

    def of_channels(self, channels: slice) -> "Grid":
        zeros = None if self.zeros is None else self.zeros[:, channels]
        return Grid(self.scales[:, channels], self.block, self.lowest, self.highest, zeros)


def in_blocks(matrix: Tensor, block: int) -> Tensor:
    """As [blocks, rows of a block, columns]. The last block is filled with zeros."""
    if missing := -len(matrix) % block:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, missing))
    return matrix.reshape(math.ceil(len(matrix) / block), block, matrix.shape[1])


def channel_grid(weight: Tensor, largest: int, *, may_clip: bool = False, least_scale: Tensor | None = None) -> Grid:
    """One scale for each channel."""
    scales = (weight.abs().amax(0, keepdim=True) / largest).clamp_min(SMALLEST_SCALE)
    grids = []
    for share in CLIPPINGS if may_clip else CLIPPINGS[:1]:
        own = scales * share if least_scale is None else torch.maximum(scales * share, least_scale)
        grids.append(Grid(own, len(weight), -largest, largest))
    return _closest(weight, grids) if may_clip else grids[0]


def int8_block_grid(weight: Tensor, block: int) -> Grid:
    scales = in_blocks(weight, block).abs().amax(1) / LARGEST_STORED
    return Grid(_storable(scales), block, -LARGEST_STORED, LARGEST_STORED)


def int4_grid(weight: Tensor, energies: Tensor | None = None, *, has_zeros: bool) -> Grid:
    """`energies` says how much an error in each row matters."""
    blocks = in_blocks(weight, BLOCK)
    low = blocks.amin(1).clamp_max(0)
    high = blocks.amax(1).clamp_min(0)
    return _closest(weight, _grids_with_zeros(low, high) if has_zeros else _symmetric_grids(low, high), energies)


def _grids_with_zeros(low: Tensor, high: Tensor) -> Iterator[Grid]:
    for share in BLOCK_CLIPPINGS:
        scales = _storable((high - low) * (share / (LARGEST_INT4 - LOWEST_INT4)))
        zeros = ((LOWEST_INT4 + LARGEST_INT4 - (low + high) / scales) / 2).round_().clamp_(LOWEST_INT4, LARGEST_INT4)
        yield Grid(scales, BLOCK, LOWEST_INT4, LARGEST_INT4, zeros.to(torch.int8))


def _symmetric_grids(low: Tensor, high: Tensor) -> Iterator[Grid]:
    """A block's scale has the sign that sends its largest number to -8."""
    peaks = torch.where(high > -low, high, low)
    for share in SYMMETRIC_BLOCK_CLIPPINGS:
        yield Grid(_storable(peaks * (share / LOWEST_INT4)), BLOCK, LOWEST_INT4, LARGEST_INT4)


def _storable(scales: Tensor) -> Tensor:
    """None is 0. They are float16 numbers, in float32, unless a channel is too quiet or too loud for that."""
    sizes = scales.abs()
    peaks = sizes.amax(0)
    if (((peaks >= SMALLEST_HALF_SCALE) | (peaks == 0)) & (peaks <= LARGEST_HALF_SCALE)).all():
        return sizes.clamp_min_(SMALLEST_HALF).half().float().copysign_(scales)
    return sizes.clamp_min_(SMALLEST_SCALE).copysign_(scales)


def _closest(weight: Tensor, grids: Iterable[Grid], energies: Tensor | None = None) -> Grid:
    """For each block of each channel, the scale and zero of the grid that rounds it best."""
    best, *others = grids
    blocks = in_blocks(weight, best.block)
    if energies is None:
        energies = torch.ones(len(weight))
    row_weights = in_blocks(energies[:, None], best.block).transpose(1, 2)

    def errors_of(grid: Grid) -> Tensor:
        steps = blocks / grid.scales[:, None]
        if grid.zeros is not None:
            steps += grid.zeros[:, None].float()
        squares = steps.round().clamp_(grid.lowest, grid.highest).sub_(steps).square_()
        return torch.bmm(row_weights, squares)[:, 0].sqrt_() * grid.scales.abs()

    least = errors_of(best)
    for grid in others:
        errors = errors_of(grid)
        is_closer = errors < least
        least = torch.minimum(errors, least)
        zeros = None
        if grid.zeros is not None and best.zeros is not None:
            zeros = torch.where(is_closer, grid.zeros, best.zeros)
        best = Grid(torch.where(is_closer, grid.scales, best.scales), best.block, best.lowest, best.highest, zeros)
    return best
