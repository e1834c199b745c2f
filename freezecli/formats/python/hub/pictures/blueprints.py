"""The three blueprints, on the calls that the parts get while the model generates."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor

from freezecli.base.errors import UnsupportedError
from freezecli.core.examples import Example, Feeder, Medium, Text
from freezecli.core.model import FreeAxes, Hints, Runner, Sample
from freezecli.core.pipeline import FunctionRunner, Pipeline
from freezecli.data import media
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import nested
from freezecli.formats.python.hub import accounting, caching
from freezecli.formats.python.hub.decoders import LENGTH, VERIFIED_STEPS, around_switches, decoder_axes
from freezecli.formats.python.hub.examples import BATCH
from freezecli.formats.python.hub.hub_model import HubModel, without_cache
from freezecli.formats.python.hub.pictures import splitting
from freezecli.formats.python.hub.pictures.any_number import export_by_name, export_vision
from freezecli.formats.python.hub.pictures.generating import (
    DECODER,
    EMBEDDING,
    TOKENS,
    VISION,
    Chain,
    first_positions,
    generate,
    own_logits,
)
from freezecli.formats.python.hub.pictures.prompts import Prompts, made_up_picture
from freezecli.formats.python.parts.axes import RunShapes, free_axes_of
from freezecli.verify.inputs.samples import axis_symbol

FORWARDS = {
    VISION: splitting.vision_forward,
    EMBEDDING: splitting.embedding_forward,
    DECODER: splitting.decoder_forward,
}
IMAGE_TOKENS = sympy.Symbol("image_tokens")
QUESTIONS = ("What does the picture show, and where was it taken?", "Describe the picture.")
# For each example, the heights and widths of each row's pictures. The first has no picture.
PICTURE_SIZES: tuple[tuple[tuple[tuple[int, int], ...], ...], ...] = (
    ((), ()),
    # The vision part is captured on this one. With two, torch would take "all but the last" to be one.
    (((336, 224), (112, 224), (112, 112)),),
    (((224, 336),), ((224, 224),)),
    (((112, 336),),),
)
TOKENS_OF_AN_EXAMPLE = 8
# As a share of the largest logit.
TOLERANCE = 1e-3
TEXT_ALONE = "`--task text-generation` writes it for text alone."


def picture_blueprints(hub: HubModel) -> list[Blueprint]:
    model = hub.model
    prompts = Prompts(hub)
    examples = []
    for rows in PICTURE_SIZES:
        pictures = [[made_up_picture(*sides) for sides in row] for row in rows]
        examples.append(prompts.of(QUESTIONS[: len(rows)], pictures, is_brief=True))
    _refuse_leaving_out(hub, examples[-1])
    chain = _chain_for(hub, examples[-1])
    calls: dict[str, list[Sample]] = {name: [] for name in FORWARDS}
    wholes = [_record(hub, chain, prompt, calls) for prompt in examples]

    load = hub.loaded.load_again
    pipeline = Pipeline(
        "generating from pictures and text",
        _whole_hints(hub, prompts, [*wholes[1:], wholes[0]]),
        lambda: FunctionRunner(functools.partial(own_logits, load())),
        lambda parts: FunctionRunner(functools.partial(chain.logits, parts)),
        takes_inputs=False,
    )

    def blueprint_of(part: str, samples: list[Sample], free_axes: FreeAxes, **fields: Any) -> Blueprint:
        origin = f"recorded while generating, on prompts {prompts.origin}"
        hints = Hints(samples[0], free_axes, further=samples[1:], origin=origin, is_stock=not hub.recipe.trust)
        blueprint = hub.blueprint(FORWARDS[part], hints, part=part)
        warnings = [*blueprint.warnings, *prompts.warnings] if part == DECODER else []
        return dataclasses.replace(blueprint, pipeline=pipeline, warnings=warnings, **fields)

    # The text alone goes first, since a prompt with pictures is long. Then the last prompt, and its next token.
    steps = calls[DECODER][:VERIFIED_STEPS] + calls[DECODER][-VERIFIED_STEPS:][:2]
    embedding_axes: FreeAxes = {"input_ids": {0: BATCH, 1: LENGTH}, "image_features": {0: IMAGE_TOKENS}}
    embedded = [*calls[EMBEDDING][::VERIFIED_STEPS], calls[EMBEDDING][-1]]
    facts = hub.decoder_facts(steps[0], is_causal=not chain.type_inputs)
    return [
        blueprint_of(VISION, calls[VISION], _vision_axes(calls[VISION]), export=export_vision),
        blueprint_of(EMBEDDING, embedded, embedding_axes, export=export_by_name),
        blueprint_of(DECODER, steps + around_switches(model, steps[0]), _decoder_axes(steps[0], chain), decoder=facts),
    ]


def _refuse_leaving_out(hub: HubModel, prompt: Sample) -> None:
    name = hub.checkpoint.name
    accounting.refuse_dropped_weights(name, hub.loaded, head_is_chosen=bool(hub.recipe.task))
    run = functools.partial(hub.model, **prompt, **without_cache(hub.examples))
    accounting.refuse_unread(name, hub.model, list(prompt), run, None)


def _chain_for(hub: HubModel, prompt: Sample) -> Chain:
    model = hub.model
    pictures = {name: prompt[name] for name in splitting.picture_inputs_of(model) if name in prompt}
    features = splitting.vision_forward(model)(**pictures)["image_features"]
    inputs = splitting.embedding_forward(model)(prompt["input_ids"], features)
    inputs["attention_mask"] = prompt["attention_mask"]
    has_positions = "position_ids" in hub.examples.accepted
    if has_positions:
        inputs["position_ids"] = first_positions(model, prompt)
    step = splitting.decoder_forward(model)
    results = step(**inputs)
    type_inputs = []
    for name in splitting.TYPE_INPUTS:
        if name in prompt and not step(**inputs, **{name: prompt[name]})["logits"].equal(results["logits"]):
            type_inputs.append(name)
    empty = caching.emptied(caching.as_past(results))
    return Chain(model, list(pictures), features.shape[1], empty, has_positions, type_inputs)


def _record(hub: HubModel, chain: Chain, prompt: Sample, calls: dict[str, list[Sample]]) -> Sample:
    """Generate with the eager parts, and add their calls. Returns the prompt with the tokens that follow it."""

    def runner_for(part: str) -> Runner:
        forward = FORWARDS[part](hub.model)

        def run(sample: Sample) -> object:
            calls[part].append(sample)
            return forward(**nested(sample))

        return FunctionRunner(run)

    generated = generate(hub.model, prompt, VERIFIED_STEPS)
    whole = prompt | {TOKENS: generated.sequences[:, -VERIFIED_STEPS:-1]}
    logits = chain.logits({part: runner_for(part) for part in FORWARDS}, whole)["logits"]
    if hub.measure_cache(logits, torch.stack(generated.logits, 1)) > TOLERANCE:
        message = f"{hub.checkpoint.name} does more with a picture than put its features in the places of its tokens"
        raise UnsupportedError(message, TEXT_ALONE)
    return whole


def _vision_axes(calls: Sequence[Sample]) -> FreeAxes:
    return free_axes_of([RunShapes([{name: value.shape for name, value in call.items()} for call in calls])])


def _decoder_axes(call: Sample, chain: Chain) -> FreeAxes:
    axes = decoder_axes(call)
    if chain.has_positions:
        last = call["position_ids"].dim() - 1
        axes["position_ids"] = {last - 1: BATCH, last: LENGTH}
    for name in chain.type_inputs:
        axes[name] = axes["attention_mask"]
    return axes


def _whole_hints(hub: HubModel, prompts: Prompts, samples: list[Sample]) -> Hints:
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
        paths: list[Path] = given["pictures"]
        texts: list[Text] = given.get("texts") or [Text(QUESTIONS[-1])] * len(paths)
        prompt = prompts.of([text.first for text in texts], [[media.read_picture(path, 3)] for path in paths])
        key: tuple[Example, ...] = (*paths, *texts)
        if key not in known_tokens:
            known_tokens[key] = completed(prompt)[TOKENS]
        return prompt | {TOKENS: known_tokens[key]}

    encoders: dict[Medium, Any] = {}
    if prompts.image_processor:
        encoders[Medium.PICTURE] = lambda paths, _: {"pictures": list(paths)}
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
