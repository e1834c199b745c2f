"""The decoder of a model with towers: the whole model, given embeddings and nothing for its towers."""

import contextlib
import functools
import inspect
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.multimodal.embedding import TYPE_INPUTS


def needs_a_picture(model: Any) -> bool:
    pixels = inspect.signature(model.forward).parameters.get("pixel_values")
    return pixels is not None and pixels.default is pixels.empty


def speaker_of(model: Any) -> Any:
    """A model that never runs without a picture leaves generating to a whole language model inside it."""
    return model.language_model if needs_a_picture(model) else model


def decoder_forward(model: Any) -> caching.Forward:
    step = caching.decoder_forward(speaker_of(model))
    table = model.get_input_embeddings()
    width = table.embedding_dim

    def decode(inputs_embeds: Tensor, **inputs: Any) -> dict[str, Tensor]:
        with contextlib.ExitStack() as changes:
            if not inputs.keys().isdisjoint(TYPE_INPUTS):
                # Some models heed the tokens' types only while they have no cache, and one file serves every call.
                changes.enter_context(mock.patch.object(transformers.Cache, "is_initialized", False))
            if inputs_embeds.shape[2] > width:
                inputs_embeds, *further = inputs_embeds.split(width, 2)
                for layer, features in zip(model.get_decoder().layers, further, strict=False):
                    changes.enter_context(layer.register_forward_hook(functools.partial(_with_added, features)))
            if "input_ids" in inputs:
                # Its layers read the tokens too, and it takes either those or embeddings.
                changes.enter_context(mock.patch.object(table, "forward", lambda _: inputs_embeds))
                return step(**inputs)
            return step(inputs_embeds=inputs_embeds, **inputs)

    return decode


def _with_added(features: Tensor, _layer: torch.nn.Module, _inputs: object, result: Tensor) -> Tensor:
    return result + features
