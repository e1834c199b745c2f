"""An encoder-decoder as a pipeline: the encoder runs once, and the decoder once for each token."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

from freezecli.core.model import FreeAxes, Runner, Sample
from freezecli.core.pipeline import FunctionRunner, Pipeline
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.decoders import LENGTH, PAST, VERIFIED_STEPS
from freezecli.formats.python.hub.examples import BATCH
from freezecli.formats.python.hub.feeding import feeder_for
from freezecli.formats.python.hub.hub_model import Adapt, HubModel, start_tokens, with_text_defaults
from freezecli.formats.python.hub.transcribing import transcribing

ENCODER, DECODER = "encoder", "decoder"
ENCODER_LENGTH, DECODED = sympy.symbols("encoder_length decoded")
# The whole's input that holds the tokens to decode. Both sides get the same, so that a tie cannot part them.
TOKENS = "decoder_input_ids"
TOKENS_OF_AN_EXAMPLE = 16


def encoder_decoder_blueprints(hub: HubModel, sources: list[Sample]) -> list[Blueprint]:
    """`sources` are the encoder's examples."""
    examples = hub.examples
    calibration = examples.to_calibrate() if hub.needs_calibration and "pixel_values" not in sources[0] else []
    encoder_hints = hub.hints(sources, examples.free_axes(sources[0]), calibration, takes_pairs=False)
    width = caching.encoder_forward(hub.model)(**sources[0])["last_hidden_state"].shape[-1]
    adapt = functools.partial(caching.crossing_decoder_forward, encoder_width=width)
    decoding = _Decoding(hub, adapt, list(sources[0]))

    calls: list[Sample] = []
    wholes = []
    plain = _PlainRuns(is_stock=not hub.recipe.trust)
    for source in sources:
        generation = decoding.generate(hub.model, source, VERIFIED_STEPS)
        wholes.append(source | {TOKENS: generation.ids})
        hub.measure_cache(generation.logits, plain.first(hub.model, wholes[-1])["logits"][:, -1])
        calls += generation.calls
    empty = {name: value for name, value in calls[0].items() if f".{DECODER}." in name}
    whole_axes = examples.free_axes(sources[0]) | {TOKENS: {0: BATCH, 1: DECODED}}
    whole_hints = dataclasses.replace(
        hub.hints(wholes, whole_axes, list(map(decoding.completed, calibration))),
        complete=decoding.completed,
        feeder=feeder_for(examples, decoding.completed, takes_pairs=False),
    )
    load = hub.loaded.load_again
    pipeline = Pipeline(
        "encoding, and decoding token by token",
        whole_hints,
        lambda: FunctionRunner(functools.partial(plain.again, load())),
        lambda parts: FunctionRunner(functools.partial(_chained_logits, parts, list(calls[0]), empty)),
        entry=ENCODER,
    )
    encoder = hub.blueprint(caching.encoder_forward, encoder_hints, part=ENCODER)
    decoder_hints = hub.hints(calls, _decoder_axes(calls[0]), [])
    decoder = hub.blueprint(adapt, decoder_hints, part=DECODER, generating=transcribing(hub, calls[0]))
    facts = hub.decoder_facts(calls[0], is_causal=False)
    return [
        dataclasses.replace(encoder, pipeline=pipeline),
        dataclasses.replace(decoder, pipeline=pipeline, decoder=facts),
    ]


def _decoder_axes(call: Sample) -> FreeAxes:
    axes: FreeAxes = {}
    for name in call:
        if f".{DECODER}." in name:
            axes[name] = {0: BATCH, 2: PAST}
        else:
            axes[name] = {0: BATCH, 2: ENCODER_LENGTH}
    axes["input_ids"] = {0: BATCH, 1: LENGTH}
    if "encoder_attention_mask" in axes:
        axes["encoder_attention_mask"] = {0: BATCH, 1: ENCODER_LENGTH}
    return axes


def _whole_logits(model: Any, sample: Sample) -> dict[str, Tensor]:
    return {"logits": model(**sample, use_cache=False).logits}


