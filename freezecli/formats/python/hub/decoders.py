"""The blueprint of a text decoder: one file for the prompt and for every later token."""

import dataclasses
import functools
from collections.abc import Callable

import sympy
import torch
from torch import Tensor, nn

from freezecli.core.model import FreeAxes, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import caching, rotary, states
from freezecli.formats.python.hub.examples import BATCH, OPENINGS, PROSE, TEXTS_IN_A_CALL
from freezecli.formats.python.hub.feeding import feeder_for
from freezecli.formats.python.hub.genai import Generating
from freezecli.formats.python.hub.hub_model import HubModel

LENGTH, PAST, TOTAL_LENGTH = sympy.symbols("length past total_length")
PROMPT_TOKENS = 16
OWN_TEXT_TOKENS = 96
VERIFIED_STEPS = 4
CACHE_ARGUMENTS = {"cache", "past_key_values", "use_cache", "use_mems"}


def decoder_blueprint(hub: HubModel) -> Blueprint:
    examples = hub.examples
    if not examples.accepted & CACHE_ARGUMENTS:
        return _without_cache(hub)
    step = caching.decoder_forward(hub.model)
    first = caching.as_prompt({}, False, examples.tokenized(PROSE[:1], PROMPT_TOKENS, "left"))
    empty = caching.emptied(caching.as_past(step(**first)))
    if not empty or states.has_idle_recurrence(hub.model.config, empty):
        raise ValueError("it keeps its state outside transformers' cache")
    complete = functools.partial(caching.as_prompt, empty, "position_ids" in examples.accepted)
    samples: list[Sample] = []
    # The first prompts differ in length, so one is padded.
    for texts in (PROSE[:2], PROSE[2:3]):
        prompt = complete(examples.tokenized(texts, _own_prompt_tokens(hub), "left"))
        generation = caching.generate(step, prompt, VERIFIED_STEPS)
        whole = complete({"input_ids": generation.ids, "attention_mask": generation.calls[-1]["attention_mask"]})
        plain = {name: value for name, value in whole.items() if name not in empty}
        hub.measure_cache(generation.logits, hub.model(**plain, use_cache=False).logits[:, -1])
        samples += generation.calls
    if not all(map(states.growing_axis, empty)):
        _measure_start(hub, step, prompt)
    samples += around_switches(hub.model, samples[0])
    axes = decoder_axes(samples[0])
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


def _without_cache(hub: HubModel) -> Blueprint:
    """A model that has none is given the whole text in each call."""
    complete = functools.partial(caching.as_prompt, {}, "position_ids" in hub.examples.accepted)
    samples = list(map(complete, hub.examples.to_verify()))
    hub.refuse_if_untrained(hub.model(**samples[0]).logits)
    hints = dataclasses.replace(
        hub.hints(samples, hub.examples.free_axes(samples[0]), list(map(complete, hub.examples.to_calibrate()))),
        complete=complete,
        feeder=feeder_for(hub.examples, complete, side="left"),
    )
    return hub.blueprint(_logits_forward, hints)


def _logits_forward(model: nn.Module) -> caching.Forward:
    forward = model.forward
    return lambda **inputs: {"logits": forward(**inputs, return_dict=True).logits}


def decoder_axes(sample: Sample) -> FreeAxes:
    axes: FreeAxes = {}
    # Where no state grows, only the mask knows of the past.
    whole_length = TOTAL_LENGTH
    for name in sample:
        axes[name] = {0: BATCH}
        if not name.startswith(caching.PAST):
            axes[name][1] = LENGTH
        elif axis := states.growing_axis(name):
            axes[name][axis] = PAST
            whole_length = PAST + LENGTH
    axes["attention_mask"][1] = whole_length
    return axes


def around_switches(model: nn.Module, prompt: Sample) -> list[Sample]:
    """The prompt as if it ended just before, just after and far after each length at which frequencies switch."""
    if "position_ids" not in prompt:
        return []
    positions = prompt["position_ids"]
    samples = []
    for switch in rotary.switching_lengths(model):
        for length in (switch, switch + 1, 2 * switch):
            samples.append(prompt | {"position_ids": (positions + length - 1 - positions.max()).clamp_min(0)})
    return samples


def _measure_start(hub: HubModel, step: caching.Forward, prompt: Sample) -> None:
    """Zeros must be as good as no state. Only the first tokens may show it, since a state fades."""
    plain = {name: value for name, value in prompt.items() if not name.startswith(caching.PAST)}
    hub.measure_cache(step(**nested(prompt))["logits"], hub.model(**plain, use_cache=False).logits)


def _longest_prompt(hub: HubModel) -> int:
    """One that leaves room for the verified steps."""
    context = hub.examples.context
    if context is None:
        return torch.iinfo(torch.int64).max
    return max(context - VERIFIED_STEPS, 1)


def _own_prompt_tokens(hub: HubModel) -> int:
    """Once frequencies have switched or a cache has forgotten, a run with it differs from one without by design."""
    turns = rotary.switching_lengths(hub.model)
    if window := caching.window_of_cache_alone(hub.model):
        turns.append(window)
    return min(PROMPT_TOKENS, _longest_prompt(hub), *(max(turn - VERIFIED_STEPS, 1) for turn in turns))


def _own_texts(hub: HubModel, step: caching.Forward, complete: Callable[[Sample], Sample]) -> list[Tensor]:
    """To calibrate on: the model's own continuations, which are in its language and style."""
    if not (hub.needs_calibration and hub.examples.is_real):
        return []
    prompts = hub.examples.tokenized(OPENINGS, PROMPT_TOKENS // 2, "left")["input_ids"]
    chance = torch.Generator().manual_seed(0)

    def draw(logits: Tensor) -> Tensor:
        """`multinomial` takes a random number for each word, and so ten times as long."""
        totals = logits.softmax(-1).cumsum(-1)
        return torch.searchsorted(totals, totals[:, -1:] * torch.rand(len(totals), 1, generator=chance))

    count = hub.examples.longest(OWN_TEXT_TOKENS) - prompts.shape[1] + 1
    generation = caching.generate(step, complete({"input_ids": prompts}), count, draw, keeps_calls=False)
    return list(generation.ids.split(TEXTS_IN_A_CALL // 2))


def _steps_after(load: Callable[[], nn.Module], longest: int, own_steps: list[Sample], prompt: Sample) -> list[Sample]:
    """The calls that go on from a user's prompt, or from ours if that fills the model's context."""
    if prompt["attention_mask"].shape[1] > longest:
        return own_steps
    with torch.no_grad():
        return caching.generate(load(), prompt, VERIFIED_STEPS).calls[1:]
