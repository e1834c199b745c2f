"""Kernels that trust their operands' values, and the checks that they leave out. A made-up value could crash them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Operator

# A call's arguments by name.
Arguments = dict[str, Any]
# torchvision keeps four places and four weights for each point that it samples in a region.
BYTES_PER_SAMPLE = 32


def trusts_operands(operator: Operator) -> bool:
    return _full_name(operator) in _CHECKS


def check_operands(operator: Operator, arguments: Arguments, most_bytes: int) -> None:
    """Raise if the kernel would read beyond a tensor, or take more than `most_bytes` for its own use."""
    name = _full_name(operator)
    _CHECKS[name](arguments)
    if name.endswith("roi_align") and arguments["sampling_ratio"] <= 0:
        # It then samples every pixel that a region covers, also those outside the image.
        regions = arguments["rois"].double() * arguments["spatial_scale"]
        samples = (regions[:, 3:] - regions[:, 1:3]).abs().clamp(min=1).prod(1)
        if not bool((samples * BYTES_PER_SAMPLE <= most_bytes).all()):
            raise OverflowError("the regions are much larger than the image")


def check_indices(name: str, arguments: Arguments) -> None:
    """On a GPU an index out of range trips an assertion, after which no kernel runs in this process."""
    if name == "embedding":
        _check_range(arguments["indices"], 0, len(arguments["weight"]))
    elif isinstance(arguments.get("index"), Tensor) and "dim" in arguments and arguments["self"].dim():
        _check_range(arguments["index"], 0, arguments["self"].size(arguments["dim"]))
    elif name in ("index", "index_put"):
        for index, size in zip(arguments["indices"], arguments["self"].shape, strict=False):
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                break
            if index is not None:
                _check_range(index, -size, size)


def _full_name(operator: Operator) -> str:
    """With its library, since another's operator of the same name may take other arguments."""
    return str(operator.name()).partition(".")[0]


def _check_segments(arguments: Arguments) -> None:
    """The kernel trusts its offsets, and its lengths if it is told to."""
    data, axis = arguments["data"], arguments.get("axis", 0)
    offsets = arguments.get("offsets")
    bounds = arguments["lengths"].cumsum(-1) if offsets is None else offsets
    _check_range(bounds, 0, data.size(axis) + 1)
    if bounds.shape[:-1] != data.shape[:axis] or bool((bounds.diff() < 0).any()):
        raise IndexError("the segments do not fit the data")


def _check_labels(arguments: Arguments) -> None:
    """Padding is never read, and often holds no class."""
    labels = arguments["targets"]
    lengths = torch.as_tensor(arguments["target_lengths"], device=labels.device)
    ends = lengths.sum() if labels.dim() == 1 else lengths.reshape(-1, 1)
    is_read = torch.arange(labels.shape[-1], device=labels.device) < ends
    _check_range(labels[is_read], 0, arguments["log_probs"].shape[-1])


def _check_owners(arguments: Arguments) -> None:
    """A region starts with the number of its image."""
    _check_range(arguments["rois"][:, 0].trunc().nan_to_num(-1), 0, len(arguments["input"]))


def _check_range(index: Tensor, start: int, stop: int) -> None:
    if bool(((index < start) | (index >= stop)).any()):
        raise IndexError("index out of range")


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    "aten::segment_reduce": _check_segments,
    "aten::_ctc_loss": _check_labels,
    **{f"torchvision::{name}": _check_owners for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")},
}
