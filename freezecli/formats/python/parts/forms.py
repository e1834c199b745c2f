"""The one form that all calls of a part have: which of its arguments are inputs, and what the others are fixed at."""

import enum
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError
from freezecli.core.model import Sample
from freezecli.formats.python.eager import nested
from freezecli.formats.python.parts.intercepting import Arguments
from freezecli.verify.inputs.samples import dtype_name

NUMBERS = (int, float, bool)
CONSTANTS = (type(None), str, *NUMBERS, enum.Enum, torch.dtype, torch.device)


@dataclass(frozen=True)
class Outline:
    """What is kept of a tensor from every call."""

    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class FlatCall:
    # By dotted names, as a sample has them.
    leaves: dict[str, Any]
    structure: Any

    @classmethod
    def of(cls, arguments: Arguments) -> "FlatCall":
        leaves, structure = pytree.tree_flatten_with_path(arguments)
        return cls({".".join(map(_name_of, path)): value for path, value in leaves}, structure)

    def outlined(self) -> "FlatCall":
        leaves = dict(self.leaves)
        for name, value in leaves.items():
            if isinstance(value, Tensor):
                leaves[name] = Outline(tuple(value.shape), value.dtype)
        return FlatCall(leaves, self.structure)


def _name_of(key: Any) -> str:
    for attribute in ("key", "idx", "name"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def _kind_of(value: Any) -> str:
    if isinstance(value, Outline):
        return f"a {dtype_name(value.dtype)} tensor of {len(value.shape)} axes"
    if type(value) in NUMBERS:
        return f"a Python {type(value).__name__}"
    if isinstance(value, CONSTANTS):
        return repr(value)
    return f"a {type(value).__name__}"


@dataclass(frozen=True)
class CallForm:
    part: str
    first: FlatCall
    inputs: list[str]
    # The leaves that are no inputs, and are not the default of their parameter either.
    constants: dict[str, Any]

    @classmethod
    def of(
        cls, part: str, calls: Sequence[FlatCall], signature: inspect.Signature, *, keeps_numbers: bool
    ) -> "CallForm":
        """`calls` are outlined. A number that never changes is an input only with `keeps_numbers`."""
        first = calls[0]
        for call in calls:
            _refuse_another_form(part, first, call)
        inputs = []
        constants = {}
        for name, value in first.leaves.items():
            default = getattr(signature.parameters.get(name), "default", inspect.Parameter.empty)
            is_number = type(value) in NUMBERS
            if isinstance(value, Outline) or (is_number and any(call.leaves[name] != value for call in calls)):
                inputs.append(name)
            elif value is default or (
                isinstance(value, CONSTANTS) and type(value) is type(default) and value == default
            ):
                continue
            elif is_number and keeps_numbers:
                inputs.append(name)
            elif isinstance(value, CONSTANTS):
                constants[name] = value
            else:
                hint = "A file takes tensors and numbers, in lists, tuples and dictionaries. Name another module."
                raise UnsupportedError(f"'{part}' is given {_kind_of(value)} as '{name}'", hint)
        return cls(part, first, inputs, constants)

    @property
    def is_plain(self) -> bool:
        """Whether the inputs' names alone say how to call the part."""
        arguments = pytree.tree_unflatten(list(self.first.leaves), self.first.structure)
        for value in arguments.values():
            is_sequence = type(value) in (list, tuple) and value and all(isinstance(each, str) for each in value)
            if not (isinstance(value, str) or is_sequence):
                return False
        return not self.constants

    def sample_of(self, call: FlatCall) -> Sample:
        """Raises if the file is not made for such a call."""
        outlined = call.outlined()
        _refuse_another_form(self.part, self.first, outlined)
        for name, value in self.first.leaves.items():
            if name not in self.inputs and type(value) in NUMBERS and call.leaves[name] != value:
                raise _two_forms(self.part, f"'{name}' is {value} in one call, and {call.leaves[name]} in another")
        return {name: call.leaves[name] for name in self.inputs}

    def arguments_of(self, inputs: Mapping[str, Any]) -> Arguments:
        """`inputs` are nested as their dotted names say."""
        names = nested({name: name for name in self.inputs})
        values = pytree.tree_leaves({argument: inputs[argument] for argument in names})
        leaves = self.first.leaves | dict(zip(pytree.tree_leaves(names), values, strict=True))
        return pytree.tree_unflatten(list(leaves.values()), self.first.structure)  # type: ignore[no-any-return]


def _refuse_another_form(part: str, first: FlatCall, call: FlatCall) -> None:
    for name in first.leaves | call.leaves:
        kinds = [_kind_of(each.leaves[name]) if name in each.leaves else "absent" for each in (first, call)]
        if kinds[0] != kinds[1]:
            raise _two_forms(part, f"'{name}' is {kinds[0]} in one call, and {kinds[1]} in another")


def _two_forms(part: str, difference: str) -> UnsupportedError:
    hint = "A file has one signature. Pass the same kinds in each call, such as an empty tensor in place of None."
    return UnsupportedError(f"'{part}' is called in two ways: {difference}", hint)
