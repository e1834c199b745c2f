"""Call a torch.nn.Module with a sample."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from freezecli.base.names import join
from freezecli.core.model import Results, Sample
from freezecli.core.results import fresh_copy
from freezecli.formats.exported._torch import own_tensors
from freezecli.formats.python import _torch


def copy_of(module: nn.Module, twins: Mapping[int, torch.Tensor] | None = None) -> nn.Module:
    """`twins` has tensors that need no copying, by the ids of those whose place they take."""
    computed = dict(twins or {})
    # torch refuses to copy a tensor that was computed from parameters, as `weight_norm` keeps one.
    for submodule in module.modules():
        for value in vars(submodule).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                computed[id(value)] = value.detach().clone()
    return copy.deepcopy(module, computed)


def nested(sample: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that dotted names stand for: `state.0` is in a list, `features.image` in a dictionary."""
    groups: dict[str, Any] = {}
    for name, value in sample.items():
        head, is_nested, rest = name.partition(".")
        if is_nested:
            groups.setdefault(head, _Group())[rest] = value
        else:
            groups[name] = value
    for name, value in groups.items():
        if isinstance(value, _Group):
            groups[name] = _container(nested(value))
    return groups


class _Group(dict[str, Any]):
    """The parts of one argument."""


def _container(parts: dict[str, Any]) -> Any:
    if parts.keys() == set(map(str, range(len(parts)))):
        return [parts[key] for key in sorted(parts, key=int)]
    return parts


def call_arguments(module: nn.Module, sample: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """By position as far as `forward` allows, since that is how a captured program must then be called."""
    named = nested(sample)
    positional: list[Any] = []
    for parameter in inspect.signature(module.forward).parameters.values():
        if parameter.name not in named or parameter.kind is parameter.KEYWORD_ONLY:
            break
        value = named.pop(parameter.name)
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional.extend(value)
        else:
            positional.append(value)
    return tuple(positional), named


def in_plain_containers(value: Any, *, keeps_fields: bool) -> Any:
    """So that a file loads without the author's classes. A named tuple keeps its names or its order, not both."""
    if hasattr(value, "_asdict"):
        value = value._asdict() if keeps_fields else tuple(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: in_plain_containers(part, keeps_fields=keeps_fields) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [in_plain_containers(part, keeps_fields=keeps_fields) for part in value]
        if isinstance(value, tuple):
            return tuple(parts)
        return parts
    return value


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return value


class EagerRunner:
    def __init__(self, module: nn.Module, device: torch.device, numbers: Collection[str] = ()) -> None:
        """`numbers` are inputs that the model takes as Python numbers, though a sample may have them as tensors."""
        self._module = module.to(device)
        self._numbers = numbers
        self._device = device

    def bind(self, method: str, arguments: Sample) -> Callable[[], Any]:
        arguments = {name: _on(self._device, value) for name, value in arguments.items()}
        for name in self._numbers:
            if isinstance(arguments.get(name), torch.Tensor):
                arguments[name] = arguments[name].item()
        args, kwargs = call_arguments(self._module, arguments)

        def call() -> Any:
            with _torch.uncompiled():
                return self._module(*args, **kwargs)

        return call

    def prepare(self, method: str, sample: Sample) -> Callable[[], Any]:
        return self.bind(method, fresh_copy(sample, self._device))

    def call(self, method: str, sample: Sample) -> Results:
        with torch.no_grad():
            return Results.of(self.prepare(method, sample)())

    def tensors(self) -> Mapping[str, torch.Tensor]:
        tensors = {}
        for path, module in self._module.named_modules(remove_duplicate=False):
            tensors.update({join(path, name): tensor for name, tensor in own_tensors(module).items()})
        return tensors
