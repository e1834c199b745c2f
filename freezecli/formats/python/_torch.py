"""torch's private names for models that are Python code."""

import collections
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# The dictionaries in which a module keeps what looks like its attributes.
REGISTRIES = ("_parameters", "_buffers", "_modules")


def is_torchscript(module: nn.Module) -> bool:
    return any(cls.__name__ == "ScriptModule" for cls in type(module).__mro__)


def versions_in(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a state dict records of each module, by its path."""
    return dict(getattr(state, "_metadata", None) or {})


def with_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    versioned = collections.OrderedDict(state)
    versioned._metadata = dict(versions)
    return versioned


def attributes_of(module: nn.Module) -> dict[str, Any]:
    """With its parameters, buffers and submodules."""
    attributes = {name: value for name, value in vars(module).items() if name not in REGISTRIES}
    for registry in REGISTRIES:
        attributes.update(getattr(module, registry).items())
    return attributes


def is_buffer(holder: object, name: str) -> bool:
    return isinstance(holder, nn.Module) and name in holder._buffers


def write_count(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
