"""Find what a model remembers from call to call outside its buffers. Capturing would take that for a constant.

A variable that calls change is harmless if it cannot reach the results, if each call writes it before reading it, or if
it is a cache: the same whatever the inputs' values, and with the same results as without it. Any other is state. It is
carried if it is tensors of fixed shapes, and else the model is refused.
"""

import copy
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError, is_out_of_memory
from freezecli.base.names import listing
from freezecli.core.model import Hints, Results, Sample
from freezecli.formats.python import _torch
from freezecli.formats.python.eager import EagerRunner
from freezecli.formats.python.influence import Influence, Place, noting_functions
from freezecli.formats.python.untrained import seeded
from freezecli.formats.python.variables import TensorValue, Variable, Variables
from freezecli.verify.inputs.samples import at_sizes, generator_for, symbol_sizes
from freezecli.verify.inputs.values import drawn_like

# A table that was computed at another size may differ by rounding.
CACHE_TOLERANCE = 1e-5


class UncarriedState(UnsupportedError):
    def __init__(self, name: Path, labels: Sequence[str]) -> None:
        super().__init__(
            f"{name} keeps state in Python that a file cannot carry: calls change {listing(labels)}, "
            "and later results may depend on that",
            "Keep it in a tensor of one shape that exists from the start, and branch on it with torch.where. "
            "Or make it an input and a result.",
        )
        self.labels = list(labels)


@dataclass
class _History:
    """Calls on one copy of a model."""

    model: nn.Module
    package: str

    def __post_init__(self) -> None:
        self.functions: set[types.CodeType] = set()
        # Before the first call, and after each.
        self.moments = [Variables(self.model, self.package)]
        self.results = Results({})

    @property
    def now(self) -> Variables:
        return self.moments[-1]

    def call(self, sample: Sample) -> None:
        with seeded(0), noting_functions(self.functions):
            self.results = EagerRunner(self.model, torch.device("cpu")).call("forward", sample)
        self.moments.append(Variables(self.model, self.package))

    def survives(self, sample: Sample) -> bool:
        try:
            self.call(sample)
        except Exception as error:  # the model's own, for a made-up input or a spoilt variable
            if is_out_of_memory(error):
                raise
            return False
        return True


class _Spoilt:
    """Stands for a value that nothing may look at."""

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError("a value of an earlier call was read")

    __bool__ = __eq__ = __ne__ = __hash__ = _refuse


class StateFinder:
    def __init__(self, name: Path, load: Callable[[], nn.Module], package: str, hints: Hints) -> None:
        self._name = name
        self._load = load
        self._package = package
        self._example = hints.sample
        self._free_axes = hints.free_axes or {}

    def state_to_carry(self) -> list[str]:
        """The labels of the variables that `carry_as_buffers` must see to."""
        repeated = self._after(self._example, self._example)
        start, first, second = repeated.moments
        changed = list(dict.fromkeys(start.changed_in(first) + first.changed_in(second)))
        buffers = [label for label in changed if _is_buffer(start, label) and _keeps_its_form(label, repeated)]
        influence = Influence(repeated.functions)
        suspects = [label for label in changed if label not in buffers and _may_matter(label, repeated, influence)]
        # torch.export writes an assigned buffer in place, and with it whatever still refers to the old value.
        assigned = [label for label in buffers if start[label].value is not second[label].value]
        if not suspects:
            return assigned
        varying = set(first.changed_in(second))
        other = self._after()
        if other.survives(self._other_values):
            varying.update(first.changed_in(other.now))
        state = [label for label in suspects if label in varying]
        if state and self._are_overwritten(state, repeated):
            state = []
        state = [label for label in state if not self._are_overwritten([label], repeated)]
        fixed = [label for label in state if not _can_be_carried(label, repeated, other)]
        if fixed:
            raise UncarriedState(self._name, fixed)
        caches = [label for label in suspects if label not in state]
        if caches and not self._forgets_all_but([*state, *buffers]):
            raise UncarriedState(self._name, caches)
        return [*assigned, *state]

    def _after(self, *samples: Sample) -> _History:
        history = _History(self._load(), self._package)
        for sample in samples:
            history.call(sample)
        return history

    @functools.cached_property
    def _other_values(self) -> Sample:
        other = dict(self._example)
        for name, value in other.items():
            if isinstance(value, Tensor) and value.numel():
                other[name] = _unlike(name, value)
        return other

    def _are_overwritten(self, labels: list[str], repeated: _History) -> bool:
        """Whether a second call goes as before when the values that the first left there are of no use."""
        history = self._after(self._example)
        for label in labels:
            if label not in history.now:
                return False
            variable = history.now[label]
            if _torch.is_buffer(variable.holder, variable.name):
                delattr(variable.holder, variable.name)
            variable.assign(_spoiled(variable.value))
        if not (history.survives(self._example) and _agree(history.results, repeated.results)):
            return False
        return set(history.now.changed_in(repeated.now)).isdisjoint(labels)

    def _forgets_all_but(self, carried: list[str]) -> bool:
        """Whether a used model answers as a new one with the same carried state does, which is what a file is."""
        sizes = symbol_sizes(self._example, self._free_axes)
        larger = at_sizes(self._example, self._free_axes, {axis: 2 * size + 1 for axis, size in sizes.items()})
        for earlier in (self._example, self._other_values, larger):
            used = self._after()
            if not used.survives(earlier):
                continue
            values = {label: copy.deepcopy(used.now[label].value) for label in carried}
            if not used.survives(self._example):
                continue
            new = self._after()
            for label, value in values.items():
                new.now[label].assign(value)
            if not (new.survives(self._example) and _agree(new.results, used.results)):
                return False
        return True


