"""The blueprints of a hub model: one for most, and an encoder and a decoder for those that have both."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor

from freezecli.base.errors import FreezeError, UnsupportedError, cause_of, is_out_of_memory
from freezecli.core.model import FreeAxes, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.decoders import LENGTH, PAST, VERIFIED_STEPS, decoder_blueprint
from freezecli.formats.python.hub.examples import BATCH
from freezecli.formats.python.hub.feeding import Decoding, feeder_for
from freezecli.formats.python.hub.hub_model import Adapt, HubModel, start_tokens, with_text_defaults, without_cache
from freezecli.formats.python.hub.stages import PROMPT_LENGTH
from freezecli.recipe.schema import Recipe

ENCODER_LENGTH = sympy.Symbol("encoder_length")


def hub_blueprints(name: Path, recipe: Recipe, output: Path | None = None) -> list[Blueprint]:
    """`output` is where a job is going to write the model."""
    hub = HubModel(name, recipe, output)
    with torch.no_grad():
        with _failing_as(functools.partial(_cannot_run, name)):
            hub.refuse_leaving_out()
            if hub.embedder or not hub.model.can_generate():
                return [_whole(hub)]
        with _failing_as(functools.partial(_no_cache, name)):
            if hub.model.config.is_encoder_decoder:
                return _encoder_and_decoder(hub)
            return [decoder_blueprint(hub)]


@contextlib.contextmanager
def _failing_as(refusal: Callable[[str], UnsupportedError]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever the model raises when it is called in a way that it is not made for
        if isinstance(error, FreezeError) or is_out_of_memory(error):
            raise
        raise refusal(cause_of(error)) from error


def _cannot_run(name: Path, cause: str) -> UnsupportedError:
    hint = "Write a function that builds it, and name that as net.py:function with --input."
    return UnsupportedError(f"{name} does not run on the inputs that are usual for its kind: {cause}", hint)


def _no_cache(name: Path, cause: str) -> UnsupportedError:
    hint = "Only a cache of keys and values can be written. `--task feature-extraction` writes the model without one."
    return UnsupportedError(f"{name} does not generate through a plain cache: {cause}", hint)


def _whole(hub: HubModel) -> Blueprint:
    examples = hub.examples
    samples = examples.to_verify()
    free_axes = examples.free_axes(samples[0])
    calibration = examples.to_calibrate()
    defaults: Sample = {}
    if hub.embedder and hub.embedder.excludes_prompts:
        defaults[PROMPT_LENGTH] = torch.tensor([examples.prompt_length(hub.embedder.default_prompt)])
        calibration = [sample | defaults for sample in calibration]
        # As if the first two tokens were a prompt.
        prompted = [sample | {PROMPT_LENGTH: torch.tensor([2])} for sample in samples]
        samples = [samples[0] | defaults, *prompted]
    if hub.embedder:
        adapt = functools.partial(hub.embedder.forward, settings=without_cache(examples))
    else:
        # A checkpoint for masked words has no pooler, though the class without a head makes one.
        has_pooler = not any(name.startswith("pooler.") for name in hub.loaded.untrained)
        adapt = functools.partial(_plain_forward, settings=without_cache(examples), has_pooler=has_pooler)
    if hub.loaded.untrained or hub.embedder:
        hub.refuse_if_untrained(*adapt(hub.model)(**samples[0]).values())
    hints = hub.hints(samples, free_axes, calibration, defaults)
    return dataclasses.replace(hub.blueprint(adapt, hints), defaults=defaults)


def _encoder_and_decoder(hub: HubModel) -> list[Blueprint]:
    examples = hub.examples
    sources = examples.to_verify()
    calibration = examples.to_calibrate() if hub.needs_calibration else []
    encoder_hints = hub.hints(sources, examples.free_axes(sources[0]), calibration, takes_pairs=False)

    width = caching.encoder_forward(hub.model)(**sources[0])["last_hidden_state"].shape[-1]
    adapt = functools.partial(caching.crossing_decoder_forward, encoder_width=width)
    samples: list[Sample] = []
    for source in sources:
        samples += _decoding(hub, source, adapt, VERIFIED_STEPS).calls
    axes: FreeAxes = {}
    for name in samples[0]:
        if ".decoder." in name:
            axes[name] = {0: BATCH, 2: PAST}
        else:
            axes[name] = {0: BATCH, 2: ENCODER_LENGTH}
    axes["input_ids"] = {0: BATCH, 1: LENGTH}
    if "encoder_attention_mask" in axes:
        axes["encoder_attention_mask"] = {0: BATCH, 1: ENCODER_LENGTH}
    first_call = functools.partial(_first_call, adapt, examples.main_input)
    at_once = list(map(Decoding(lambda: hub.model, first_call), calibration))
    decode = Decoding(hub.loaded.load_again, first_call)
    complete = functools.partial(with_text_defaults, list(sources[0]))
    feeder = feeder_for(examples, lambda source: decode(complete(source)), takes_pairs=False)
    feeder = dataclasses.replace(feeder, earlier_inputs=list(sources[0]))
    decoder_hints = dataclasses.replace(hub.hints(samples, axes, at_once), feeder=feeder)
    encoder = hub.blueprint(caching.encoder_forward, encoder_hints, part="encoder")
    decoder = hub.blueprint(adapt, decoder_hints, part="decoder")
    return [encoder, dataclasses.replace(decoder, decoder=hub.decoder_facts(samples[0], is_causal=False))]


def _decoding(hub: HubModel, source: Sample, adapt: Adapt, steps: int) -> caching.Generation:
    step, first = _first_call(adapt, hub.examples.main_input, hub.model, source)
    generation = caching.generate(step, first, steps)
    without = hub.model(**source, decoder_input_ids=generation.ids, use_cache=False).logits[:, -1]
    hub.measure_cache(generation.logits, without)
    return generation


def _first_call(adapt: Adapt, main_input: str, model: Any, source: Sample) -> tuple[caching.Forward, Sample]:
    """An encoder-decoder's step, and the arguments of its first call for these of the encoder."""
    step = adapt(model)
    encoded = caching.encoder_forward(model)(**source)
    crossing = {name: tensor for name, tensor in encoded.items() if name.startswith(caching.PAST)}
    first: Sample = {"input_ids": start_tokens(model, source[main_input])}
    if "attention_mask" in source:
        first["encoder_attention_mask"] = source["attention_mask"]
    cache = caching.emptied(caching.as_past(step(**nested(first | crossing))), len(first["input_ids"])) | crossing
    first |= {name: cache[name] for name in sorted(cache, key=lambda name: int(name.split(".")[1]))}
    return step, first


def _plain_forward(model: Any, settings: dict[str, bool], has_pooler: bool) -> caching.Forward:
    forward = model.forward
    unwanted = {"past_key_values", "loss"}
    if not has_pooler:
        unwanted.add("pooler_output")

    def run(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = forward(**inputs, **settings, return_dict=True)
        return {name: value for name, value in outputs.items() if name not in unwanted and isinstance(value, Tensor)}

    return run
