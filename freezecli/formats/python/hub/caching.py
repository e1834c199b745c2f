"""Give a generating model a `forward` whose cache is plain tensors, and run it for a few tokens."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from freezecli.core.model import Sample
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import patching, recurrences, sparse_attention, states

Forward = Callable[..., dict[str, Tensor]]
PAST, PRESENT = "past_key_values", "present"
WINDOW_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}


def _cache_of(layers: Sequence[dict[str, Tensor]]) -> Any:
    """It keeps every position, also in a layer with a sliding window, whose mask does the cutting."""
    cache = transformers.DynamicCache()
    for index, layer in enumerate(layers):
        cache.update(layer["key"][:, :, :0], layer["value"][:, :, :0], index)
        cache.layers[index].keys = layer["key"]
        cache.layers[index].values = layer["value"]
    return cache


def _with_cache(forward: Callable[..., Any], cache: Any) -> dict[str, Any]:
    """transformers is renaming the argument."""
    name = "cache" if "cache" in inspect.signature(forward).parameters else PAST
    return {name: cache, "use_cache": True, "return_dict": True}


def _named(cache: Any, pattern: str) -> dict[str, Tensor]:
    tensors = {}
    for index, layer in enumerate(cache.layers):
        tensors[pattern.format(index, "key")] = layer.keys
        tensors[pattern.format(index, "value")] = layer.values
    return tensors


def decoder_forward(model: Any) -> Forward:
    forward = model.forward

    def step(past_key_values: states.Layers = (), **inputs: Tensor) -> dict[str, Tensor]:
        length = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[1]
        past = inputs["attention_mask"].shape[1] - length
        cache = states.cache_for(model.config, past_key_values, past, length)
        inputs["attention_mask"] = _mask_for(model, cache, inputs["attention_mask"], past, length)
        with recurrences.as_loops(model, cache), sparse_attention.with_full_budget(model):
            logits = forward(**inputs, **_with_cache(forward, cache)).logits
        return {"logits": logits, **states.tensors_of(cache, PRESENT)}

    return step


def _mask_for(model: Any, cache: Any, mask: Tensor, past: int, length: int) -> Tensor:
    """A file's mask covers the past and the new tokens. That is what most models take."""
    if not states.has_attention(cache):
        return mask.index_select(1, torch.arange(length, device=mask.device) + past)
    if window := window_of_cache_alone(model):
        return mask * (torch.arange(mask.shape[1], device=mask.device) > past - window)
    return mask


def window_of_cache_alone(model: Any) -> int | None:
    """The sliding window of a model that has no mask for it. It counts on its cache to forget, which ours does not."""
    if any(WINDOW_MASKS & vars(code).keys() for code in patching.code_of(model)):
        return None
    return states.common_window(model.config)


def encoder_forward(model: Any) -> Forward:
    """The decoder is run for one token, of which only its keys and values for the encoder's result are kept."""
    forward = model.forward

    def encode(**inputs: Tensor) -> dict[str, Tensor]:
        first = next(iter(inputs.values()))
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        start = first.new_zeros(first.shape[0], 1, dtype=torch.int64)
        # Apart, as `generate` does it: some models would hand the decoder's settings to their encoder too.
        encoder = model.get_encoder()
        if "pixel_values" not in inputs or "pixel_values" in inspect.signature(encoder.forward).parameters:
            masks = {name: value for name, value in inputs.items() if name == "attention_mask"}
            inputs = {"encoder_outputs": encoder(**inputs, return_dict=True), **masks}
        results = forward(**inputs, decoder_input_ids=start, **_with_cache(forward, cache))
        crossing = _named(cache.cross_attention_cache, PAST + ".{}.encoder.{}")
        return {"last_hidden_state": results.encoder_last_hidden_state, **crossing}

    return encode


def crossing_decoder_forward(model: Any, encoder_width: int) -> Forward:
    forward = model.forward

    def step(
        input_ids: Tensor, past_key_values: Sequence[dict[str, Any]], encoder_attention_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        own = _cache_of([layer["decoder"] for layer in past_key_values if "decoder" in layer])
        cache = transformers.EncoderDecoderCache(own, _cache_of([layer["encoder"] for layer in past_key_values]))
        # With the keys and values at hand, only the shape of the encoder's result is read.
        key = past_key_values[0]["encoder"]["key"]
        blank = key.new_zeros(key.shape[0], key.shape[2], encoder_width)
        encoded = BaseModelOutputWithPooling(last_hidden_state=blank, pooler_output=blank)
        encoded.router_logits = None  # a mixture of experts hands them on
        masks = {} if encoder_attention_mask is None else {"attention_mask": encoder_attention_mask}
        settings = _with_cache(forward, cache)
        logits = forward(encoder_outputs=encoded, decoder_input_ids=input_ids, **masks, **settings).logits
        return {"logits": logits, **_named(own, PRESENT + ".{}.decoder.{}")}

    return step


def positions_of(mask: Tensor, count: int) -> Tensor:
    return (mask.cumsum(1) - 1).clamp_min(0)[:, mask.shape[1] - count :]


def as_past(results: dict[str, Tensor]) -> Sample:
    return {PAST + name.removeprefix(PRESENT): value for name, value in results.items() if name.startswith(PRESENT)}


def emptied(cache: Sample, batch: int = 1) -> Sample:
    """As it is before the first token."""
    empty = {}
    for name, value in cache.items():
        shape = [batch, *value.shape[1:]]
        if axis := states.growing_axis(name):
            shape[axis] = 0
        empty[name] = value.new_zeros(shape)
    return empty


def as_prompt(empty: Sample, has_positions: bool, given: Sample) -> Sample:
    """A first call, but for what is given."""
    if "input_ids" not in given:
        return given
    ids = given["input_ids"]
    prompt = {"input_ids": ids, "attention_mask": given.get("attention_mask", torch.ones_like(ids))}
    if has_positions:
        prompt["position_ids"] = positions_of(prompt["attention_mask"], ids.shape[1])
    return prompt | emptied(empty, len(ids)) | given


@dataclass(frozen=True)
class Generation:
    calls: list[Sample]
    # The tokens that all calls were given, and the last call's scores for the next one.
    ids: Tensor
    logits: Tensor


def _likeliest(logits: Tensor) -> Tensor:
    return logits.argmax(-1, keepdim=True)


def generate(
    step: Forward,
    sample: Sample,
    count: int,
    choose: Callable[[Tensor], Tensor] = _likeliest,
    *,
    keeps_calls: bool = True,
) -> Generation:
    """Make `count` calls. `choose` picks the next tokens. Each call that is kept holds a whole cache."""
    calls = []
    ids = []
    for _ in range(count):
        results = step(**nested(sample))
        logits = results["logits"][:, -1]
        ids.append(sample["input_ids"])
        if keeps_calls:
            calls.append(sample)
        sample = sample | as_past(results) | {"input_ids": choose(logits)}
        if "attention_mask" in sample:
            sample["attention_mask"] = torch.nn.functional.pad(sample["attention_mask"], (0, 1), value=1)
        if "position_ids" in sample:
            sample["position_ids"] = positions_of(sample["attention_mask"], 1)
    return Generation(calls, torch.cat(ids, 1), logits)
