"""A diffusers pipeline: it runs for a few steps from a seed, and each network that it calls becomes a part."""

import contextlib
import dataclasses
import functools
import inspect
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy
import sympy
import torch
from torch import Tensor, nn

from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.names import listing
from freezecli.core.examples import Example, Feeder, Medium, Text
from freezecli.core.model import Hints, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.hub.checkpoint import Checkpoint
from freezecli.formats.python.hub.diffusion.loading import Networks, load_pipeline, pipeline_with
from freezecli.formats.python.hub.diffusion.networks import blueprints_of, is_autoencoder, parts_of
from freezecli.formats.python.hub.examples import BATCH, SENTENCES, blotches
from freezecli.formats.python.parts.cutting import Cutting, Variants, Whole
from freezecli.recipe.schema import Recipe

# The fewest that every scheduler takes.
STEPS = 4
SIDES = sympy.symbols("height width")
BUILT_IN_EXAMPLES, EXAMPLES_IN_A_RUN = 16, 2
PICTURE_ARGUMENTS = ("image", "control_image", "mask_image")
USUAL_SIDE = 512


class _Running(nn.Module):
    """The pipeline as a module, with its networks as submodules."""

    def __init__(self, pipeline: Any, networks: Networks, *, needs_pictures: bool) -> None:
        super().__init__()
        copies = networks.copies()
        for name, network in copies.items():
            self.add_module(name, network)
        self._pipeline = pipeline_with(pipeline, copies)
        self._needs_pictures = needs_pictures

    def forward(self, seeds: Tensor, **given: Any) -> dict[str, Tensor]:
        """`seeds` has a row for each result. What an autoencoder decodes, it also encodes again."""
        arguments = self._arguments(seeds.flatten().tolist()) | given
        if self._needs_pictures:
            arguments |= self._pictures(len(seeds), given)
        accepted = _accepted_by(self._pipeline)
        coders = {name: network for name, network in self.named_children() if is_autoencoder(network)}
        decoded: dict[str, Tensor] = {}
        with contextlib.ExitStack() as patches:
            for name, coder in coders.items():
                noting = functools.partial(_noting, coder.decode, decoded, name)
                patches.enter_context(mock.patch.object(coder, "decode", noting))
            returned = self._pipeline(**{name: value for name, value in arguments.items() if name in accepted})
        name, made = next(iter(returned.items()))
        results = {name: made if isinstance(made, Tensor) else torch.as_tensor(numpy.asarray(made))}
        for name, pictures in decoded.items():
            encoded = coders[name].encode(pictures)[0]  # type: ignore[operator]
            results[f"{name}_latents"] = encoded if isinstance(encoded, Tensor) else encoded.mode()
        return results

    def _arguments(self, seeds: list[int]) -> dict[str, Any]:
        return {
            "generator": torch.Generator().manual_seed(zlib.crc32(str(seeds).encode())),
            "num_inference_steps": STEPS,
            "output_type": "pt",
            "batch_size": len(seeds),
            "class_labels": [seed * 37 % _count_classes(self._pipeline) for seed in seeds],
        }

    def _pictures(self, count: int, given: dict[str, Any]) -> dict[str, Tensor]:
        side = _native_side(self._pipeline)
        pictures = blotches(count, 3, (given.get("height", side), given.get("width", side)))
        return {"image": pictures, "control_image": pictures, "mask_image": (pictures[:, :1] > 0.5).float()}


def _noting(decode: Any, decoded: dict[str, Tensor], name: str, *args: Any, **kwargs: Any) -> Any:
    results = decode(*args, **kwargs)
    decoded[name] = results if isinstance(results, Tensor) else results[0].clone()
    return results


def _accepted_by(pipeline: Any) -> set[str]:
    return set(inspect.signature(pipeline.__call__).parameters)


def _denoiser_config(pipeline: Any) -> Any:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    return getattr(denoiser, "config", {})


def _count_classes(pipeline: Any) -> int:
    config = _denoiser_config(pipeline)
    return int(config.get("num_class_embeds") or config.get("num_embeds_ada_norm") or 1)


def _native_side(pipeline: Any) -> int:
    side = getattr(pipeline, "default_sample_size", None) or _denoiser_config(pipeline).get("sample_size")
    if not isinstance(side, int):
        return USUAL_SIDE
    return side * int(getattr(pipeline, "vae_scale_factor", 1))


