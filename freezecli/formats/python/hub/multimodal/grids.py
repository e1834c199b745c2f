"""What transformers works out in loops over a grid's rows, as operations on all patches at once.

A grid has a row for each picture: its frames, and its height and width in patches. Patches come block by block, where
a block is the square of them that merges into one token.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freezecli.formats.python.recording.assertions import require

ORIGINALS = "transformers.vision_utils"


def owners(lengths: Tensor, total: int) -> Tensor:
    """For each of `total` items, the number of the piece that it lies in. A piece may be empty."""
    places = torch.arange(total, device=lengths.device)
    return (places[:, None] >= lengths.long().cumsum(0)).sum(1)


@dataclass(frozen=True)
class _Places:
    """Where each item lies in its picture."""

    frame: Tensor
    # Its number within the frame.
    within: Tensor
    height: Tensor
    width: Tensor

    @classmethod
    def of(cls, grid: Tensor) -> "_Places":
        total = _count_patches(grid)
        counts = grid[:, 0] * grid[:, 1] * grid[:, 2]
        owner = owners(counts, total)
        starts = counts.cumsum(0) - counts
        number = torch.arange(total, device=grid.device) - starts[owner]
        height = grid[:, 1][owner]
        width = grid[:, 2][owner]
        return cls(number // (height * width), number % (height * width), height, width)


def _check_blocks(grid: Tensor, merge: int) -> None:
    is_whole = (grid[:, 1:] % merge == 0).all() & (grid > 0).all()
    require(is_whole, "each picture of the grid is made of whole blocks")


def _count_patches(grid: Tensor) -> int:
    return (grid[:, 0] * grid[:, 1] * grid[:, 2]).sum().item()  # type: ignore[return-value]


def _position_ids(
    grid_thw: Tensor, spatial_merge_size: int, include_temporal: bool = False, kwargs: Any = None
) -> Tensor:
    merge = spatial_merge_size
    _check_blocks(grid_thw, merge)
    places = _Places.of(grid_thw)
    block = places.within // (merge * merge)
    blocks_in_a_row = places.width // merge
    row = block // blocks_in_a_row * merge + places.within // merge % merge
    column = block % blocks_in_a_row * merge + places.within % merge
    if include_temporal:
        return torch.stack([places.frame, row, column], -1)
    return torch.stack([row, column], -1)


def _window_index(
    grid_thw: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, kwargs: Any = None
) -> tuple[Tensor, Tensor]:
    """The blocks window by window, and where the windows begin."""
    merge = spatial_merge_size
    side = window_size // merge // patch_size
    places = _Places.of(torch.cat([grid_thw[:, :1], grid_thw[:, 1:] // merge], 1))
    blocks = places.within.shape[0]
    row = places.within // places.width
    column = places.within % places.width
    top = row - row % side
    left = column - column % side
    frame_start = torch.arange(blocks, device=grid_thw.device) - places.within
    window_start = frame_start + top * places.width + left * (places.height - top).clamp_max(side)
    rank = window_start + (row - top) * (places.width - left).clamp_max(side) + column - left
    order = rank.argsort()
    starts = (rank == window_start)[order].nonzero()[:, 0] * (merge * merge)
    return order, torch.cat([starts, starts.new_full((1,), blocks * merge * merge)]).int()


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "get_vision_position_ids": _position_ids,
    "get_vision_window_index": _window_index,
}