def _unlike(name: str, tensor: Tensor) -> Tensor:
    other = drawn_like(tensor, tensor.shape, generator_for(f"other {name}"))
    if tensor.is_floating_point():
        return 1.5 * other + 0.25
    if tensor.dtype is torch.bool:
        return ~tensor
    if torch.equal(other, tensor):
        return torch.zeros_like(tensor)
    return other


def _is_buffer(variables: Variables, label: str) -> bool:
    return label in variables and _torch.is_buffer(variables[label].holder, variables[label].name)


def _may_matter(label: str, history: _History, influence: Influence) -> bool:
    versions = [moment[label] for moment in history.moments if label in moment]
    variable = versions[-1]
    keys = _changed_keys(versions) or {None}
    return any(influence.reaches_results(Place(variable.name, variable.is_attribute, key=key)) for key in keys)


def _changed_keys(versions: list[Variable]) -> set[str | None]:
    """The entries of a dictionary that changed. None stands for any."""
    keys: set[str | None] = set()
    first = versions[0].parts
    for version in versions[1:]:
        for position in first | version.parts:
            if first.get(position, ...) != version.parts.get(position, ...):
                if position and isinstance(position[0], str):
                    keys.add(str(position[0]))
                else:
                    keys.add(None)
    return keys


def _keeps_its_form(label: str, history: _History) -> bool:
    """Whether only the values in its tensors change."""
    if any(label not in moment for moment in history.moments):
        return False
    first, *later = (_form_of(moment[label]) for moment in history.moments)
    return all(form == first for form in later)


def _form_of(variable: Variable) -> dict[object, object]:
    form: dict[object, object] = {}
    for position, part in variable.parts.items():
        if isinstance(part, TensorValue):
            form[position] = (part.tensor.shape, part.tensor.dtype)
        else:
            form[position] = part
    return form


def _can_be_carried(label: str, history: _History, other: _History) -> bool:
    if not (_keeps_its_form(label, history) and _keeps_its_form(label, other)):
        return False
    variable = history.moments[0][label]
    tensors = [part for part in variable.parts.values() if isinstance(part, TensorValue)]
    if len(tensors) != sum(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(variable.value)):
        return False  # they are in a container that torch cannot take apart
    is_shared = variable.holder is other.moments[0][label].holder
    return variable.is_attribute and not is_shared


def _spoiled(value: Any) -> Any:
    """Containers stay, since a call may fill the same one again."""
    if isinstance(value, dict):
        for key in value:
            value[key] = _spoiled(value[key])
        return value
    if isinstance(value, list):
        value[:] = map(_spoiled, value)
        return value
    return _Spoilt()


def _agree(first: Results, second: Results) -> bool:
    if first.values.keys() != second.values.keys():
        return False
    for name, value in first.values.items():
        other = second.values[name]
        if not (isinstance(value, Tensor) and isinstance(other, Tensor)):
            if repr(value) != repr(other):
                return False
            continue
        if (value.shape, value.dtype) != (other.shape, other.dtype):
            return False
        slack = 0.0
        if value.is_floating_point() and value.numel():
            slack = CACHE_TOLERANCE * float(value.nan_to_num(0, 0, 0).abs().mean())
        if not torch.allclose(value, other, rtol=CACHE_TOLERANCE, atol=slack, equal_nan=True):
            return False
    return True
