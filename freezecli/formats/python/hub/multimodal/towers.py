"""A tower turns pictures or sounds into features: a row for each of their tokens in the text."""

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.utils import torch_compilable_check

from freezecli.core.examples import Medium
from freezecli.formats.python.hub import caching, patching

SOUND_DATA = ("input_features", "input_values", "audio_input_ids")
SOUND_INPUTS = re.compile(
    r"(input_features|input_values|audio_input_ids)(_mask)?|(feature_attention|padding)_mask|\w+_lengths"
)
# With only one, some models would widen the text to make room for the features.
PLACES_FOR_A_SOUND = 2


class Tower:
    # The names of its file, and of that file's result.
    part: str
    features: str
    medium: Medium
    # The config's key for the token that stands for a feature.
    token_key: str

    def token(self, model: Any) -> int:
        return int(getattr(model.config, self.token_key))

    def is_in(self, model: Any) -> bool:
        has_places = getattr(model.config, self.token_key, None) is not None
        return has_places and getattr(model.config, f"{self.part}_config", True) is not None

    def inputs_of(self, model: Any) -> list[str]:
        """All that it can take. A processor makes some of them."""
        raise NotImplementedError

    def forward(self, model: Any) -> caching.Forward:
        raise NotImplementedError


class _Vision(Tower):
    part = "vision"
    features = "image_features"
    medium = Medium.PICTURE
    token_key = "image_token_id"

    def is_in(self, model: Any) -> bool:
        return super().is_in(model) and self._method(model) is not None

    def inputs_of(self, model: Any) -> list[str]:
        return parameters_of(self._method(model))

    def forward(self, model: Any) -> caching.Forward:
        """Features that are added to the first layers' results lie beside those for the input."""

        def see(**pictures: Tensor) -> dict[str, Tensor]:
            results = self._method(model)(**pictures, return_dict=True)
            first = results.last_hidden_state if results.pooler_output is None else results.pooler_output
            levels = [first, *(getattr(results, "deepstack_features", None) or ())]
            return {self.features: _joined(list(map(_in_rows, levels)), 1)}

        return see

    def _method(self, model: Any) -> Any:
        owners = [model.base_model, model.get_encoder()]
        return next(filter(None, (getattr(owner, "get_image_features", None) for owner in owners)), None)


class _Audio(Tower):
    part = "audio"
    features = "audio_features"
    medium = Medium.SOUND
    token_key = "audio_token_id"

    def is_in(self, model: Any) -> bool:
        return super().is_in(model) and not set(SOUND_DATA).isdisjoint(parameters_of(model.forward))

    def inputs_of(self, model: Any) -> list[str]:
        names = list(filter(SOUND_INPUTS.fullmatch, parameters_of(model.forward)))
        # From the text, a tower may tell which pieces belong to one sound.
        if "input_ids" in parameters_of(getattr(model.base_model, "get_audio_features", lambda: None)):
            names.append("input_ids")
        return names

    def forward(self, model: Any) -> caching.Forward:
        """No one method gives the features of all such models, so the model runs until it puts them into the text."""
        forward = model.base_model.forward
        width = model.get_input_embeddings().embedding_dim
        token = self.token(model)

        def listen(**sounds: Tensor) -> dict[str, Tensor]:
            data = next(sounds[name] for name in SOUND_DATA if name in sounds)
            sounds.setdefault("input_ids", data.new_full((1, PLACES_FOR_A_SOUND), token, dtype=torch.int64))
            checks = {"torch_compilable_check": _check_unless_of_tokens}
            with contextlib.suppress(Reached), patching.replacing(model, checks), _UntilScattered() as scattered:
                forward(**sounds)
            if scattered.features is None:
                raise ValueError("it does not put a sound's features in the places of its tokens")
            return {self.features: scattered.features.reshape(-1, width)}

        return listen


VISION, AUDIO = _Vision(), _Audio()


def towers_of(model: Any) -> list[Tower]:
    return [tower for tower in (VISION, AUDIO) if tower.is_in(model)]


def parameters_of(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


class Reached(Exception):
    """Ends a model's run once it has computed what is wanted of it."""


class _UntilScattered(TorchFunctionMode):
    features: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.masked_scatter, torch.masked_scatter):
            self.features = args[2]
            raise Reached
        return func(*args, **(kwargs or {}))


def _check_unless_of_tokens(condition: Any, message: Any, *args: Any, **kwargs: Any) -> None:
    """The embedding's file is the one to check that the text has a token for each feature."""
    if "token" not in str(message() if callable(message) else message).lower():
        torch_compilable_check(condition, message, *args, **kwargs)


def _in_rows(features: Any) -> Tensor:
    if isinstance(features, Tensor):
        return features.flatten(0, -2)
    return _joined([piece.flatten(0, -2) for piece in features], 0)


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)
