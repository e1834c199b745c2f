"""The part that puts the towers' features among the words, and how to learn from a model what it has to do."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.core.model import Sample
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.multimodal.towers import Reached, Tower, parameters_of
from freezecli.formats.python.recording.assertions import require

# Inputs that tell a picture's tokens from the text's.
TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
TOKEN_KEYS = re.compile(r"\w+_token_(ids?|index)")
PLACE_KEYS = ("image_token_id", "video_token_id", "audio_token_id")
# Tokens for which a model has other embeddings than those in its table.
Marks = Mapping[int, Tensor]


@dataclass(frozen=True)
class Placing:
    """What a model does with a tower's features."""

    tower: Tower
    # Otherwise they replace their token's embedding.
    is_added: bool = False
    # These hold only in a call with features.
    marks: Marks = field(default_factory=dict)


def embedding_forward(placings: Sequence[Placing], marks: Marks, model: Any) -> caching.Forward:
    """Without any features, a picture's token is a word like any other, as it is when the model generates one."""

    def embed(input_ids: Tensor, **features: Tensor) -> dict[str, Tensor]:
        embedded = _with_marks(_words(model, input_ids), input_ids, marks)
        width = max(embedded.shape[2], *(rows.shape[1] for rows in features.values()))
        embedded = _widened(embedded, width)
        for placing in placings:
            rows = _widened(features[placing.tower.features], width)
            embedded = _with_features(embedded, input_ids, rows, placing, model)
        return {"inputs_embeds": embedded}

    return embed


def _words(model: Any, ids: Tensor) -> Tensor:
    table = model.get_input_embeddings()
    for token in _places_of(model):
        if token >= table.num_embeddings:
            ids = ids.masked_fill(ids == token, 0)
    words: Tensor = table(ids)
    return words


def _widened(rows: Tensor, width: int) -> Tensor:
    if further_width := width - rows.shape[-1]:
        return functional.pad(rows, (0, further_width))
    return rows


def _with_marks(embedded: Tensor, ids: Tensor, marks: Marks) -> Tensor:
    for token, row in marks.items():
        embedded = torch.where((ids == token)[..., None], _widened(row.to(embedded), embedded.shape[2]), embedded)
    return embedded


def _with_features(embedded: Tensor, ids: Tensor, features: Tensor, placing: Placing, model: Any) -> Tensor:
    tower = placing.tower
    count = ids.new_full((), features.shape[0])
    if placing.marks:
        embedded = torch.where(count > 0, _with_marks(embedded, ids, placing.marks), embedded)
    is_place = (ids == tower.token(model)) & (count > 0)
    require(is_place.sum() == count, f"{tower.features} has a row for each of the {tower.medium}' tokens")
    numbers = is_place.flatten().cumsum(0).view_as(is_place) * is_place
    placed = functional.embedding(numbers, torch.cat([features.new_zeros(1, features.shape[1]), features]))
    if placing.is_added:
        return embedded + placed
    return torch.where(is_place[..., None], placed, embedded)


def find_marks(model: Any, tokenizer: Any, text: Sample) -> Marks:
    """Those that hold in any call."""
    longer = _followed_by(text, _special_tokens(model, tokenizer))
    return _marks_in(model, longer, _given_to_decoder(model, longer), skipped=())


def find_placing(model: Any, tokenizer: Any, tower: Tower, prompt: Sample, features: Tensor) -> Placing:
    places = _places_of(model)
    longer = _followed_by(prompt, _special_tokens(model, tokenizer) - set(places))
    embedded = _given_to_decoder(model, longer)
    if embedded is None:
        return Placing(tower)
    first_place = prompt["input_ids"][0].tolist().index(tower.token(model))
    word = _words(model, prompt["input_ids"])[0, first_place]
    is_added = embedded[first_place].equal(word + features[0, : len(word)]) and bool(word.any())
    return Placing(tower, is_added, _marks_in(model, longer, embedded, skipped=places))


def _places_of(model: Any) -> list[int]:
    tokens = [getattr(model.config, key, None) for key in PLACE_KEYS]
    return [token for token in tokens if token is not None]


def _special_tokens(model: Any, tokenizer: Any) -> set[int]:
    tokens = set(getattr(tokenizer, "all_special_ids", ())) | set(_places_of(model))
    for key, value in vars(model.config).items():
        if TOKEN_KEYS.fullmatch(key) and value is not None:
            tokens.update(value if isinstance(value, list | tuple) else [value])
    return {token for token in tokens if 0 <= token < model.get_input_embeddings().num_embeddings}


def _followed_by(prompt: Sample, tokens: set[int]) -> Sample:
    """A prompt of one row, and then those of the tokens that it lacks."""
    ids = prompt["input_ids"][0].tolist()
    further = sorted(tokens - set(ids))
    longer = prompt | {"input_ids": torch.tensor([ids + further])}
    longer["attention_mask"] = torch.ones_like(longer["input_ids"])
    for name in prompt.keys() & TYPE_INPUTS:
        longer[name] = functional.pad(prompt[name], (0, len(further)))
    return longer


def _marks_in(model: Any, prompt: Sample, embedded: Tensor | None, skipped: Collection[int]) -> Marks:
    if embedded is None:
        return {}
    marks = {}
    ids = prompt["input_ids"]
    for token, word, row in zip(ids[0].tolist(), _words(model, ids)[0], embedded, strict=True):
        if token not in skipped and not torch.allclose(row, word, atol=1e-6):
            marks[token] = row.clone()
    return marks


def _given_to_decoder(model: Any, prompt: Sample) -> Tensor | None:
    """The embeddings of a prompt of one row. None if the decoder embeds for itself."""
    if "position_ids" in parameters_of(model.forward):
        # Or it would look for a picture after each token that starts one.
        prompt = prompt | {"position_ids": prompt["attention_mask"].cumsum(1)}
    seen: dict[str, Tensor] = {}

    def stop(_decoder: object, _args: object, kwargs: dict[str, Tensor]) -> None:
        seen.update(kwargs)
        raise Reached

    with model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True), contextlib.suppress(Reached):
        model(**prompt)
    embedded = seen.get("inputs_embeds")
    return None if embedded is None else embedded[0]
