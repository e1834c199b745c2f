"""The `forward` of each part, made from the methods that transformers gives all such models."""

import contextlib
import functools
import inspect
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from freezecli.formats.python.hub import caching
from freezecli.formats.python.recording.assertions import require

# Inputs that tell a picture's tokens from the text's.
TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


def has_vision_part(model: Any) -> bool:
    has_places = getattr(model.config, "image_token_id", None) is not None
    has_tower = getattr(model.config, "vision_config", True) is not None
    return has_places and has_tower and hasattr(model.base_model, "get_image_features")


def picture_inputs_of(model: Any) -> list[str]:
    return list(inspect.signature(model.base_model.get_image_features).parameters)


def vision_forward(model: Any) -> caching.Forward:
    """A row for each token. Features that are added to the first layers' results lie beside those for the input."""

    def see(**pictures: Tensor) -> dict[str, Tensor]:
        results = model.base_model.get_image_features(**pictures, return_dict=True)
        levels = [results.pooler_output, *(getattr(results, "deepstack_features", None) or ())]
        return {"image_features": _joined(list(map(_in_rows, levels)), 1)}

    return see


def _in_rows(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return _joined([piece.flatten(0, -2) for piece in features], 0)


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def embedding_forward(model: Any) -> caching.Forward:
    """Without any features, a picture's token is a word like any other, as it is when the model generates one."""
    token = model.config.image_token_id
    table = model.get_input_embeddings()

    def embed(input_ids: Tensor, image_features: Tensor) -> dict[str, Tensor]:
        is_place = input_ids == token
        if token >= table.num_embeddings:
            input_ids = input_ids.masked_fill(is_place, 0)
        words = table(input_ids)
        if further_width := image_features.shape[1] - words.shape[2]:
            words = torch.nn.functional.pad(words, (0, further_width))
        count = input_ids.new_full((), image_features.shape[0])
        is_place = is_place & (count > 0)
        require(is_place.sum() == count, "image_features has a row for each of the pictures' tokens")
        numbers = is_place.flatten().cumsum(0).view_as(is_place) * is_place
        rows = torch.cat([image_features.new_zeros(1, image_features.shape[1]), image_features])
        return {"inputs_embeds": torch.where(is_place[..., None], torch.nn.functional.embedding(numbers, rows), words)}

    return embed


def decoder_forward(model: Any) -> caching.Forward:
    step = caching.decoder_forward(model)
    width = model.get_input_embeddings().embedding_dim

    def decode(inputs_embeds: Tensor, **inputs: Any) -> dict[str, Tensor]:
        with contextlib.ExitStack() as changes:
            if not inputs.keys().isdisjoint(TYPE_INPUTS):
                # Some models heed the tokens' types only while they have no cache, and one file serves every call.
                changes.enter_context(mock.patch.object(transformers.Cache, "is_initialized", False))
            if inputs_embeds.shape[2] > width:
                inputs_embeds, *further = inputs_embeds.split(width, 2)
                for layer, features in zip(model.get_decoder().layers, further, strict=False):
                    changes.enter_context(layer.register_forward_hook(functools.partial(_with_added, features)))
            return step(inputs_embeds=inputs_embeds, **inputs)

    return decode


def _with_added(features: Tensor, _layer: torch.nn.Module, _inputs: object, result: Tensor) -> Tensor:
    return result + features
