"""The blueprints of a hub model: one for most, and one for each part of those that are a pipeline."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from freezecli.base.errors import FreezeError, UnsupportedError, UsageError, cause_of, is_out_of_memory
from freezecli.base.origins import PIPELINE_INDEX
from freezecli.core.model import Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.hub import caching
from freezecli.formats.python.hub.checkpoint import CONFIG, Checkpoint, find_checkpoint
from freezecli.formats.python.hub.decoders import decoder_blueprint
from freezecli.formats.python.hub.encoder_decoders import encoder_decoder_blueprints
from freezecli.formats.python.hub.hub_model import HubModel, without_cache
from freezecli.formats.python.hub.loading import kind_of_input
from freezecli.formats.python.hub.multimodal.blueprints import multimodal_blueprints
from freezecli.formats.python.hub.multimodal.prompts import prompts_for
from freezecli.formats.python.hub.multimodal.splitting import ONE, TEXT_ALONE, TWO_ROWS
from freezecli.formats.python.hub.multimodal.towers import VISION, towers_of
from freezecli.formats.python.hub.stages import PROMPT_LENGTH
from freezecli.recipe.schema import Recipe


def hub_blueprints(name: Path, recipe: Recipe, output: Path | None = None) -> list[Blueprint]:
    """`output` is where a job is going to write the model."""
    checkpoint = find_checkpoint(name, trust=recipe.trust)
    if checkpoint.fetch(PIPELINE_INDEX) or "_diffusers_version" in checkpoint.settings(CONFIG):
        return _of_diffusers(checkpoint, recipe, output)
    hub = HubModel(checkpoint, recipe, output)
    with torch.no_grad():
        if _has_towers(hub) and not hub.model.config.is_encoder_decoder:
            with _failing_as(functools.partial(_no_parts, name)):
                return multimodal_blueprints(hub)
        with _failing_as(functools.partial(_cannot_run, name)):
            samples = _samples_for(hub)
            hub.refuse_leaving_out(samples[0])
            if hub.embedder or not hub.model.can_generate():
                return [_whole(hub, samples)]
        with _failing_as(functools.partial(_no_cache, name)):
            if hub.model.config.is_encoder_decoder:
                return encoder_decoder_blueprints(hub, samples)
            return [decoder_blueprint(hub)]


def _has_towers(hub: HubModel) -> bool:
    """A task for text alone asks to drop them."""
    model = hub.model
    task = hub.recipe.task
    generates = model.can_generate() and not hub.embedder
    return bool(generates and towers_of(model) and not (task and kind_of_input(task) == "text"))


def _samples_for(hub: HubModel) -> list[Sample]:
    """An encoder may have places for pictures in its text."""
    if _has_towers(hub) and VISION.is_in(hub.model):
        prompts = prompts_for(hub, VISION)
        return [prompts.example(TWO_ROWS), prompts.example(ONE)]
    return hub.examples.to_verify()


def _of_diffusers(checkpoint: Checkpoint, recipe: Recipe, output: Path | None) -> list[Blueprint]:
    if recipe.task:
        raise UsageError(f"--task is for a transformers model, and {checkpoint.name} is none", "Leave it out.")
    try:
        from freezecli.formats.python.hub.diffusion.components import component_blueprints
        from freezecli.formats.python.hub.diffusion.pipelines import pipeline_blueprints
    except ImportError as error:
        hint = "Install freezecli with its extra, as in `pip install '.[diffusers]'`."
        raise UsageError(f"{checkpoint.name} needs diffusers: {cause_of(error)}", hint) from error
    if checkpoint.present(PIPELINE_INDEX):
        return pipeline_blueprints(checkpoint, recipe, output)
    return component_blueprints(checkpoint, recipe, output)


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


def _no_parts(name: Path, cause: str) -> UnsupportedError:
    return UnsupportedError(f"{name} does not split into towers, an embedding and a decoder: {cause}", TEXT_ALONE)


def _no_cache(name: Path, cause: str) -> UnsupportedError:
    hint = "Only transformers' common cache can be written. `--task feature-extraction` writes the model without one."
    return UnsupportedError(f"{name} does not generate through a plain cache: {cause}", hint)


def _whole(hub: HubModel, samples: list[Sample]) -> Blueprint:
    examples = hub.examples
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


def _plain_forward(model: Any, settings: dict[str, bool], has_pooler: bool) -> caching.Forward:
    forward = model.forward
    unwanted = {"past_key_values", "loss"}
    if not has_pooler:
        unwanted.add("pooler_output")

    def run(**inputs: Tensor) -> dict[str, Tensor]:
        outputs = forward(**inputs, **settings, return_dict=True)
        return {name: value for name, value in outputs.items() if name not in unwanted and isinstance(value, Tensor)}

    return run
