"""How LLaVA-NeXT and its kin lay a picture's tiles out, as operations on its size in place of Python's branches.

The arithmetic is in float64, as Python's is, so that each rounds as the image processor did.
"""

import contextlib
import math
import types
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from freezecli.formats.python.hub import patching

Canvases = Sequence[Sequence[int]]


def _tiles_by_axis(image_size: Tensor, grid_pinpoints: Canvases, patch_size: int) -> Tensor:
    """The canvas that keeps the most of the picture's pixels, and of those the first that wastes the fewest."""
    canvases = torch.tensor(grid_pinpoints, device=image_size.device)
    size = image_size.double()
    scale = (canvases.double() / size).amin(1, keepdim=True)
    scaled = (size * scale).long()
    kept = torch.minimum(scaled[:, 0] * scaled[:, 1], image_size[0] * image_size[1])
    wasted = canvases[:, 0] * canvases[:, 1] - kept
    best = torch.where(kept == kept.amax(), wasted, wasted.amax() + 1).argmin(0, keepdim=True)
    return canvases.index_select(0, best)[0] // patch_size


def _grid_shape(image_size: Tensor, grid_pinpoints: Canvases, patch_size: int) -> tuple[int, int]:
    rows, columns = _tiles_by_axis(image_size, grid_pinpoints, patch_size).tolist()
    return rows, columns


def _count(image_size: Tensor, grid_pinpoints: Canvases, patch_size: int) -> int:
    """One more shows the whole picture."""
    rows, columns = _grid_shape(image_size, grid_pinpoints, patch_size)
    return rows * columns + 1


def _unpadded(tensor: Tensor, original_size: Tensor) -> Tensor:
    """Along one of the axes there is no padding, so both can be treated alike."""
    canvas = torch.stack([original_size.new_full((), side) for side in tensor.shape[1:]])
    # The original rounds to seven digits before it truncates, which is exact division.
    filled = torch.minimum(canvas, original_size * canvas.flip(0) // original_size.flip(0))
    top, left = ((canvas - filled) // 2).tolist()
    rows = torch.arange(tensor.shape[1] - 2 * top, device=tensor.device) + top
    columns = torch.arange(tensor.shape[2] - 2 * left, device=tensor.device) + left
    return tensor.index_select(1, rows).index_select(2, columns)


class _Excess:
    """The factor by which LLaVA-OneVision shrinks a picture of many tiles. Here it always does, if only by 1."""

    def __init__(self, square: float) -> None:
        self._factor = torch.scalar_tensor(square, dtype=torch.float64).sqrt()

    def __gt__(self, limit: float) -> bool:
        self._factor = torch.where(self._factor > limit, self._factor, 1)
        return True

    def __rfloordiv__(self, side: int) -> float:
        return (self._factor.new_full((), side) // self._factor).long().item()


REPLACEMENTS: dict[str, Any] = {
    "get_anyres_image_grid_shape": _grid_shape,
    "image_size_to_num_patches": _count,
    "unpad_image": _unpadded,
}
# All that the same code asks of these libraries. numpy would fix the shape that it multiplies.
LIBRARIES: dict[str, Any] = {"np": types.SimpleNamespace(prod=math.prod), "math": types.SimpleNamespace(sqrt=_Excess)}


@contextlib.contextmanager
def without_branches(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as patched:
        for code in patching.code_of(model):
            if REPLACEMENTS.keys() <= vars(code).keys():
                patched.enter_context(mock.patch.multiple(code, create=True, **REPLACEMENTS, **LIBRARIES))
        yield