def pipeline_blueprints(checkpoint: Checkpoint, recipe: Recipe, output: Path | None) -> list[Blueprint]:
    pipeline, networks = load_pipeline(checkpoint, output)
    accepted = _accepted_by(pipeline)
    parts = [part for name, network in networks.modules.items() for part in parts_of(name, network)]

    def start(*, needs_pictures: bool) -> tuple[Whole, Cutting]:
        load = functools.partial(_Running, pipeline, networks, needs_pictures=needs_pictures)
        hints = _hints("prompt" in accepted, has_real_examples=not needs_pictures)
        whole = Whole(checkpoint.name, load, hints, f"{STEPS} denoising steps from a seed")
        return whole, Cutting(whole, parts)

    try:
        whole, cutting = start(needs_pictures=False)
    except UsageError as error:
        if accepted.isdisjoint(PICTURE_ARGUMENTS):
            raise _cannot_run(error) from error
        try:
            whole, cutting = start(needs_pictures=True)
        except UsageError as second_error:
            raise _cannot_run(second_error) from second_error
    uncalled = cutting.uncalled()
    if uncalled and (not recipe.parts or set(recipe.parts) & set(uncalled)):
        called = " ".join(f"--part {part.name}" for part in parts if part.name not in uncalled)
        message = f"the files of {checkpoint.name} would leave out {listing(uncalled)}, which a plain run does not call"
        raise UnsupportedError(message, f"To write the others, add: {called}")
    cutting.vary(_variants(accepted, next(iter(cutting.first_results.values()))), tries_all=False)
    cuts, chain = cutting.finish()
    return blueprints_of(networks, whole.load, cuts, dataclasses.replace(chain, takes_inputs=False))


def _cannot_run(error: UsageError) -> UnsupportedError:
    hint = "Write a module whose `forward` runs it, and name that as net.py:Net with --input and --part."
    return UnsupportedError(error.message, hint)


def _example(seeds: Sequence[int], *, takes_prompts: bool) -> Sample:
    sample: Sample = {"seeds": torch.tensor(seeds)[:, None]}
    if takes_prompts:
        sample["prompt"] = [SENTENCES[seed % len(SENTENCES)] for seed in seeds]
    return sample


def _hints(takes_prompts: bool, *, has_real_examples: bool) -> Hints:
    """Noise and a prompt are all that such a pipeline ever gets, unless it starts from a picture."""
    hints = Hints(
        _example([0], takes_prompts=takes_prompts),
        {"seeds": {0: BATCH}},
        origin="from a seed",
        is_stock=True,
        complete=_with_seeds,
    )
    if not has_real_examples:
        return hints
    starts = range(0, BUILT_IN_EXAMPLES, EXAMPLES_IN_A_RUN)
    calibration = [_example(range(start, start + EXAMPLES_IN_A_RUN), takes_prompts=takes_prompts) for start in starts]
    feeder = Feeder({Medium.TEXT: _prompts}, _with_seeds) if takes_prompts else None
    return dataclasses.replace(hints, calibration=calibration, feeder=feeder)


def _prompts(texts: Sequence[Example], _: bool) -> Sample:
    return {"prompt": [text.first for text in texts if isinstance(text, Text)]}


def _with_seeds(given: Sample) -> Sample:
    prompts = given.get("prompt", [""])
    if isinstance(prompts, str):
        prompts = [prompts]
    return {"seeds": torch.tensor([[zlib.crc32(prompt.encode())] for prompt in prompts])} | given


def _variants(accepted: set[str], result: Tensor) -> Variants:
    """Smaller pictures are tried first, since they cost less."""
    takes_prompts = "prompt" in accepted
    variants = {BATCH: [_example([1, 2], takes_prompts=takes_prompts)]}
    if not {"height", "width"} <= accepted:
        return variants
    first = _example([0], takes_prompts=takes_prompts) | dict(zip(map(str, SIDES), result.shape[-2:], strict=True))
    for side in SIDES:
        size = first[str(side)]
        variants[side] = [first | {str(side): size // 2}, first | {str(side): size * 2}]
    return variants
