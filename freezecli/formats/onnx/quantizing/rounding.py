"""Round a weight to integers. A weight here is a matrix with a row for each input and a column for each channel."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

# x86 CPUs without VNNI add pairs of 8-bit products in 16 bits. With codes up to 64 the sum cannot overflow, so the
# file gives the same answers on every CPU.
LARGEST_MULTIPLIED = 64
LARGEST_STORED = 127
LOWEST_INT4, LARGEST_INT4 = -8, 7
BLOCK = 32
# The shares of a weight's range that are tried. A narrower one clips a few numbers and rounds the rest more finely.
CLIPPINGS = (1.0, 0.93, 0.86, 0.79)
# For int4 also a wider one, which suits a block that reaches far on both sides.
BLOCK_CLIPPINGS = (1.14, 1.07, *CLIPPINGS)
SMALLEST_SCALE = 1e-30
# As a share of the inputs' mean energy. It keeps the fit from trusting directions that calibration hardly saw.
DAMPING = 0.1
ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class Grid:
    """The numbers that can be stored: code * scale. The scales have a row for each block of inputs."""

    scales: Tensor
    block: int
    lowest: int
    highest: int

    def encode(self, weight: Tensor) -> Tensor:
        return (weight / self._for_each_row(len(weight))).round_().clamp_(self.lowest, self.highest).to(torch.int8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes * self._for_each_row(len(codes))

    def _for_each_row(self, rows: int) -> Tensor:
        return self.scales if len(self.scales) == 1 else self.scales.repeat_interleave(self.block, 0)[:rows]


def channel_grid(weight: Tensor, largest: int, *, may_clip: bool = False, least_scale: Tensor | None = None) -> Grid:
    scales = (weight.abs().amax(0, keepdim=True) / largest).clamp_min(SMALLEST_SCALE)
    grids = []
    for share in CLIPPINGS if may_clip else CLIPPINGS[:1]:
        own = scales * share if least_scale is None else torch.maximum(scales * share, least_scale)
        grids.append(Grid(own, len(weight), -largest, largest))
    return _closest(weight, grids)


def block_grid(weight: Tensor, energies: Tensor | None = None) -> Grid:
    """A block's scale has the sign that sends its largest number to -8. Zero points would slow the kernel by a tenth.

    `energies` says how much an error in each row matters.
    """
    blocks = _in_blocks(weight, BLOCK)
    peaks = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))[:, 0]
    scales = torch.where(peaks.abs() > SMALLEST_SCALE, peaks, SMALLEST_SCALE) / LOWEST_INT4
    grids = [Grid(scales * share, BLOCK, LOWEST_INT4, LARGEST_INT4) for share in BLOCK_CLIPPINGS]
    return _closest(weight, grids, energies)


def _in_blocks(matrix: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % block)).reshape(-1, block, matrix.shape[1])


def _closest(weight: Tensor, grids: list[Grid], energies: Tensor | None = None) -> Grid:
    """For each block of each channel, the scale of the grid that rounds it best."""
    if len(grids) == 1:
        return grids[0]
    errors = []
    for grid in grids:
        squares = (grid.decode(grid.encode(weight)) - weight).square_()
        errors.append(_in_blocks(squares if energies is None else squares * energies[:, None], grid.block).sum(1))
    best = torch.stack(errors).min(0, keepdim=True).indices
    return dataclasses.replace(grids[0], scales=torch.stack([grid.scales for grid in grids]).gather(0, best)[0])


def encode_for(inputs: Tensor, weight: Tensor, grid: Grid) -> Tensor:
    """Round row by row, and let later rows make up for the error on these inputs (GPTQ, Frantar et al. 2022).

    The rows with the loudest inputs go first, while there are most others to make up for them.
    """
    order = inputs.square().sum(0).argsort(descending=True, stable=True)
    energy = inputs[:, order].t() @ inputs[:, order]
    energy /= energy.diagonal().mean().clamp_min(SMALLEST_SCALE)
    energy.diagonal().add_(DAMPING)
    # The upper Cholesky factor of the inverse, from one factorization of the matrix with its axes reversed.
    factor, has_failed = torch.linalg.cholesky_ex(energy.flip(0, 1))
    if has_failed:
        return grid.encode(weight)
    spread = torch.linalg.solve_triangular(factor.flip(0, 1), torch.eye(len(energy)), upper=True)
    spread = spread / spread.diagonal()[:, None]
    remaining, codes = weight[order].contiguous(), torch.empty(weight.shape, dtype=torch.int8)
    for start in range(0, len(weight), ROWS_AT_ONCE):
        end = min(start + ROWS_AT_ONCE, len(weight))
        for step, row in enumerate(order[start:end].tolist(), start):
            scale = grid.scales[row // grid.block]
            codes[row] = code = (remaining[step] / scale).round_().clamp_(grid.lowest, grid.highest)
            remaining[step] -= code * scale  # now its error
            remaining[step + 1 : end].addr_(spread[step, step + 1 : end], remaining[step], alpha=-1)
        remaining[end:].addmm_(spread[start:end, end:].t(), remaining[start:end], alpha=-1)
    return codes
