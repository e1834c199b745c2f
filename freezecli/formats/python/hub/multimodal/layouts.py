"""Made-up inputs for a tower whose model has no processor, in each of the usual layouts."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy.typing
import torch

from freezecli.core.model import Sample
from freezecli.formats.python.hub.examples import PICTURE_SIDE, blotches
from freezecli.formats.python.hub.multimodal.towers import VISION

# A picture as bytes, by height, width and channel, or a sound's samples.
Item = numpy.typing.NDArray[Any]
# The items in each row of a batch.
Rows = Sequence[Sequence[Item]]
Layout = Callable[[Rows], Sample]
# There is one block of patches for so many pixels along each side.
PIXELS_OF_A_BLOCK = 112
SAMPLES_OF_A_FRAME = 320


def picture_layouts(model: Any) -> Iterator[Layout]:
    vision = getattr(model.config, "vision_config", None) or model.config
    parameters = VISION.inputs_of(model)
    side = _size(vision, "image_size", PICTURE_SIDE)
    patch = _size(vision, "patch_size", 14)

    def stacked(rows: Rows) -> Sample:
        pixels = 4 * blotches(sum(map(len, rows)), 3, side) - 2
        return {"pixel_values": pixels}

    def with_sizes(rows: Rows) -> Sample:
        return stacked(rows) | {"image_sizes": torch.full((sum(map(len, rows)), 2), side)}

    def by_row(rows: Rows) -> Sample:
        pixels = stacked(rows)["pixel_values"].unflatten(0, (len(rows), -1))
        return {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, :, 0], dtype=torch.bool)}

    def packed(patch_shape: tuple[int, ...], rows: Rows) -> Sample:
        merge = _size(vision, "spatial_merge_size", 2)
        blocks = [[size // PIXELS_OF_A_BLOCK for size in picture.shape[:2]] for row in rows for picture in row]
        grid = torch.nn.functional.pad(merge * torch.tensor(blocks), (1, 0), value=1)
        pixels = torch.randn(int(grid.prod(1).sum()), *patch_shape, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": pixels, "image_grid_thw": grid, "image_merge_sizes": torch.full((len(grid),), merge)}

    def in_patches(rows: Rows) -> Sample:
        pixels = torch.nn.functional.unfold(stacked(rows)["pixel_values"], patch, stride=patch)
        return {"pixel_values": pixels.transpose(1, 2).flatten(0, 1)}

    if "image_grid_thw" in parameters:
        frames = _size(vision, "temporal_patch_size", _size(vision, "patch_temporal", 1))
        yield functools.partial(packed, (3 * frames * patch * patch,))
        yield functools.partial(packed, (3, patch, patch))
    else:
        yield stacked
        yield by_row
        yield with_sizes
        yield in_patches


def sound_layouts(model: Any) -> Iterator[Layout]:
    config = model.config
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config
    bins = _size(audio, "num_mel_bins", _size(audio, "input_dim", _size(audio, "n_mel_bins", 80)))

    def noise(name: str, shape: Callable[[int], tuple[int, ...]], rows: Rows) -> Sample:
        lengths = [len(sound) for row in rows for sound in row]
        return {name: torch.randn(len(lengths), *shape(max(lengths)), generator=torch.Generator().manual_seed(0)) / 2}

    def codes(rows: Rows) -> Sample:
        levels = noise("levels", lambda samples: (samples // SAMPLES_OF_A_FRAME, bins), rows)["levels"].sigmoid()
        return {"audio_input_ids": (levels * audio.mel_vocab_size).long()}

    frames = 2 * _size(audio, "max_source_positions", 1500)
    yield functools.partial(noise, "input_features", lambda _: (bins, frames))
    yield functools.partial(noise, "input_features", lambda samples: (samples // SAMPLES_OF_A_FRAME, bins))
    yield functools.partial(noise, "input_values", lambda samples: (samples,))
    yield codes


def _size(config: Any, name: str, default: int) -> int:
    size = getattr(config, name, None) or default
    return int(size[0] if isinstance(size, list | tuple) else size)
