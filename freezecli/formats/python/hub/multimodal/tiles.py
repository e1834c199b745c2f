"""How LLaVA-NeXT and its kin lay a picture's tiles out, as operations on its size in place of Python's branches.

The arithmetic is in float64, as Python's is, so that each rounds as the image processor did.
"""

import contextlib
import math
import types
from collections.abc import Iterator, Sequence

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


REPLACEMENTS = {
    "get_anyres_image_grid_shape": _grid_shape,
    "image_size_to_num_patches": _count,
    "unpad_image": _unpadded,
}


@contextlib.contextmanager
def without_branches(model: nn.Module) -> Iterator[None]:
    replacements: dict[str, object] = dict(REPLACEMENTS)
    if any(REPLACEMENTS.keys() <= vars(code).keys() for code in patching.code_of(model)):
        # All that such code then asks of numpy is the product of a shape, which would fix that shape.
        replacements["np"] = types.SimpleNamespace(prod=math.prod)
    with patching.replacing(model, replacements):
        yield
