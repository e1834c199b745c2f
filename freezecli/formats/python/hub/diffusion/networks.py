"""The parts that a network of diffusers becomes, and their blueprints."""

import copy
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from freezecli.core.pipeline import Pipeline
from freezecli.formats.python.capture import Blueprint
from freezecli.formats.python.eager import in_plain_containers
from freezecli.formats.python.hub.diffusion.loading import Networks
from freezecli.formats.python.hub.examples import BATCH
from freezecli.formats.python.parts.cutting import Cut
from freezecli.formats.python.parts.intercepting import Arguments, Function, Part

# The field in which an autoencoder returns a distribution. The file gives the tensor that it is made from.
DISTRIBUTION = "latent_dist"


def is_autoencoder(network: nn.Module) -> bool:
    return hasattr(network, "encode") and hasattr(network, "decode")


def parts_of(name: str, network: nn.Module) -> list[Part]:
    if is_autoencoder(network):
        return [_Method(f"{name}_decoder", name, "decode"), _Method(f"{name}_encoder", name, "encode")]
    if hasattr(network, "forward_onnx"):
        return [_SafetyChecker(name, name)]
    return [_Method(name, name)]


@dataclass(frozen=True)
class _Method(Part):
    """Its file has named results, whatever the pipeline asks for."""

    # Filled in by the first call.
    distribution_classes: list[type] = field(default_factory=list)

    def arguments_for_file(self, given: Arguments) -> Arguments:
        arguments = dict(given)
        if "return_dict" in given:
            arguments["return_dict"] = True
        if "generator" in given:
            arguments["generator"] = None
        return arguments

    def compute(self, module: nn.Module, function: Function, arguments: Arguments) -> Any:
        results = super().compute(module, function, arguments)
        distribution = getattr(results, DISTRIBUTION, None)
        if distribution is not None:
            self.distribution_classes[:] = [type(distribution)]
            results[DISTRIBUTION] = distribution.parameters
        return results

    def for_caller(self, module: nn.Module, computed: Any, given: Arguments) -> Any:
        if self.distribution_classes:
            computed = copy.copy(computed)
            computed[DISTRIBUTION] = self.distribution_classes[0](computed[DISTRIBUTION])
        if given.get("return_dict") is False:
            return computed.to_tuple()
        return computed


class _SafetyChecker(Part):
    """Its `forward` works in numpy. The file is its form for ONNX, and only says which pictures to blank."""

    def arguments_for_file(self, given: Arguments) -> Arguments:
        return {"clip_input": given["clip_input"]}

    def compute(self, module: Any, function: Function, arguments: Arguments) -> dict[str, Tensor]:
        pixels = arguments["clip_input"]
        _, is_flagged = module.forward_onnx(pixels, torch.zeros_like(pixels[:, 0, 0]))
        return {"has_nsfw_concepts": is_flagged}

    def for_caller(self, module: nn.Module, computed: Any, given: Arguments) -> Any:
        images = given["images"]
        flags = computed["has_nsfw_concepts"].tolist()
        for position, is_flagged in enumerate(flags):
            if is_flagged:
                images[position] = images[position] * 0
        return images, flags


def with_plain_results(network: nn.Module, inputs: Collection[str]) -> nn.Module:
    """A denoiser's result has the name of its input. Programs that run one from ONNX know it as `out_sample`."""
    forward = network.forward

    @functools.wraps(forward)
    def renaming(*args: Any, **kwargs: Any) -> Any:
        results = in_plain_containers(forward(*args, **kwargs), keeps_fields=True)
        if not isinstance(results, dict):
            return results
        return {f"out_{name}" if name in inputs else name: value for name, value in results.items()}

    network.forward = renaming
    return network


def blueprints_of(
    networks: Networks, load_whole: Callable[[], nn.Module], cuts: Sequence[Cut], pipeline: Pipeline
) -> list[Blueprint]:
    def blueprint_of(cut: Cut) -> Blueprint:
        sizes = [size for axes in (cut.hints.free_axes or {}).values() for size in axes.values()]
        return Blueprint(
            networks.checkpoint.name,
            networks.files,
            lambda: with_plain_results(cut.take(load_whole()), cut.hints.sample),
            cut.hints,
            part=cut.name,
            pipeline=pipeline,
            write_sidecars=networks.write_sidecars,
            warnings=[*networks.checkpoint.warnings, *cut.warnings],
            spare_axes=[size for size in sizes if BATCH not in size.free_symbols],
            weight_file=networks.weight_file,
        )

    return list(map(blueprint_of, cuts))
