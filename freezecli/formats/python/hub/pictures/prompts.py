"""Prompts with pictures in them, made by the model's processor as far as it has one."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy
import numpy.typing
import torch
import transformers
from torch import Tensor

from freezecli.base.errors import UnsupportedError, cause_of, is_out_of_memory
from freezecli.core.examples import Text
from freezecli.core.model import Sample
from freezecli.formats.python.hub import preprocessors
from freezecli.formats.python.hub.examples import PICTURE_SIDE, blotches
from freezecli.formats.python.hub.hub_model import HubModel
from freezecli.formats.python.hub.pictures.splitting import TYPE_INPUTS, picture_inputs_of, vision_forward

# Height, width and channels, as bytes.
Picture = numpy.typing.NDArray[numpy.uint8]
# The pictures of each row of a batch.
Rows = Sequence[Sequence[Picture]]
# For the image processor.
Options = dict[str, bool]
MOST_TOKENS = 48
# Made-up pictures for a model without a processor have one block of patches for so many pixels along each side.
PIXELS_OF_A_BLOCK = 112


def made_up_picture(height: int, width: int) -> Picture:
    return (255 * blotches(1, 3, (height, width))[0]).byte().permute(1, 2, 0).numpy()


class Prompts:
    def __init__(self, hub: HubModel) -> None:
        self._hub = hub
        self._model = hub.model
        self._picture_inputs = picture_inputs_of(hub.model)
        self.warnings: list[str] = []
        self.image_processor = preprocessors.find_image_processor(hub.checkpoint, hub.model.config)
        self._processor = self._find_processor()
        self._layout = None if self.image_processor else self._find_layout()

    @property
    def origin(self) -> str:
        return "from its processor" if self._processor else "made up"

    def of(self, texts: Sequence[str], rows: Rows, *, is_brief: bool = False) -> Sample:
        """Padded on the left. With `is_brief`, a processor that can cut pictures into tiles does not."""
        options = {}
        if is_brief and getattr(self.image_processor, "do_image_splitting", False):
            options["do_image_splitting"] = False
        if self._processor and any(rows):
            made = _from_processor(self._processor, texts, rows, options)
        else:
            made = self._assembled(texts, rows, options)
        accepted = self._hub.examples.accepted | set(self._picture_inputs)
        tensors = {name: value for name, value in made.items() if name in accepted and isinstance(value, Tensor)}
        return {"input_ids": tensors["input_ids"], "attention_mask": tensors["attention_mask"]} | tensors

    def _find_processor(self) -> Any:
        if self.image_processor is None or self._hub.examples.tokenizer is None:
            return None
        try:
            processor = self._hub.checkpoint.load(transformers.AutoProcessor)
            picture = made_up_picture(PICTURE_SIDE, PICTURE_SIDE)
            _from_processor(processor, ["a", "a b"], [[picture], [picture]], {})
        except Exception as error:  # it may need torchvision for videos, or lack settings that older releases had not
            if is_out_of_memory(error):
                raise
            cause = cause_of(error).partition(". ")[0]
            self.warnings.append(f"prompts were put together without the model's processor, which fails: {cause}")
            return None
        return processor

    def _assembled(self, texts: Sequence[str], rows: Rows, options: Options) -> Sample:
        """A word, a place for each feature of each picture, and the rest of the text."""
        examples = self._hub.examples
        token = self._model.config.image_token_id
        lines = []
        for text, pictures in zip(texts, rows, strict=True):
            first, *rest = examples.row_of(Text(text), MOST_TOKENS)["input_ids"]
            ids = [first]
            for picture in pictures:
                ids += [token] * self._count_features(self._pixels([[picture]], options)) + [first]
            ids += rest
            lines.append({"input_ids": ids, "attention_mask": [1] * len(ids)})
        sample = examples.padded(lines, "left")
        for name in TYPE_INPUTS:
            sample[name] = (sample["input_ids"] == token).long()
        if any(rows):
            sample |= self._pixels(rows, options)
        return sample

    def _count_features(self, pixels: Sample) -> int:
        given = {name: value for name, value in pixels.items() if name in self._picture_inputs}
        return len(vision_forward(self._model)(**given)["image_features"])

    def _pixels(self, rows: Rows, options: Options) -> Sample:
        if self._layout:
            return self._layout(rows)
        return dict(self.image_processor([list(pictures) for pictures in rows], return_tensors="pt", **options))

    def _find_layout(self) -> Callable[[Rows], Sample]:
        """The first that the model takes."""
        problems = []
        for layout in _layouts(self._model):
            try:
                self._count_features(layout([[made_up_picture(PICTURE_SIDE, PICTURE_SIDE)]]))
            except Exception as error:  # whatever a model raises on pixels of another layout
                if is_out_of_memory(error):
                    raise
                problems.append(cause_of(error))
            else:
                return layout
        name = self._hub.checkpoint.name
        message = f"{name} has no image processor, and rejects pictures of the usual layouts: {problems[0]}"
        raise UnsupportedError(message, "Save its processor in its folder.")


def _from_processor(processor: Any, texts: Sequence[str], rows: Rows, options: Options) -> Any:
    prompts = []
    for text, pictures in zip(texts, rows, strict=True):
        if processor.chat_template:
            content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
            chat = [{"role": "user", "content": content}]
            prompts.append(processor.apply_chat_template(chat, add_generation_prompt=True))
        else:
            marker = getattr(processor, "boi_token", None) or processor.image_token
            prompts.append(f"{marker} " * len(pictures) + text)
    images = [list(pictures) for pictures in rows]
    return processor(text=prompts, images=images, padding=True, padding_side="left", return_tensors="pt", **options)


def _layouts(model: Any) -> Iterator[Callable[[Rows], Sample]]:
    vision = getattr(model.config, "vision_config", None) or model.config
    parameters = inspect.signature(model.base_model.get_image_features).parameters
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

    if "image_grid_thw" in parameters:
        frames = _size(vision, "temporal_patch_size", _size(vision, "patch_temporal", 1))
        yield functools.partial(packed, (3 * frames * patch * patch,))
        yield functools.partial(packed, (3, patch, patch))
    else:
        yield stacked
        yield by_row
        yield with_sizes


def _size(config: Any, name: str, default: int) -> int:
    size = getattr(config, name, None) or default
    return int(size[0] if isinstance(size, list | tuple) else size)
