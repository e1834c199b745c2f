"""The Python variables that a model can reach, as they are at one moment.

These are the attributes of its modules, of their classes and of helper objects, and the globals, closures and default
arguments of its own functions.
"""

import collections
import contextlib
import functools
import hashlib
import inspect
import io
import logging
import pickle
import random
import re
import types
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from freezecli.base.installed import is_installed
from freezecli.base.names import join
from freezecli.formats.python import _torch

PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
# Their state changes with use, and a model's results do not come from it. torch's generator is a matter of chance.
IGNORED = (logging.Logger, logging.LoggerAdapter, torch.Generator, types.ModuleType, types.BuiltinFunctionType)
# A larger tensor is not copied, and is known to have changed by its count of writes.
MOST_COPIED_ELEMENTS = 1 << 20
# The keys and positions that lead to something inside containers.
Position = tuple[object, ...]


@dataclass(frozen=True, eq=False)
class TensorValue:
    tensor: Tensor
    writes: int
    copied: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorValue":
        copied = None
        if type(tensor) is Tensor and tensor.numel() <= MOST_COPIED_ELEMENTS:
            copied = tensor.detach().clone()
        writes = 0 if nn.parameter.is_lazy(tensor) else _torch.write_count(tensor)
        return cls(tensor, writes, copied)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorValue):
            return False
        if self.copied is not None and other.copied is not None:
            return are_equal(self.copied, other.copied)
        if self.tensor is other.tensor:
            return self.writes == other.writes
        return are_equal(self.tensor, other.tensor)


