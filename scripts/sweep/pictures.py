"""A prompt with a picture, for a model that has no processor."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def prompt_with_picture(model: Any) -> dict[str, Any]:
    """The first layout of pixels that the model takes, and a place in the text for each of its features."""
    accepted = inspect.signature(model.forward).parameters
    for layout in _layouts(model.config):
        pictures = {name: value for name, value in layout.items() if name in accepted}
        with contextlib.suppress(Exception):  # whatever a model raises on pixels of another layout
            return _prompt(model, pictures)
    raise ValueError("no layout of pixels is known that it takes")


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
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        prompt["mm_token_type_ids"] = (ids == token).long()
    model(**prompt, **({"decoder_input_ids": ids[:, :1]} if config.is_encoder_decoder else {}))
    return prompt


def _layouts(config: Any) -> Iterator[dict[str, Any]]:
    vision = getattr(config, "vision_config", config)
    side = _number(getattr(vision, "image_size", None), 32)
    patch = _number(getattr(vision, "patch_size", None), 8)
    frames = getattr(vision, "temporal_patch_size", 1)
    chance = torch.Generator().manual_seed(1)
    sizes = {"image_sizes": torch.tensor([[side, side]]), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    for shape in (
        (1, 3, side, side),
        (1, 1, 3, side, side),
        (1, 2, 3, side, side),
        (16, 3 * frames * patch * patch),
        (16, 3, patch, patch),
    ):
        yield {"pixel_values": torch.randn(shape, generator=chance), **sizes}


def _number(size: object, default: int) -> int:
    if isinstance(size, list | tuple):
        return int(size[0])
    return size if isinstance(size, int) else default
