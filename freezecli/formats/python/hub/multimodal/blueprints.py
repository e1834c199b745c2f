"""The blueprint of each part, on the calls that it gets while the model generates."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor

from freezecli.core.examples import Example, Feeder, Medium, Text
from freezecli.core.model import FreeAxes, Hints, Sample
from freezecli.core.pipeline import FunctionRunner, Pipeline
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.hub.decoders import LENGTH, VERIFIED_STEPS, around_switches, decoder_axes
from freezecli.formats.python.hub.examples import BATCH
from freezecli.formats.python.hub.hub_model import HubModel
from freezecli.formats.python.hub.multimodal.any_number import export_by_name, export_knowing_sizes, export_tower
from freezecli.formats.python.hub.multimodal.describing import Describing
from freezecli.formats.python.hub.multimodal.generating import DECODER, EMBEDDING, TOKENS, Chain, generate, own_logits
from freezecli.formats.python.hub.multimodal.one_by_one import export_for_one
from freezecli.formats.python.hub.multimodal.prompts import Prompts, prompts_for
from freezecli.formats.python.hub.multimodal.splitting import split_model, tower_axes
from freezecli.formats.python.hub.multimodal.towers import VISION, towers_of
from freezecli.verify.inputs.samples import axis_symbol

TOKENS_OF_AN_EXAMPLE = 8


def multimodal_blueprints(hub: HubModel) -> list[Blueprint]:
    all_prompts = [prompts_for(hub, tower) for tower in towers_of(hub.model)]
    split = split_model(hub, all_prompts)
    chain = split.chain
    load = hub.loaded.load_again
    pipeline = Pipeline(
        f"generating from {', '.join(use.tower.medium for use in chain.towers)} and text",
        _whole_hints(hub, all_prompts[0], split.wholes),
        lambda: FunctionRunner(functools.partial(own_logits, load())),
        lambda parts: FunctionRunner(functools.partial(chain.logits, parts)),
        takes_inputs=False,
    )

    def blueprint_of(
        part: str, samples: list[Sample], free_axes: FreeAxes, generating: Describing | None = None, **fields: Any
    ) -> Blueprint:
        origin = f"recorded while generating, on prompts {all_prompts[0].origin}"
        hints = Hints(samples[0], free_axes, further=samples[1:], origin=origin, is_stock=not hub.recipe.trust)
        blueprint = hub.blueprint(split.forwards[part], hints, part, generating)
        warnings = []
        if part == DECODER:
            warnings = [*blueprint.warnings, *(warning for prompts in all_prompts for warning in prompts.warnings)]
        return dataclasses.replace(blueprint, pipeline=pipeline, warnings=list(dict.fromkeys(warnings)), **fields)

    blueprints = []
    embedding_axes: FreeAxes = {"input_ids": {0: BATCH, 1: LENGTH}}
    for use in chain.towers:
        calls = split.calls[use.tower.part]
        if not use.takes_one_at_a_time and _can_be_resized(calls[-1]):
            calls = calls[::-1]  # every probe starts from the first, so that is the smallest
        export = export_tower if use.tower is VISION else export_knowing_sizes
        if use.takes_one_at_a_time:
            export = export_for_one
        blueprints.append(blueprint_of(use.tower.part, calls, tower_axes(calls), export=export))
        embedding_axes[use.tower.features] = {0: sympy.Symbol(use.tower.features.replace("features", "tokens"))}
    embedded = [*split.calls[EMBEDDING][::VERIFIED_STEPS], split.calls[EMBEDDING][-1]]
    blueprints.append(blueprint_of(EMBEDDING, embedded, embedding_axes, export=export_by_name))
    # The text alone goes first, since a prompt with pictures is long. Then the other prompts, and their next token.
    steps = [
        call
        for number, call in enumerate(split.calls[DECODER])
        if number < VERIFIED_STEPS or number % VERIFIED_STEPS < 2
    ]
    facts = hub.decoder_facts(steps[0], is_causal=not chain.type_inputs)
    samples = steps + around_switches(hub.model, steps[0])
    model = hub.model
    describing = Describing(
        model.config, model.generation_config, hub.examples.tokenizer, steps[0], chain, all_prompts[0].preprocessor
    )
    return [*blueprints, blueprint_of(DECODER, samples, _decoder_axes(steps[0], chain), describing, decoder=facts)]


def _can_be_resized(call: Sample) -> bool:
    """Whole numbers may tell the sizes of the other inputs. A mask does not."""
    return all(value.is_floating_point() or name.endswith("_mask") for name, value in call.items())


def _decoder_axes(call: Sample, chain: Chain) -> FreeAxes:
    axes = decoder_axes(call)
    if chain.has_positions:
        last = call["position_ids"].dim() - 1
        axes["position_ids"] = {last - 1: BATCH, last: LENGTH}
    for name in chain.type_inputs:
        axes[name] = axes["attention_mask"]
    return axes


def _whole_hints(hub: HubModel, prompts: Prompts, samples: list[Sample]) -> Hints:
    """--data gives the items for the first tower."""
    load: Callable[[], Any] = functools.cache(hub.loaded.load_again)

    def completed(given: Sample) -> Sample:
        if TOKENS in given:
            return given
        with torch.no_grad():
            ids: Tensor = generate(load(), given, TOKENS_OF_AN_EXAMPLE).sequences[:, -TOKENS_OF_AN_EXAMPLE:]
        return given | {TOKENS: ids}

    # Examples are gone through several times, and generating takes far longer than processing.
    known_tokens: dict[tuple[Example, ...], Tensor] = {}

    def from_examples(given: Sample) -> Sample:
        paths: list[Path] = given["paths"]
        texts: list[Text] = given.get("texts") or [Text(prompts.questions[-1])] * len(paths)
        prompt = prompts.of([text.first for text in texts], [[prompts.read(path)] for path in paths], {})
        key: tuple[Example, ...] = (*paths, *texts)
        if key not in known_tokens:
            known_tokens[key] = completed(prompt)[TOKENS]
        return prompt | {TOKENS: known_tokens[key]}

    encoders: dict[Medium, Any] = {}
    if prompts.preprocessor:
        encoders[prompts.tower.medium] = lambda paths, _: {"paths": list(paths)}
        encoders[Medium.TEXT] = lambda texts, _: {"texts": list(texts)}
    free_axes = {}
    for name, value in samples[0].items():
        free_axes[name] = {axis: axis_symbol(name, axis) for axis in range(value.dim())}
    return Hints(
        samples[0],
        free_axes,
        further=samples[1:],
        origin=prompts.origin,
        feeder=Feeder(encoders, from_examples, optional=[Medium.TEXT]),
        complete=completed,
        is_stock=not hub.recipe.trust,
    )
