"""A prompt with a picture, a sound or both. The architecture's own processors make their inputs, if it has any."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from freezecli.base.errors import cause_of
from sweep import processors

TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
SOUND_INPUTS = ("input_features", "input_values", "audio_input_ids")
SOUND_MASKS = ("input_features_mask", "feature_attention_mask", "padding_mask", "input_values_mask")
# Tokens that a model may embed in a way of its own.
MARKS = ("image_start_token_id", "image_end_token_id", "visual_indicator_token_ids")
# Neither is among the sizes that freezecli verifies on.
PICTURE_SHAPE = (150, 260, 3)
SOUND_SECONDS = 1.37
# For a tower that reads the question too.
QUESTION = {"qformer_input_ids": torch.tensor([[7, 8, 9, 10]]), "qformer_attention_mask": torch.ones(1, 4).long()}
Inputs = dict[str, Any]
# Makes a tower's inputs. With the processor that it uses, if any.
Maker = tuple[Callable[[], Inputs], Any]


def accepted_by(function: Callable[..., Any], inputs: Inputs) -> Inputs:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def prompt_with_media(model: Any, folder: Path, *, has_picture: bool) -> Inputs:
    """Nothing for a model of text alone. The processors that made the prompt are saved in `folder`."""
    prompt: Inputs = {}
    used = {}
    if has_picture:
        prompt, used["image_processor"] = _first_taken(model, _picture_makers(model), _with_picture)
    if _hears(model):
        add = functools.partial(_with_sound, prompt)
        prompt, used["feature_extractor"] = _first_taken(model, _sound_makers(model), add)
    processors.save({name: processor for name, processor in used.items() if processor}, folder)
    return prompt


def _hears(model: Any) -> bool:
    config = model.config
    has_tower = getattr(config, "audio_config", True) is not None and hasattr(config, "audio_token_id")
    return has_tower and bool(accepted_by(model.forward, dict.fromkeys(SOUND_INPUTS)))


def _first_taken(
    model: Any, makers: Iterator[Maker], make_prompt: Callable[[Any, Inputs], Inputs]
) -> tuple[Inputs, Any]:
    causes = []
    for make, processor in makers:
        try:
            prompt = make_prompt(model, accepted_by(model.forward, make()))
            start = {"decoder_input_ids": torch.tensor([[1]])} if model.config.is_encoder_decoder else {}
            model(**prompt, **start)
        except Exception as error:  # whatever a model raises on inputs of another layout
            causes.append(cause_of(error)[:120])
        else:
            return prompt, processor
    raise ValueError(f"it takes no known layout of its inputs: {'; '.join(dict.fromkeys(causes))}")


def _with_picture(model: Any, pictures: Inputs) -> Inputs:
    config = model.config
    token = getattr(config, "image_token_id", None)
    if config.is_encoder_decoder and token is None:
        return pictures
    pictures |= accepted_by(model.forward, QUESTION)
    places = []
    if token is not None:
        see = getattr(model.base_model, "get_image_features", None) or model.get_encoder().get_image_features
        results = see(**accepted_by(see, pictures), return_dict=True)
        features = results.last_hidden_state if results.pooler_output is None else results.pooler_output
        if not isinstance(features, Tensor):
            features = torch.cat(list(features))
        places = [token] * (features.numel() // features.shape[-1])
    marks = numpy.hstack([getattr(config, name, None) or [] for name in MARKS]).astype(int).tolist()
    ids = [20, getattr(config, "vision_start_token_id", 21), *places, *marks, 22, 23, 24]
    return pictures | _text(model, ids)


def _with_sound(prompt: Inputs, model: Any, sounds: Inputs) -> Inputs:
    token = model.config.audio_token_id
    unchecked = mock.patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1")
    with unchecked, _Scattered() as scattered, contextlib.suppress(StopIteration):
        model(input_ids=torch.tensor([[token, token]]), **sounds)
    if not scattered.rows:
        raise ValueError("it does not listen")
    start = prompt["input_ids"][0].tolist() if prompt else [20]
    return prompt | sounds | _text(model, [*start, *[token] * scattered.rows, 25, 26])


def _text(model: Any, tokens: list[int]) -> Inputs:
    ids = torch.tensor([tokens])
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    token = getattr(model.config, "image_token_id", None)
    if token is not None:
        text |= accepted_by(model.forward, dict.fromkeys(TYPE_INPUTS, (ids == token).long()))
    return text


class _Scattered(TorchFunctionMode):
    """Counts the features that a model puts into its text."""

    rows = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.masked_scatter:
            self.rows = args[2].numel() // args[0].shape[-1]
            raise StopIteration
        return func(*args, **(kwargs or {}))


def _picture_makers(model: Any) -> Iterator[Maker]:
    if processor := processors.image_processor_for(model.config):
        picture = numpy.random.default_rng(1).integers(0, 256, PICTURE_SHAPE, dtype=numpy.uint8)
        yield lambda: dict(processor([[picture]], return_tensors="pt")), processor
    for layout in _picture_layouts(model.config):
        yield layout.copy, None


def _sound_makers(model: Any) -> Iterator[Maker]:
    extractor = processors.feature_extractor_for(model.config)

    def extracted() -> Inputs:
        rate = extractor.sampling_rate
        sound = numpy.random.default_rng(1).normal(0, 0.1, int(SOUND_SECONDS * rate)).astype("float32")
        made = dict(extractor([sound], sampling_rate=rate, return_attention_mask=True, return_tensors="pt"))
        if "attention_mask" in made:
            return dict.fromkeys(SOUND_MASKS, made.pop("attention_mask")) | made
        return made

    if extractor:
        yield extracted, extractor
    chance = torch.Generator().manual_seed(1)
    audio = getattr(model.config, "audio_config", None) or model.config.encoder_config
    if hasattr(audio, "input_dim"):
        yield lambda: {"input_features": torch.randn(1, 67, audio.input_dim, generator=chance)}, None
    if hasattr(audio, "n_mel_bins"):
        yield lambda: {"audio_input_ids": torch.randint(9, (1, 23, audio.n_mel_bins), generator=chance)}, None


def _picture_layouts(config: Any) -> Iterator[Inputs]:
    vision = getattr(config, "vision_config", config)
    side = processors.number(getattr(vision, "image_size", None), 32)
    patch = processors.number(getattr(vision, "patch_size", None), 8)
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