def are_equal(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN. A tensor without values, as capturing leaves behind, equals only itself."""
    if first is second:
        return True
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in (first, second)):
        return False
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_meta or first.is_mkldnn or first.is_nested:
        return True
    first = first.to_dense()
    second = second.to_dense()
    if torch.equal(first, second):
        return True
    return first.is_floating_point() and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


@dataclass
class Variable:
    # An object, a class, a Python module or a closure's cell. None for a default argument.
    holder: object
    holder_label: str
    name: str
    value: Any
    # What it holds, in a form that can be compared later. An object counts as its class, and has variables of its own.
    parts: dict[Position, object] = field(default_factory=dict)
    # Each container in it, with a shallow copy.
    containers: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def is_attribute(self) -> bool:
        """Whether code reads it as `holder.name`, and never by its bare name."""
        return not isinstance(self.holder, types.CellType | _Globals | None)

    def assign(self, value: object) -> None:
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif self.holder is not None:
            setattr(self.holder, self.name, value)

    def restore(self) -> None:
        for container, contents in self.containers:
            container.clear()
            if isinstance(container, dict | set):
                container.update(contents)
            else:
                container.extend(contents)
        for part in self.parts.values():
            if isinstance(part, TensorValue) and part.copied is not None:
                part.tensor.detach().copy_(part.copied)
        if inspect.getattr_static(self.holder, self.name, None) is not self.value:
            self.assign(self.value)


class Variables(dict[str, Variable]):
    """By label, as in `encoder.steps`, `Net.calls` or `net.CACHE`. Copies of a model have the same labels."""

    def __init__(self, model: nn.Module, package: str) -> None:
        """`package` is the model's own code even if it is installed."""
        super().__init__()
        self._model = model
        self._package = package
        self._seen: dict[int, object] = {}
        self.holder_labels: set[str] = set()
        self._pending = collections.deque[tuple[str, object]]([("", model)])
        while self._pending:
            label, holder = self._pending.popleft()
            if id(holder) not in self._seen:
                self._seen[id(holder)] = holder
                self.holder_labels.add(label)
                self._visit(label, holder)

    def changed_in(self, later: "Variables") -> list[str]:
        """An object that only one of the two has counts as a change of the variable that holds it."""
        changed = []
        for label, variable in (self | later).items():
            if label in self and label in later:
                if self[label].parts != later[label].parts:
                    changed.append(label)
            elif variable.holder_label in self.holder_labels and variable.holder_label in later.holder_labels:
                changed.append(label)
        return changed

    def restore(self) -> None:
        """Undo what calls have changed since."""
        now = Variables(self._model, self._package)
        for label in self.changed_in(now):
            if label in self:
                self[label].restore()
            elif not isinstance(now[label].holder, types.CellType):
                delattr(now[label].holder, now[label].name)

    def tensors(self) -> dict[str, Tensor]:
        found = {}
        for label, variable in self.items():
            for position, part in variable.parts.items():
                if isinstance(part, TensorValue):
                    found[_label_at(label, position)] = part.tensor
        return found

    def _visit(self, label: str, holder: object) -> None:
        if isinstance(holder, types.FunctionType):
            self._visit_function(holder)
        elif isinstance(holder, type):
            self._visit_class(holder)
        else:
            self._pending.append((type(holder).__qualname__, type(holder)))
            for name, value in _attributes(holder).items():
                self._add(holder, label, name, value)

    def _visit_class(self, cls: type) -> None:
        if not self._is_own(inspect.getmodule(cls)) and not any(map(self._is_own_function, vars(cls).values())):
            return
        self.holder_labels.add(cls.__qualname__)
        self._pending.extend((base.__qualname__, base) for base in cls.__bases__)
        for name, value in vars(cls).items():
            if not name.endswith("__") or name == "__call__":
                self._add(cls, cls.__qualname__, name, value)

    def _visit_function(self, function: types.FunctionType) -> None:
        label = function.__qualname__
        if wrapped := vars(function).get("__wrapped__"):
            self._pending.append((label, wrapped))
        if not self._is_own_function(function):
            return
        self.holder_labels.add(label)
        for name, value in vars(function).items():
            self._add(function, label, name, value)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the cell is still empty
                self._add(cell, label, name, cell.cell_contents)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            if parameter.default is not parameter.empty:
                self._add(None, label, name, parameter.default)
        self._add_globals(function.__globals__, list(names_in(function.__code__)), set())

    def _add_globals(self, scope: dict[str, Any], names: list[str], visited: set[int]) -> None:
        visited.add(id(scope))
        label = str(scope.get("__name__"))
        self.holder_labels.add(label)
        for name in names:
            value = scope.get(name)
            if isinstance(value, types.ModuleType):
                if self._is_own(value) and id(vars(value)) not in visited:
                    self._add_globals(vars(value), names, visited)
            elif name in scope and not name.endswith("__"):
                self._add(_Globals(scope), label, name, value)

    def _is_own(self, module: types.ModuleType | None) -> bool:
        file = getattr(module, "__dict__", {}).get("__file__")
        return module is not None and bool(file) and self._is_own_code(module.__name__, str(file))

    def _is_own_function(self, value: object) -> bool:
        return isinstance(value, types.FunctionType) and self._is_own_code(
            str(value.__globals__.get("__name__")), value.__code__.co_filename
        )

    def _is_own_code(self, module_name: str, file: str) -> bool:
        package = module_name.partition(".")[0]
        return package != "torch" and (package == self._package or not is_installed(file))

    def _add(self, holder: object, holder_label: str, name: str, value: object) -> None:
        label = join(holder_label, name)
        # The closures that one function made have one name.
        while label in self and isinstance(holder, types.CellType) and self[label].holder is not holder:
            label += "'"
        if label not in self:
            self[label] = Variable(holder, holder_label, name, value)
            self._take_apart(value, label, (), ())

    def _take_apart(self, value: Any, label: str, position: Position, outer: tuple[int, ...]) -> None:
        variable = self[label]
        if isinstance(value, PLAIN):
            # As text, so that NaN equals itself.
            variable.parts[position] = repr(value) if isinstance(value, float) else value
        elif isinstance(value, Tensor):
            variable.parts[position] = TensorValue.of(value)
        elif isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
            if id(value) in outer:
                return
            if isinstance(value, dict):
                variable.containers.append((value, dict(value)))
            elif not isinstance(value, tuple | frozenset):
                variable.containers.append((value, list(value)))
            variable.parts[position] = type(value).__name__
            for key, part in _items(value):
                self._take_apart(part, label, (*position, key), (*outer, id(value)))
        elif isinstance(value, IGNORED):
            variable.parts[position] = type(value).__name__
        else:
            variable.parts[position] = _summary(value)
            self._pending.extend((_label_at(label, position), inner) for inner in _objects_behind(value))


class _Globals:
    """A module's globals as attributes. The module itself may be in no list of modules."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.__dict__ = scope


def _label_at(label: str, position: Position) -> str:
    return ".".join([label, *map(str, position)])


def _comparable(key: object) -> object:
    if isinstance(key, (*PLAIN, tuple)):
        return key
    return id(key)


def _items(container: Any) -> list[tuple[object, object]]:
    if isinstance(container, Mapping):
        return [(_comparable(key), part) for key, part in container.items()]
    if isinstance(container, set | frozenset):
        return list(enumerate(sorted(container, key=repr)))
    return list(enumerate(container))


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _attributes(holder: object) -> dict[str, Any]:
    if isinstance(holder, nn.Module):
        return _torch.attributes_of(holder)
    attributes = dict(getattr(holder, "__dict__", {}))
    for name in _slots(holder):
        if hasattr(holder, name):
            attributes[name] = getattr(holder, name)
    return attributes


def _slots(holder: object) -> list[str]:
    names = []
    for cls in type(holder).__mro__:
        if "__slots__" in vars(cls):
            names += [name for name, member in vars(cls).items() if isinstance(member, types.MemberDescriptorType)]
    return names


def _objects_behind(value: object) -> list[object]:
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return [value]


class _SteadyPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        """A tensor's pickle has its address, which differs each time that packed weights are unpacked."""
        return "tensor" if isinstance(value, Tensor) else None


def _summary(value: object) -> object:
    """An object's class, or what can be seen of one that keeps its state in native code, as an iterator does."""
    if isinstance(value, types.GeneratorType):
        return repr(inspect.getgeneratorlocals(value))
    if (hasattr(value, "__dict__") or _slots(value) or callable(value)) and not isinstance(value, random.Random):
        return type(value).__qualname__
    pickled = io.BytesIO()
    try:
        _SteadyPickler(pickled).dump(value)
        return hashlib.sha256(pickled.getbuffer()).digest()
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError):
        return re.sub(r"0x[0-9a-f]+", "", repr(value))
