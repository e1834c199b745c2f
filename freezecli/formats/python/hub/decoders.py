"""The blueprint of a text decoder: one file for the prompt and for every later token."""

import dataclasses
import functools
from collections.abc import Callable

import sympy
import torch
from torch import Tensor, nn

from freezecli.core.model import FreeAxes, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.examples import BATCH, OPENINGS, PROSE, TEXTS_IN_A_CALL
from freezecli.formats.python.hub.feeding import feeder_for
from freezecli.formats.python.hub.genai import Generating
from freezecli.formats.python.hub.hub_model import HubModel

LENGTH, PAST = sympy.symbols("length past")
PROMPT_TOKENS = 16
OWN_TEXT_TOKENS = 96
VERIFIED_STEPS = 4


def decoder_blueprint(hub: HubModel) -> Blueprint:
    examples = hub.examples
    step = caching.decoder_forward(hub.model)
    empty = caching.emptied(caching.as_past(step(**examples.tokenized(PROSE[:1], PROMPT_TOKENS, "left"))))
    complete = functools.partial(caching.as_prompt, empty, "position_ids" in examples.accepted)
    samples: list[Sample] = []
    # The first prompts differ in length, so one is padded.
    for texts in (PROSE[:2], PROSE[2:3]):
        prompt = complete(examples.tokenized(texts, min(PROMPT_TOKENS, _longest_prompt(hub)), "left"))
        generation = caching.generate(step, prompt, VERIFIED_STEPS)
        whole = complete({"input_ids": generation.ids, "attention_mask": generation.calls[-1]["attention_mask"]})
        plain = {name: value for name, value in whole.items() if name not in empty}
        hub.measure_cache(generation.logits, hub.model(**plain, use_cache=False).logits[:, -1])
        samples += generation.calls
    axes: FreeAxes = {name: {0: BATCH, 1: LENGTH} for name in samples[0]}
    axes |= {name: {0: BATCH, 2: PAST} for name in empty}
    axes["attention_mask"] = {0: BATCH, 1: PAST + LENGTH}
    calibration = [complete({"input_ids": ids}) for ids in _own_texts(hub, step, complete)]
    load = hub.loader(caching.decoder_forward)
    hints = dataclasses.replace(
        hub.hints(samples, axes, calibration),
        complete=complete,
        feeder=feeder_for(examples, complete, side="left"),
        steps_after=functools.partial(_steps_after, load, _longest_prompt(hub), samples[1:VERIFIED_STEPS]),
    )
    generating = Generating(hub.model.config, hub.model.generation_config, examples.tokenizer, samples[0])
    blueprint = hub.blueprint(caching.decoder_forward, hints, generating=generating)
    return dataclasses.replace(blueprint, decoder=hub.decoder_facts(samples[0], is_causal=True))


def _longest_prompt(hub: HubModel) -> int:
    """One that leaves room for the verified steps."""
    context = hub.examples.context
    if context is None:
        return torch.iinfo(torch.int64).max
    return max(context - VERIFIED_STEPS, 1)


def _own_texts(hub: HubModel, step: caching.Forward, complete: Callable[[Sample], Sample]) -> list[Tensor]:
    """To calibrate on: the model's own continuations, which are in its language and style."""
    if not (hub.needs_calibration and hub.examples.is_real):
        return []
    prompts = hub.examples.tokenized(OPENINGS, PROMPT_TOKENS // 2, "left")["input_ids"]
    chance = torch.Generator().manual_seed(0)

    def draw(logits: Tensor) -> Tensor:
        return logits.softmax(-1).multinomial(1, generator=chance)

    count = hub.examples.longest(OWN_TEXT_TOKENS) - prompts.shape[1] + 1
    generation = caching.generate(step, complete({"input_ids": prompts}), count, draw, keeps_calls=False)
    return list(generation.ids.split(TEXTS_IN_A_CALL // 2))


def _steps_after(load: Callable[[], nn.Module], longest: int, own_steps: list[Sample], prompt: Sample) -> list[Sample]:
    """The calls that go on from a user's prompt, or from ours if that fills the model's context."""
    if prompt["attention_mask"].shape[1] > longest:
        return own_steps
    with torch.no_grad():
        return caching.generate(load(), prompt, VERIFIED_STEPS).calls[1:]
