"""The interpreter's values: FX nodes for tensors and for numbers not known until run time, else plain Python."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported.graph.nodes import type_text
from freezecli.formats.torchscript._torch import Module, Type

Path = tuple[Any, ...]


class CannotLift(Exception):
    """The code does something that a program cannot hold. The interpreter adds the module and the line."""

    hint = "`freezecli freeze` keeps such code as it is."


class AxisFixed(CannotLift):
    """The code allows only one size for an axis that was to stay free."""

    hint = "Give that axis a fixed size in --input."


class Raised(Exception):
    """The model raises on the path being followed."""

    def __init__(self, message: str, requirement: str) -> None:
        """`requirement` says that this does not happen, in words that may go into a file."""
        super().__init__(message)
        self.requirement = requirement


@dataclass(eq=False)
class Instance:
    """A module, or an instance of a TorchScript class, which has no handle."""

    path: str
    type: Type
    handle: Module | None = None
    fields: dict[str, Any] = field(default_factory=dict)


class Uninitialized:
    """Stands for a variable on the paths that never read it."""


@dataclass(frozen=True)
class Conflict:
    """A value that the arms of a branch disagree on. That matters only if something reads it."""

    error: Exception


@dataclass(frozen=True)
class Appended:
    """In a list: any number of elements, as one tensor. None while a loop runs that fills it on its way out."""

    stacked: fx.Node | None
    holds_numbers: bool = False


def is_tensor(value: object) -> bool:
    return isinstance(value, fx.Node) and isinstance(value.meta["val"], torch.Tensor)


def fake_of(value: Any) -> Any:
    return value.meta["val"] if isinstance(value, fx.Node) else value


def number_type(value: object) -> type | None:
    """bool, int or float, for a plain or symbolic number."""
    plain = type(fake_of(value))
    symbolic: dict[type, type] = {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
    return plain if plain in (bool, int, float) else symbolic.get(plain)


def parts_of(value: object) -> Mapping[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Appended):
        return {"stacked": value.stacked}
    return value if isinstance(value, dict) else None


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    parts = parts_of(value)
    if parts is None:
        yield path, value
        return
    for key, part in parts.items():
        yield from leaves(part, (*path, key))


def map_leaves(value: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    parts = parts_of(value)
    if parts is None:
        return function(path, value)
    return _rebuilt(value, {key: map_leaves(part, function, (*path, key)) for key, part in parts.items()})


def differences(first: Any, second: Any, path: Path = ()) -> Iterator[tuple[Path, Any, Any]]:
    """The places where two values differ, going as deep as their structures agree."""
    if first is second:
        return
    ours, theirs = parts_of(first), parts_of(second)
    if ours is not None and theirs is not None and _keys(first, ours) == _keys(second, theirs):
        for key in ours:
            yield from differences(ours[key], theirs[key], (*path, key))
    elif ours is not None or type(first) is not type(second) or first != second:
        yield path, first, second


def _keys(value: Any, parts: Mapping[Any, Any]) -> list[Any]:
    """Two lists of one length still differ as a whole if only one of them holds a run of elements."""
    return [(key, isinstance(value, list) and isinstance(part, Appended)) for key, part in parts.items()]


def value_at(value: Any, path: Path) -> Any:
    for key in path:
        value = (parts_of(value) or {})[key]
    return value


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy of the value with one place changed. Parts off the path keep their identity."""
    if not path:
        return new
    return _rebuilt(value, {**(parts_of(value) or {}), path[0]: replaced(value_at(value, path[:1]), path[1:], new)})


def _rebuilt(like: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(like, dict):
        return parts
    if isinstance(like, Appended):
        return Appended(parts["stacked"], like.holds_numbers)
    return list(parts.values()) if isinstance(like, list) else tuple(parts.values())


def describe(value: object) -> str:
    fake = fake_of(value)
    if isinstance(fake, torch.Tensor):
        return type_text(fake)
    if isinstance(value, list | tuple | dict):
        return f"a collection of {len(value)}"
    if kind := number_type(value):
        return kind.__name__
    return f"module '{value.path}'" if isinstance(value, Instance) else repr(value)


class World:
    """Every list, dictionary and object that some code can reach, so that what it does to them can be undone."""

    def __init__(self, roots: list[Any]) -> None:
        found: dict[int, Any] = {}
        while roots:
            value = roots.pop()
            value = value.fields if isinstance(value, Instance) else value
            if isinstance(value, list | dict | tuple) and id(value) not in found:
                found[id(value)] = value
                roots.extend(value.values() if isinstance(value, dict) else value)
        self._containers = [value for value in found.values() if not isinstance(value, tuple)]

    def contents(self) -> tuple[Any, ...]:
        return tuple(container.copy() for container in self._containers)

    def restore(self, contents: tuple[Any, ...]) -> None:
        for container, content in zip(self._containers, contents, strict=True):
            container.clear()
            if isinstance(container, dict):
                container.update(content)
            else:
                container.extend(content)