class _PlainRuns:
    """The check of the cache runs the whole model on each example. The check of the files needs the same answers."""

    def __init__(self, *, is_stock: bool) -> None:
        self._is_stock = is_stock
        self._kept: list[tuple[Sample, dict[str, Tensor]]] = []

    def first(self, model: Any, sample: Sample) -> dict[str, Tensor]:
        """The answer is kept unless it may depend on state or on chance."""
        generator_state = torch.get_rng_state()
        with torch.no_grad():
            results = _whole_logits(model, sample)
        if self._is_stock and torch.get_rng_state().equal(generator_state):
            self._kept.append((sample, results))
        return results

    def again(self, model: Any, sample: Sample) -> dict[str, Tensor]:
        """A kept answer serves once. A further call is the referee's, which must really be computed."""
        for place, (known, _) in enumerate(self._kept):
            if known.keys() == sample.keys() and all(known[name].equal(sample[name].cpu()) for name in known):
                return self._kept.pop(place)[1]
        return _whole_logits(model, sample)


def _chained_logits(parts: Mapping[str, Runner], names: list[str], empty: Sample, sample: Sample) -> dict[str, Tensor]:
    """The last tokens go through the cache one by one. `names` are the decoder's inputs."""
    source = dict(sample)
    ids = source.pop(TOKENS)
    known = parts[ENCODER].call("forward", source).values | caching.emptied(empty, len(ids))
    known["encoder_attention_mask"] = source.get("attention_mask")
    single_steps = min(ids.shape[1], VERIFIED_STEPS) - 1
    logits = []
    for new in ids.split([ids.shape[1] - single_steps, *[1] * single_steps], 1):
        known["input_ids"] = new
        results = parts[DECODER].call("forward", {name: known[name] for name in names}).values
        known |= caching.as_past(results)
        logits.append(results["logits"])
    return {"logits": torch.cat(logits, 1)}


class _Decoding:
    """Finds the tokens that the model itself gives for an input."""

    def __init__(self, hub: HubModel, adapt: Adapt, encoder_inputs: list[str]) -> None:
        self._load: Callable[[], Any] = functools.cache(hub.loaded.load_again)
        self._adapt = adapt
        self._main_input = hub.examples.main_input
        self._encoder_inputs = encoder_inputs
        self._count = hub.examples.longest(TOKENS_OF_AN_EXAMPLE)
        # Examples are gone through several times, and generating takes far longer than encoding.
        self._ids: dict[bytes, Tensor] = {}

    def generate(self, model: Any, source: Sample, count: int, *, keeps_calls: bool = True) -> caching.Generation:
        step = self._adapt(model)
        encoded = caching.encoder_forward(model)(**source)
        crossing = {name: tensor for name, tensor in encoded.items() if name.startswith(caching.PAST)}
        first: Sample = {"input_ids": start_tokens(model, source[self._main_input])}
        if "attention_mask" in source:
            first["encoder_attention_mask"] = source["attention_mask"]
        cache = caching.emptied(caching.as_past(step(**nested(first | crossing))), len(first["input_ids"])) | crossing
        first |= {name: cache[name] for name in sorted(cache, key=lambda name: int(name.split(".")[1]))}
        return caching.generate(step, first, count, keeps_calls=keeps_calls)

    def completed(self, given: Sample) -> Sample:
        """With what a tokenizer would add, and the tokens to decode."""
        sample = with_text_defaults(self._encoder_inputs, given)
        if TOKENS in sample or self._main_input not in sample:
            return sample
        digest = hashlib.blake2b()
        for value in sample.values():
            digest.update(str(value.shape).encode() + value.numpy().tobytes())
        key = digest.digest()
        if key not in self._ids:
            try:
                with torch.no_grad():
                    self._ids[key] = self.generate(self._load(), sample, self._count, keeps_calls=False).ids
            except (RuntimeError, ValueError, IndexError):
                # The model rejects the input, which whoever calls it next reports with the input's name.
                return sample | {TOKENS: start_tokens(self._load(), sample[self._main_input])}
        return sample | {TOKENS: self._ids[key]}
