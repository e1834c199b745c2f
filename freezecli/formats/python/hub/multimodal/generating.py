"""Generate from a prompt with pictures or sounds: with transformers, and with the parts."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from freezecli.core.model import Runner, Sample
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.multimodal.one_by_one import one_by_one
from freezecli.formats.python.hub.multimodal.towers import Tower

EMBEDDING, DECODER = "embedding", "decoder"
# The whole's input that holds the tokens after the prompt. Both sides get the same, so that a tie cannot part them.
TOKENS = "next_ids"


def generate(model: Any, prompt: Sample, count: int, forced: Tensor | None = None) -> Any:
    start = prompt["input_ids"].shape[1]

    def force(ids: Tensor, scores: Tensor) -> Tensor:
        if forced is None or ids.shape[1] - start == forced.shape[1]:
            return scores
        return torch.zeros_like(scores).scatter(1, forced[:, ids.shape[1] - start, None], 1.0)

    return model.generate(
        **prompt,
        max_new_tokens=count,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        eos_token_id=None,
        use_cache=True,
        cache_implementation=None,
        logits_processor=transformers.LogitsProcessorList([force]),
        output_logits=True,
        return_dict_in_generate=True,
    )


def own_logits(model: Any, sample: Sample) -> dict[str, Tensor]:
    """The scores after the prompt, and after each of the next tokens."""
    prompt = {name: value for name, value in sample.items() if name != TOKENS}
    generated = generate(model, prompt, sample[TOKENS].shape[1] + 1, sample[TOKENS])
    return {"logits": torch.stack(generated.logits, 1)}


def first_positions(model: Any, prompt: Sample) -> Tensor:
    """A model may give each token a place along several axes."""
    mask = prompt["attention_mask"]
    place_tokens = getattr(model.base_model, "get_rope_index", None)
    if place_tokens is None:
        return caching.positions_of(mask, mask.shape[1])
    accepted = inspect.signature(place_tokens).parameters
    positions: Tensor = place_tokens(**{name: value for name, value in prompt.items() if name in accepted})[0]
    return positions.contiguous()


@dataclass(frozen=True)
class TowerUse:
    """How a tower's part is called."""

    tower: Tower
    inputs: Sequence[str]
    width: int
    takes_one_at_a_time: bool

    def calls(self, prompt: Sample) -> list[Sample]:
        if not prompt.keys() >= set(self.inputs):
            return []
        given = {name: prompt[name] for name in self.inputs}
        return one_by_one(given) if self.takes_one_at_a_time else [given]

    def features(self, parts: Mapping[str, Runner], prompt: Sample) -> Tensor:
        runner = parts[self.tower.part]
        rows = [runner.call("forward", call).values[self.tower.features] for call in self.calls(prompt)]
        return torch.cat(rows) if rows else torch.zeros(0, self.width)


@dataclass(frozen=True)
class Chain:
    """What a program has to know to generate with the parts. It is the loop that the manual shows."""

    # Only to place the tokens.
    model: Any
    towers: Sequence[TowerUse]
    empty_cache: Sample
    has_positions: bool
    # Those of the inputs that tell tokens apart, which the decoder reads.
    type_inputs: Sequence[str]
    # Whether the decoder takes `input_ids` beside their embeddings.
    reads_tokens: bool

    def logits(self, parts: Mapping[str, Runner], sample: Sample) -> dict[str, Tensor]:
        ids = sample["input_ids"]
        features = {use.tower.features: use.features(parts, sample) for use in self.towers}
        inputs: Sample = {"attention_mask": sample["attention_mask"]}
        if self.has_positions:
            inputs["position_ids"] = first_positions(self.model, sample)
        inputs |= {name: sample.get(name, torch.zeros_like(ids)) for name in self.type_inputs}
        inputs |= caching.emptied(self.empty_cache, len(ids))
        logits = []
        for new in (ids, *sample[TOKENS].split(1, 1)):
            embedded = parts[EMBEDDING].call("forward", {"input_ids": new, **features}).values
            if self.reads_tokens:
                embedded = embedded | {"input_ids": new}
            results = parts[DECODER].call("forward", embedded | inputs).values
            logits.append(results["logits"][:, -1])
            features = {name: rows[:0] for name, rows in features.items()}
            inputs = inputs | caching.as_past(results) | self._one_further(inputs)
        return {"logits": torch.stack(logits, 1)}

    def _one_further(self, inputs: Sample) -> Sample:
        changed = {"attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)}
        if self.has_positions:
            changed["position_ids"] = inputs["position_ids"][..., -1:] + 1
        for name in self.type_inputs:
            changed[name] = torch.nn.functional.pad(inputs[name], (0, 1))
        return changed
