"""Round a weight to integers. A weight here is a matrix with a row for each input and a column for each channel."""

from dataclasses import dataclass

import torch
from torch import Tensor

# x86 CPUs without VNNI add pairs of 8-bit products in 16 bits. With codes up to 64 the sum cannot overflow, so the
# file gives the same answers on every CPU.
LARGEST_MULTIPLIED = 64
LARGEST_STORED = 127
LARGEST_INT4 = 15
BLOCK = 32
# The shares of a weight's range that are tried. A narrower one clips a few numbers and rounds the rest more finely.
CLIPPINGS = (1.0, 0.93, 0.86, 0.79)
SMALLEST_SCALE = 1e-30
# As a share of the inputs' mean energy. It keeps the fit from trusting directions that calibration hardly saw.
DAMPING = 0.1
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Grid:
    """The numbers that can be stored: (code - zero) * scale. Scales and zeros have a row for each block of inputs."""

    scales: Tensor
    zeros: Tensor
    block: int
    lowest: int
    highest: int

    def encode(self, weight: Tensor) -> Tensor:
        scales, zeros = self._for_each_row(len(weight))
        return (weight / scales).add_(zeros).round_().clamp_(self.lowest, self.highest).to(torch.int8)

    def decode(self, codes: Tensor) -> Tensor:
        scales, zeros = self._for_each_row(len(codes))
        return (codes - zeros).mul_(scales)

    def _for_each_row(self, rows: int) -> list[Tensor]:
        if len(self.scales) == 1:
            return [self.scales, self.zeros]
        return [each.repeat_interleave(self.block, 0)[:rows] for each in (self.scales, self.zeros)]


def channel_grid(weight: Tensor, largest: int, *, may_clip: bool = False, least_scale: Tensor | None = None) -> Grid:
    scales = (weight.abs().amax(0, keepdim=True) / largest).clamp_min(SMALLEST_SCALE)
    grids = []
    for share in CLIPPINGS if may_clip else CLIPPINGS[:1]:
        own = scales * share if least_scale is None else torch.maximum(scales * share, least_scale)
        grids.append(Grid(own, torch.zeros_like(own), len(weight), -largest, largest))
    return _closest(weight, grids)


def block_grid(weight: Tensor) -> Grid:
    blocks = _in_blocks(weight, BLOCK)
    low, high = blocks.amin(1).clamp_max(0), blocks.amax(1).clamp_min(0)
    grids = []
    for share in CLIPPINGS:
        scales = ((high - low) * share / LARGEST_INT4).clamp_min(SMALLEST_SCALE)
        grids.append(Grid(scales, (-low * share / scales).round().clamp(0, LARGEST_INT4), BLOCK, 0, LARGEST_INT4))
    return _closest(weight, grids)


def _in_blocks(matrix: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % block)).reshape(-1, block, matrix.shape[1])


def _closest(weight: Tensor, grids: list[Grid]) -> Grid:
    """For each block of each channel, the scale and zero of the grid that rounds it best."""
    first = grids[0]
    if len(grids) == 1:
        return first
    errors = [_in_blocks((grid.decode(grid.encode(weight)) - weight).square_(), grid.block).sum(1) for grid in grids]
    best = torch.stack(errors).argmin(0, keepdim=True)
    scales = torch.stack([grid.scales for grid in grids]).gather(0, best)[0]
    zeros = torch.stack([grid.zeros for grid in grids]).gather(0, best)[0]
    return Grid(scales, zeros, first.block, first.lowest, first.highest)


def encode_for(inputs: Tensor, weight: Tensor, grid: Grid) -> Tensor:
    """Round row by row, and let later rows make up for the error on these inputs (GPTQ, Frantar et al. 2022)."""
    energy = inputs.t() @ inputs
    energy /= energy.diagonal().mean().clamp_min(SMALLEST_SCALE)
    energy.diagonal().add_(DAMPING)
    # The upper Cholesky factor of the inverse, from one factorization of the matrix with its axes reversed.
    factor, has_failed = torch.linalg.cholesky_ex(energy.flip(0, 1))
    if has_failed:
        return grid.encode(weight)
    spread = torch.linalg.solve_triangular(factor.flip(0, 1), torch.eye(len(energy)), upper=True)
    spread = spread / spread.diagonal()[:, None]
    remaining, codes = weight.clone(memory_format=torch.contiguous_format), torch.empty(weight.shape, dtype=torch.int8)
    for start in range(0, len(weight), ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, len(weight))
        for row in range(start, end):
            scale, zero = grid.scales[row // grid.block], grid.zeros[row // grid.block]
            codes[row] = code = (remaining[row] / scale + zero).round_().clamp_(grid.lowest, grid.highest)
            remaining[row] -= (code - zero) * scale  # now its error
            remaining[row + 1 : end].addr_(spread[row, row + 1 : end], remaining[row], alpha=-1)
        remaining[end:].addmm_(spread[start:end, end:].t(), remaining[start:end], alpha=-1)
    return codes
