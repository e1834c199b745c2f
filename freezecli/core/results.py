"""Arguments on their way into a model, and results on their way out."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from freezecli.base.errors import UsageError
from freezecli.base.names import did_you_mean, lies_in, listing

# The arguments of one call by name. Parts of a nested argument are named `state.0` or `features.image`.
Sample: TypeAlias = dict[str, Any]


class Fields(dict[str, Any]):
    """In a structure: a named tuple."""


@dataclass(frozen=True)
class Results:
    """What one call returned."""

    # Copies of the tensors and numbers, flattened and named.
    values: dict[str, Any]
    # The lists, dictionaries and Nones around them, with `...` for each value. None for a flat format.
    structure: Any = None
    # The values that depend on a random generator other than torch's.
    random: frozenset[str] = frozenset()
    # Those of them whose shape depends on it too.
    random_shapes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, returned: Any) -> "Results":
        return cls(snapshot(named_leaves(returned)), _structure(returned))


def fresh_copy(sample: Sample, device: torch.device) -> Sample:
    """Copy the arguments for one call, since a model may write to them."""
    return {name: _copied(value, device) for name, value in sample.items()}


def named_leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a result. Keys and fields name their values; positions give `output_0`, `output_1`.

    pytree would not do: to it, a subclass of a list or a mapping that nobody registered is one value.
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from named_leaves(part, f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from named_leaves(part, f"{name or 'output'}_{index}")
    else:
        yield name or "output", value


def snapshot(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Copy named results, since a later call may write to the tensors that this one returned."""
    values: dict[str, Any] = {}
    for name, value in leaves:
        while name in values:
            name += "_"
        if value is not None:
            values[name] = _copied(value, torch.device("cpu"))
    return values


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    return value


def _structure(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return Fields(_structure(value._asdict()))
    if isinstance(value, Mapping):
        return {key: _structure(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_structure(part) for part in value]
    if value is None:
        return None
    return ...


def without_fields(structure: Any) -> Any:
    """The structure with plain tuples in place of named ones."""
    if isinstance(structure, Fields):
        structure = list(structure.values())
    if isinstance(structure, dict):
        return {key: without_fields(part) for key, part in structure.items()}
    if isinstance(structure, list):
        return [without_fields(part) for part in structure]
    return structure


def is_chosen(name: str, patterns: Sequence[str]) -> bool:
    """Whether --keep-output names a result, or a container that holds it, as `output_1` holds `output_1_0`."""
    return lies_in(name, patterns) or any(re.match(rf"{re.escape(pattern)}_\d+(_|\.|$)", name) for pattern in patterns)


def choose_results(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not any(is_chosen(name, [pattern]) for name in names):
            hint = f"{did_you_mean(pattern, names)}Its results: {listing(names, 12)}."
            raise UsageError(f"--keep-output: the model has no result '{pattern}'", hint)
    return [name for name in names if is_chosen(name, patterns)]


def only(value: Any, is_kept: Callable[[Any], bool]) -> Any:
    """Nested results without some. A dictionary loses the key. A sequence has None there, so that no name changes."""
    if isinstance(value, Fields):
        return Fields({key: only(part, is_kept) for key, part in value.items()})
    if isinstance(value, dict):
        parts = {key: only(part, is_kept) for key, part in value.items()}
        return {key: part for key, part in parts.items() if _holds_something(part)}
    if isinstance(value, list | tuple):
        return type(value)(only(part, is_kept) for part in value)
    if value is not None and is_kept(value):
        return value
    return None


def _holds_something(value: Any) -> bool:
    return any(leaf is not None for _, leaf in named_leaves(value))
