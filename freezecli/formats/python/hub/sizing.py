"""Work out from its config alone how much room a model needs, before a weight is downloaded or read."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import meta_device_safe_creation_ops

from freezecli.base import room
from freezecli.formats.python.hub.checkpoint import Checkpoint
from freezecli.formats.python.weight_file import ALIGNMENT, WeightFile
from freezecli.recipe.schema import Recipe


@dataclass(frozen=True)
class Destination:
    """Where a job is going to write a model, if anywhere."""

    output: Path | None
    # A lower bound, for a weight that is in the output.
    bytes_for_a_weight: float

    @classmethod
    def of(cls, recipe: Recipe, output: Path | None) -> "Destination":
        if output is None:
            return cls(None, 0)
        if recipe.dtype in ("float16", "bfloat16"):
            return cls(output, 2)
        # A job that quantizes first writes and checks a file in float32.
        return cls(output, 4)


def weight_file_for(checkpoint: Checkpoint, cls: Any, config: Any, destination: Destination) -> WeightFile:
    """A file with room for the model in float32. Refuses a model that cannot fit in memory or on disk."""
    try:
        config = config or checkpoint.load(getattr(cls, "config_class", None) or transformers.AutoConfig)
        outline = _without_weights(checkpoint, cls, config)
    except Exception:  # any kind, of a model's constructor; loading says why, or else keeps the weights in memory
        return WeightFile(room.scratch_folder(checkpoint.name, 0, destination.output), capacity=0)
    sizes = [parameter.nbytes for parameter in outline.parameters()]
    capacity = sum(weight.nbytes + ALIGNMENT for _, weight in outline.named_parameters(remove_duplicate=False))
    if getattr(config, "quantization_config", None):
        sizes = []  # its layers are replaced by smaller ones as it is loaded
    room.refuse_beyond_memory(checkpoint.name, _largest_copy(config, sizes), "for its largest weight in float32")
    written = int(_weights_in_any_output(outline) * destination.bytes_for_a_weight) if sizes else 0
    return WeightFile(room.scratch_folder(checkpoint.name, sum(sizes), destination.output, written), capacity)


def _without_weights(checkpoint: Checkpoint, cls: Any, config: Any) -> Any:
    config = copy.deepcopy(config)
    with torch.device("meta"), meta_device_safe_creation_ops():
        if issubclass(cls, nn.Module):
            return cls._from_config(config, dtype=torch.float32)
        options: dict[str, Any] = {"trust_remote_code": checkpoint.trust}
        if checkpoint.trust and checkpoint.repository and cls.__name__ in getattr(config, "auto_map", {}):
            is_from_elsewhere = "--" in config.auto_map[cls.__name__]
            options["code_revision"] = None if is_from_elsewhere else checkpoint.root.name
        return cls.from_config(config, dtype=torch.float32, **options)


def _largest_copy(config: Any, sizes: list[int]) -> int:
    """A weight is widened in memory. One that is float32 already goes from file to file."""
    if getattr(config, "dtype", None) in (torch.float16, torch.bfloat16):
        return max(sizes, default=0)
    return 0


def _weights_in_any_output(outline: Any) -> int:
    """Those of the longest stack of layers. Of a model with several towers, a task may need only a small one."""
    if outline.config.sub_configs:
        return 0
    stacks = [module for module in outline.modules() if isinstance(module, nn.ModuleList)]
    return max((sum(weight.numel() for weight in stack.parameters()) for stack in stacks), default=0)
