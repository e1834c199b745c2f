"""The checks that kernels leave out. Each raises IndexError or OverflowError where the kernel must not run."""

import torch
from torch import Tensor

from freezecli.verify.watching.operands import Arguments

# torchvision keeps four places and four weights for each point that it samples in a region.
BYTES_PER_SAMPLE = 32


def segments(arguments: Arguments, most_bytes: int) -> None:
    """Check that the segments lie in the data. The kernel trusts its offsets, and its lengths if it is told to."""
    data = arguments["data"]
    axis = arguments.get("axis", 0)
    bounds = arguments.get("offsets")
    if bounds is None:
        bounds = arguments["lengths"].cumsum(-1)
    _check_range(bounds, 0, data.size(axis) + 1)
    if bounds.shape[:-1] != data.shape[:axis] or bool((bounds.diff() < 0).any()):
        raise IndexError("the segments do not fit the data")


def labels(arguments: Arguments, most_bytes: int) -> None:
    """Check that each label is a class. Padding is never read, and often holds none."""
    targets = arguments["targets"]
    lengths = torch.as_tensor(arguments["target_lengths"], device=targets.device)
    ends = lengths.reshape(-1, 1)
    if targets.dim() == 1:
        ends = lengths.sum()
    is_read = torch.arange(targets.shape[-1], device=targets.device) < ends
    _check_range(targets[is_read], 0, arguments["log_probs"].shape[-1])


def regions(arguments: Arguments, most_bytes: int) -> None:
    """Check that each region starts with the number of an image."""
    _check_places(arguments["rois"])
    _check_range(arguments["rois"][:, 0].trunc(), 0, len(arguments["input"]))


def offsets(arguments: Arguments, most_bytes: int) -> None:
    _check_places(arguments["offset"])


def sampled_regions(arguments: Arguments, most_bytes: int) -> None:
    """Check also the regions' sizes. Without a ratio, the kernel samples every pixel, even outside the image."""
    regions(arguments, most_bytes)
    if arguments["sampling_ratio"] > 0:
        return
    scaled = arguments["rois"].double() * arguments["spatial_scale"]
    samples = (scaled[:, 3:] - scaled[:, 1:3]).abs().clamp(min=1).prod(1)
    if not bool((samples * BYTES_PER_SAMPLE <= most_bytes).all()):
        raise OverflowError("the regions are much larger than the image")


def indices_on_gpu(name: str, arguments: Arguments) -> None:
    """Check any operator's indices. On a GPU a bad one trips an assertion, after which no kernel runs any more."""
    indexed = arguments.get("self")
    if name == "embedding":
        _check_range(arguments["indices"], 0, len(arguments["weight"]))
    elif not isinstance(indexed, Tensor):
        return
    elif isinstance(arguments.get("index"), Tensor) and "dim" in arguments and indexed.dim():
        _check_range(arguments["index"], 0, indexed.size(int(arguments["dim"])))
    elif name in ("index", "index_put"):
        for index, size in zip(arguments["indices"], indexed.shape, strict=False):
            if index is None:
                continue
            if index.dtype in (torch.bool, torch.uint8):
                break
            _check_range(index, -size, size)


def _check_range(index: Tensor, start: int, stop: int) -> None:
    if bool(((index < start) | (index >= stop)).any()):
        raise IndexError("index out of range")


def _check_places(coordinates: Tensor) -> None:
    """NaN passes a kernel's test for lying outside the image, and then becomes a wild index."""
    if bool(coordinates.isnan().any()):
        raise IndexError("a place to sample is NaN")
