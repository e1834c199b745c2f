"""A prompt with a picture, for a model that has no processor."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from freezecli.base.errors import cause_of

TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


def prompt_with_picture(model: Any) -> dict[str, Any]:
    """The first layout of pixels that the model takes, and a place in the text for each of its features."""
    accepted = inspect.signature(model.forward).parameters
    causes = []
    for layout in _layouts(model.config):
        pictures = {name: value for name, value in layout.items() if name in accepted}
        try:
            return _prompt(model, pictures)
        except Exception as error:  # whatever a model raises on pixels of another layout
            causes.append(cause_of(error)[:90])
    raise ValueError(f"it takes no known layout of pixels: {'; '.join(dict.fromkeys(causes))}")


def _prompt(model: Any, pictures: dict[str, Any]) -> dict[str, Any]:
    config = model.config
    token = getattr(config, "image_token_id", None)
    places = []
    if token is not None:
        features = model.base_model.get_image_features(**pictures).pooler_output
        if not isinstance(features, Tensor):
            features = torch.cat(list(features))
        places = [token] * (features.numel() // features.shape[-1])
    ids = torch.tensor([[20, getattr(config, "vision_start_token_id", 21), *places, 22, 23, 24]])
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pictures}
    for name in TYPE_INPUTS:
        if token is not None and name in inspect.signature(model.forward).parameters:
            prompt[name] = (ids == token).long()
    model(**prompt, **({"decoder_input_ids": ids[:, :1]} if config.is_encoder_decoder else {}))
    return prompt


def _layouts(config: Any) -> Iterator[dict[str, Any]]:
    vision = getattr(config, "vision_config", config)
    side = _number(getattr(vision, "image_size", None), 32)
    patch = _number(getattr(vision, "patch_size", None), 8)
    frames = getattr(vision, "temporal_patch_size", None) or getattr(vision, "patch_temporal", 1)
    chance = torch.Generator().manual_seed(1)
    grid = {"image_grid_thw": torch.tensor([[1, 4, 6]]), "image_merge_sizes": torch.tensor([2])}
    for shape in (
        (1, 3, side, side),
        (1, 1, 3, side, side),
        (1, 2, 3, side, side),
        (24, 3 * frames * patch * patch),
        (24, 3, patch, patch),
    ):
        layout = {"pixel_values": torch.randn(shape, generator=chance), **grid}
        if len(shape) == 5:
            layout["pixel_attention_mask"] = torch.ones(*shape[:2], side, side, dtype=torch.bool)
        yield layout
        yield layout | {"image_sizes": torch.tensor([[side, side]])}


def _number(size: object, default: int) -> int:
    if isinstance(size, list | tuple):
        return int(size[0])
    return size if isinstance(size, int) else default
