"""A folder of one diffusers network. With no pipeline to call it, its inputs follow from its arguments and config."""

import contextlib
import dataclasses
import inspect
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from freezecli.base.errors import UsageError
from freezecli.core.model import FreeAxes, Hints, Sample
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import EagerRunner
from freezecli.formats.python.hub.checkpoint import Checkpoint
from freezecli.formats.python.hub.diffusion.loading import Networks, load_component
from freezecli.formats.python.hub.diffusion.networks import blueprints_of, is_autoencoder, parts_of, with_plain_results
from freezecli.formats.python.hub.examples import BATCH, blotches
from freezecli.formats.python.parts.cutting import CPU, Cutting, Whole
from freezecli.formats.python.user_code import find_inputs
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs.samples import Trial, at_sizes, generate, symbol_sizes

HEIGHT, WIDTH, LENGTH = sympy.symbols("height width length")
ROWS, TOKENS = 2, 8
USUAL_SIDE = 64
# An autoencoder has only convolutions and attention, so a small picture shows as much as a large one.
LARGEST_PICTURE = 128
TEXT_WIDTH_KEYS = ("encoder_hid_dim", "caption_channels", "joint_attention_dim", "cross_attention_dim")
# Sizes and crops, which SDXL is conditioned on.
TIME_IDS = 6


def component_blueprints(checkpoint: Checkpoint, recipe: Recipe, output: Path | None) -> list[Blueprint]:
    networks = load_component(checkpoint, output)
    if is_autoencoder(networks.modules[""]):
        return _encoder_and_decoder(networks)

    hints = _own_or_usual_inputs(checkpoint.name, with_plain_results(networks.copies()[""], ()), recipe)
    spare_axes = () if recipe.inputs else (HEIGHT, WIDTH, LENGTH)
    return [
        Blueprint(
            checkpoint.name,
            networks.files,
            lambda: with_plain_results(networks.copies()[""], hints.sample),
            dataclasses.replace(hints, is_stock=True),
            write_sidecars=networks.write_sidecars,
            warnings=checkpoint.warnings,
            spare_axes=spare_axes,
            weight_file=networks.weight_file,
        )
    ]


def _own_or_usual_inputs(name: Path, network: nn.Module, recipe: Recipe) -> Hints:
    """The user's decide if they are all that it needs. Otherwise they only change some of the usual ones."""
    try:
        return find_inputs(name, network, recipe)
    except UsageError:
        with contextlib.suppress(KeyError, TypeError):  # its config has other keys
            hints = _usual_inputs(network)
            if Trial(EagerRunner(network, CPU), {"forward": []}).accepts(hints.sample):
                return hints
        raise


def _sides(config: Any) -> tuple[int, int]:
    size = config.get("sample_size") or USUAL_SIDE
    if isinstance(size, int):
        return size, size
    return size[-2], size[-1]


def _usual_inputs(network: Any) -> Hints:
    config = network.config
    parameters = list(inspect.signature(network.forward).parameters)
    shapes: dict[str, tuple[Any, ...]] = {parameters[0]: (BATCH, config["in_channels"], HEIGHT, WIDTH)}
    text_widths = [config[key] for key in TEXT_WIDTH_KEYS if config.get(key)]
    if "encoder_hidden_states" in parameters and text_widths:
        shapes["encoder_hidden_states"] = (BATCH, LENGTH, text_widths[0])
    if "pooled_projections" in parameters:
        shapes["pooled_projections"] = (BATCH, config["pooled_projection_dim"])
    if config.get("time_cond_proj_dim"):
        shapes["timestep_cond"] = (BATCH, config["time_cond_proj_dim"])
    if "controlnet_cond" in parameters:
        scale = 2 ** (len(config["conditioning_embedding_out_channels"]) - 1)
        shapes["controlnet_cond"] = (BATCH, config["conditioning_channels"], scale * HEIGHT, scale * WIDTH)
    if config.get("addition_embed_type") == "text_time":
        width = config["projection_class_embeddings_input_dim"] - TIME_IDS * config["addition_time_embed_dim"]
        shapes["added_cond_kwargs.text_embeds"] = (BATCH, width)
        shapes["added_cond_kwargs.time_ids"] = (BATCH, TIME_IDS)
    sizes = dict(zip((BATCH, LENGTH, HEIGHT, WIDTH), (ROWS, TOKENS, *_sides(config)), strict=True))
    sample: Sample = {}
    free_axes: FreeAxes = {}
    for name, shape in shapes.items():
        sample[name] = generate(name, [int(sympy.sympify(size).subs(sizes)) for size in shape], torch.float32)
        free_axes[name] = {axis: size for axis, size in enumerate(shape) if not isinstance(size, int)}
    for name, values in _steps_and_labels(config, parameters).items():
        sample[name] = values
        if values.dim():
            free_axes[name] = {0: BATCH}
    in_order = sorted(sample, key=lambda name: parameters.index(name.partition(".")[0]))
    return Hints({name: sample[name] for name in in_order}, free_axes, origin="made up")


def _steps_and_labels(config: Any, parameters: list[str]) -> dict[str, Tensor]:
    """As pipelines give them: one step for a UNet, one for each row otherwise, and fractions under flow matching."""
    inputs = {}
    if "pooled_projections" in parameters:
        inputs["timestep"] = torch.tensor([617.5, 40.25])
    elif parameters[0] == "sample":
        inputs["timestep"] = torch.tensor(617)
    else:
        inputs["timestep"] = torch.tensor([617, 40])
    classes = config.get("num_class_embeds") or config.get("num_embeds_ada_norm")
    if "class_labels" in parameters and classes:
        inputs["class_labels"] = torch.tensor([0, classes - 1])
    return {name: values for name, values in inputs.items() if name in parameters}


class _RoundTrip(nn.Module):
    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.vae: Any = networks.copies()[""]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        encoded = self.vae.encode(x)[0]
        latents = encoded if isinstance(encoded, Tensor) else encoded.mode()
        return {"latents": latents, "sample": self.vae.decode(latents)[0]}


def _encoder_and_decoder(networks: Networks) -> list[Blueprint]:
    autoencoder: Any = networks.modules[""]
    sides = [min(side, LARGEST_PICTURE) for side in _sides(autoencoder.config)]
    sample = {"x": 2 * blotches(ROWS, autoencoder.config.get("in_channels", 3), sides) - 1}
    free_axes: FreeAxes = {"x": {0: BATCH, 2: HEIGHT, 3: WIDTH}}
    hints = Hints(sample, free_axes, origin="made up", is_stock=True)
    whole = Whole(networks.checkpoint.name, lambda: _RoundTrip(networks), hints, "encoding and decoding a picture")
    decoder, encoder = parts_of("vae", autoencoder)
    cutting = Cutting(whole, [encoder, decoder])
    sizes = symbol_sizes(sample, free_axes)
    cutting.vary({axis: [at_sizes(sample, free_axes, sizes | {axis: 2 * size})] for axis, size in sizes.items()})
    cuts, pipeline = cutting.finish()
    return blueprints_of(networks, whole.load, cuts, dataclasses.replace(pipeline, entry=encoder.name))
