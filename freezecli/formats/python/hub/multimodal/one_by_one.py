"""A vision part that takes one picture at a time, of any size.

Some models go through the pictures in Python, and crop or resample each by the sizes in a table such as `image_sizes`.
For one picture, the loop goes away. The sizes that are read from the table stay free. Where the code asks a question
about them, it gets the example's answer, and the file checks that answer when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode
from transformers import vision_utils

from freezecli.core.model import Sample
from freezecli.formats.python.hub import patching
from freezecli.formats.python.hub.multimodal import tiles
from freezecli.formats.python.hub.multimodal.any_number import export_knowing_sizes
from freezecli.formats.python.recording.assertions import require
from freezecli.formats.python.recording.numbers import symbolic_builtins

MOST_SIZES_OF_A_PICTURE = 3


def table_of_sizes(pictures: Sample) -> str | None:
    """The name of the input that has a row for each picture: its height and width, or a mask of its tiles."""
    for name, value in pictures.items():
        if value.dim() != 2 or value.is_floating_point():
            continue
        if name.endswith("_mask") or 2 <= value.shape[1] <= MOST_SIZES_OF_A_PICTURE:
            return name
    return None


def one_by_one(pictures: Sample) -> list[Sample]:
    """Each input has a row for each picture, or else their patches in turn along its first or last axis."""
    table = pictures[str(table_of_sizes(pictures))]
    patches = table.prod(1)
    total = int(patches.sum())
    pieces = {}
    for name, value in pictures.items():
        if len(value) == len(table):
            pieces[name] = value.split(1)
            continue
        axis = 0 if len(value) == total else value.dim() - 1
        pieces[name] = value.split((patches * (value.shape[axis] // total)).tolist(), axis)
    return [{name: pieces[name][number].contiguous() for name in pictures} for number in range(len(table))]


def export_for_one(module: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], shapes: Any) -> ExportedProgram:
    forward = module.forward
    code = [each for each in (*patching.code_of(module), vision_utils) if not each.__name__.startswith("torch.")]

    def with_free_sizes(**picture: Tensor) -> Any:
        with (
            symbolic_builtins(map(vars, code)),
            tiles.without_branches(module),
            patching.replacing(module, {"get_vision_frame_lengths": _one_frame}),
            _WithFreeScales(),
        ):
            return forward(**picture)

    module.forward = with_free_sizes
    return export_knowing_sizes(module, args, inputs, shapes)


def _one_frame(grid_thw: Tensor, kwargs: Any = None) -> list[float]:
    require(grid_thw[0, 0] == 1, "the picture has one frame")
    return [(grid_thw[0, 1] * grid_thw[0, 2]).item()]


class _WithFreeScales(TorchFunctionMode):
    """torch's operators for resampling take only constant scales, so a scale that follows a size would fix it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        scales = kwargs.get("scale_factor")
        is_free = isinstance(scales, tuple) and any(isinstance(scale, torch.SymFloat) for scale in scales)
        is_plain = not any(kwargs.get(name) for name in ("align_corners", "antialias", "recompute_scale_factor"))
        if func is nn.functional.interpolate and is_free and is_plain and kwargs["mode"] in ("bilinear", "bicubic"):
            return _scaled(args[0], kwargs["scale_factor"], kwargs["mode"])
        return func(*args, **kwargs)


def _scaled(planes: Tensor, scales: Sequence[float], mode: str) -> Tensor:
    centres = []
    for side, scale in zip(planes.shape[2:], scales, strict=True):
        extent = torch.scalar_tensor(scale, dtype=torch.float64, device=planes.device) * side
        numbers = torch.arange(extent.long().item(), device=planes.device)
        centres.append(((2 * numbers + 1) / extent - 1).to(planes.dtype))
    rows, columns = torch.meshgrid(*centres, indexing="ij")
    grid = torch.stack([columns, rows], -1).expand(planes.shape[0], -1, -1, -1)
    return nn.functional.grid_sample(planes, grid, mode, "border", align_corners=False)
