"""Attributes that `forward` assigns become buffers that it writes in place.

Most keep their shape, and a number becomes a buffer without axes. Some are created by the first call, from None or an
empty tensor. Then the program holds `forward` twice, for the first call and for later ones, and a flag in the state
chooses between them. State that changes its size with each call has a free axis, and is replaced rather than written.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import join, listing, unused
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.weights import Weight, add_weight
from freezecli.formats.torchscript.lift import bodies, branches, caches, values
from freezecli.formats.torchscript.lift.builder import NUMBER_DTYPES, Builder, aten
from freezecli.formats.torchscript.lift.sparse import Sparse
from freezecli.formats.torchscript.lift.values import Instance, fake_of, is_tensor, number_type
from freezecli.formats.torchscript.tree import Holder
from freezecli.passes.memory import view_key

STARTED = "started"


@dataclass
class StatePlan:
    """What earlier recordings of `forward` have shown, by attribute path."""

    # The value at the start of a call, in real tensors and numbers.
    variables: dict[str, Any] = field(default_factory=dict)
    # With state that the first call creates: what it sets to a constant that later calls leave alone.
    settled: dict[str, Any] = field(default_factory=dict)
    has_first_call: bool = False
    # The axes whose size changes from call to call, by the name of the buffer.
    growing: dict[str, set[int]] = field(default_factory=dict)
    # The attributes that are only caches. None until a recording has changed any.
    caches: set[str] | None = None


@dataclass(frozen=True)
class _Attribute:
    path: str
    owner: Instance
    name: str
    saved: Any

    @property
    def value(self) -> Any:
        return self.owner.fields[self.name]


class Heap:
    """The model's attributes during one recording."""

    def __init__(self, builder: Builder, root: Holder, plan: StatePlan) -> None:
        self._builder = builder
        self._plan = plan
        self._instances: dict[Holder, Instance] = {}
        self._nodes: dict[Hashable, fx.Node] = {}
        self._buffers: dict[str, list[fx.Node]] = {}
        self._own: dict[str, fx.Node] = {}
        self._started: fx.Node | None = None
        # Parameters and buffers first, so that a list that also holds them refers to them by their own names.
        for _, slot in root.attributes():
            if slot.kind != "attribute" and isinstance(slot.value, torch.Tensor) and not self._is_state(slot.path):
                self._own[slot.path] = self._own.get(slot.path) or self._add(slot.path, slot.kind, slot.value)
                self._nodes.setdefault(view_key(slot.value), self._own[slot.path])
        self.root = self._instance(root)
        self._before = {each.path: values.map_leaves(each.value, lambda _, leaf: leaf) for each in self._attributes()}

    def call(self, forward: Callable[[], Any]) -> Any:
        if not self._plan.has_first_call:
            return forward()
        flag = self._add(unused(STARTED, self.root.fields), "buffer", torch.tensor(False))

        def first_call() -> list[Any]:
            for each in self._attributes():
                if self._is_state(each.path):
                    fresh = values.map_leaves(each.saved, lambda _, leaf: self._builder.own_copy(leaf))
                    each.owner.fields[each.name] = fresh
            return [forward()]

        state = listing([f"'{path}'" for path in self._plan.variables])
        problem = f"first and later calls disagree on the state in {state}"
        site = branches.Site("the first call", False, lambda why: _refusal(f"{problem}: {why}"))
        arms = (lambda: [forward()], first_call)
        condition = self._builder.number_in(flag)
        [result] = branches.branch(self._builder, values.World([self.root]), condition, arms, site)
        self._started = flag
        return result

    def learn(self, read_first: set[tuple[Instance, str]], result: Any, call_again: Callable[[], Any]) -> bool:
        """Add to the plan each attribute that this call changed and the next would read. Whether there was any."""
        plan = self._plan
        if self._learn_growth():
            return True
        read = [each for each in self._attributes() if (each.owner, each.name) in read_first]
        unplanned = [each for each in read if each.path not in plan.variables.keys() | (plan.caches or ())]
        changed = [each for each in unplanned if self._has_changed(each)]
        if changed and plan.caches is None:
            stored = functools.partial(_current_values, changed)
            are_caches = caches.are_caches(self._builder, result, stored, call_again)
            plan.caches = {each.path for each in changed if are_caches}
            return True
        for each in changed:
            branches.check_no_conflict(each.value)
            plan.has_first_call |= not self._have_same_form(each.path, self._before[each.path], each.value)
        for each in changed:
            path, final = each.path, each.value
            is_constant = not any(isinstance(leaf, fx.Node | Instance) for _, leaf in values.leaves(final))
            if plan.has_first_call and is_constant and path not in plan.settled:
                plan.settled[path] = final
            else:
                plan.settled.pop(path, None)
                template = values.map_leaves(final, functools.partial(self._blank, path))
                plan.variables[path] = each.saved if self._have_same_form(path, each.saved, final) else template
        return bool(changed)

    def _has_changed(self, attribute: _Attribute) -> bool:
        final = values.map_leaves(attribute.value, lambda _, leaf: caches.origin(leaf))
        return any(values.differences(self._before[attribute.path], final))

    def _learn_growth(self) -> bool:
        """Note the axes on which state has changed size once more. What was planned for fixed sizes is then void."""
        plan, found = self._plan, False
        for each in [each for each in self._attributes() if each.path in plan.variables]:
            for keys, old, new in values.differences(self._before[each.path], each.value):
                if is_tensor(old) and is_tensor(new) and (axes := _other_sizes(fake_of(old), fake_of(new))):
                    known = plan.growing.setdefault(_name(each.path, keys), set())
                    found |= not axes <= known
                    known |= axes
        if found:
            plan.variables, plan.settled, plan.has_first_call = {}, {}, False
        return found

    def _have_same_form(self, path: str, old: Any, new: Any) -> bool:
        ours, theirs = values.parts_of(old), values.parts_of(new)
        if ours is not None and theirs is not None:
            pairs = ((join(path, str(key)), ours[key], theirs[key]) for key in ours)
            return list(ours) == list(theirs) and all(self._have_same_form(*pair) for pair in pairs)
        first, second = fake_of(old), fake_of(new)
        if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
            axes = _other_sizes(first, second)
            return axes is not None and axes <= self._plan.growing.get(path, set())
        if old is None:
            return new is None
        return number_type(old) is not None and number_type(old) is number_type(new)

    def _blank(self, path: str, _: tuple[Any, ...], like: Any) -> Any:
        if kind := number_type(like):
            return kind()
        if like is None:
            return None
        if not is_tensor(like):
            raise _refusal(f"the state in '{path}' is neither tensors nor numbers")
        # A size that follows the inputs may differ from call to call, which a further recording will show.
        sizes = [size if isinstance(size, int) else 0 for size in map(_torch.expression_of, fake_of(like).shape)]
        return torch.zeros(sizes, dtype=fake_of(like).dtype, device=fake_of(like).device)

    def write_back(self, result: Any) -> Any:
        """Store the new state, and return the result with copies of whatever that would overwrite."""
        builder = self._builder
        storages = {_torch.fake_storage(fake_of(node)) for nodes in self._buffers.values() for node in nodes}

        def safe(value: Any) -> Any:
            is_at_risk = is_tensor(value) and _torch.fake_storage(fake_of(value)) in storages
            return builder.call(aten.clone.default, value) if is_at_risk else value

        result = values.map_leaves(result, lambda _, leaf: safe(leaf))
        writes = [(self._started, builder.tensor_of(True))] if self._started else []
        for each in self._attributes():
            if each.path in self._plan.variables:
                pairs = zip(self._buffers[each.path], self._final_tensors(each), strict=True)
                writes += [(buffer, safe(new)) for buffer, new in pairs if new is not buffer]
        for buffer, value in writes:
            grows = not all(isinstance(size, int) for size in fake_of(buffer).shape)
            builder.call(aten.set_.source_Tensor if grows else aten.copy_.default, buffer, value)
        return result

    def _final_tensors(self, attribute: _Attribute) -> list[fx.Node]:
        before, final = self._before[attribute.path], attribute.value
        branches.check_no_conflict(final)
        if not self._have_same_form(attribute.path, before, final):
            change = f"{values.describe(before)} to {values.describe(final)}"
            raise _refusal(f"the state in '{attribute.path}' changes its form with each call, from {change}")
        return [self._builder.as_tensor(leaf) for _, leaf in values.leaves(final) if leaf is not None]

    def _is_state(self, path: str) -> bool:
        return path in self._plan.variables or path in self._plan.settled

    def _attributes(self) -> Iterator[_Attribute]:
        for holder, instance in self._instances.items():
            for name, slot in holder.slots.items():
                yield _Attribute(slot.path, instance, name, slot.value)

    def _instance(self, holder: Holder) -> Instance:
        if holder not in self._instances:
            instance = self._instances[holder] = Instance(holder.path, holder.type, holder.handle)
            for name, slot in holder.slots.items():
                if slot.path in self._plan.variables:
                    instance.fields[name] = self._variable(slot.path)
                else:
                    value = self._plan.settled.get(slot.path, slot.value)
                    instance.fields[name] = self._own.get(slot.path) or self._stored(slot.path, value)
        return self._instances[holder]

    def _stored(self, path: str, value: Any) -> Any:
        def convert(keys: tuple[Any, ...], leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return self._instance(leaf) if isinstance(leaf, Holder) else leaf
            if view_key(leaf) not in self._nodes:
                self._nodes[view_key(leaf)] = self._add(_name(path, keys), "constant", leaf)
            return self._nodes[view_key(leaf)]

        return values.map_leaves(value, convert)

    def _variable(self, path: str) -> Any:
        self._buffers[path] = []

        def convert(keys: tuple[Any, ...], leaf: Any) -> Any:
            if leaf is None:
                return None
            kind = number_type(leaf)
            tensor = torch.tensor(leaf, dtype=NUMBER_DTYPES[kind]) if kind else leaf.detach().clone()
            node = self._add(_name(path, keys), "buffer", tensor)
            if axes := self._plan.growing.get(_name(path, keys)):
                other = tensor.new_empty(
                    [size + (axis in axes) for axis, size in enumerate(tensor.shape)], device="meta"
                )
                node.meta["val"] = bodies.fresh_like(self._builder, fake_of(node), other)
            self._buffers[path].append(node)
            return self._builder.number_in(node) if kind else node

        return values.map_leaves(self._plan.variables[path], convert)

    def _add(self, name: str, kind: Any, tensor: torch.Tensor) -> Any:
        if tensor.is_quantized:
            raise UnsupportedError(f"'{name}' is a quantized tensor", "`freezecli freeze` keeps it as it is.")
        if tensor.layout is torch.strided:
            return add_weight(self._builder.root.module, Weight(name, kind), tensor)
        entries = tensor.detach().to_sparse().coalesce()
        if entries.dim() != 2 or entries.dense_dim():
            raise UnsupportedError(f"'{name}' is sparse, and no matrix", "`freezecli freeze` keeps it as it is.")
        axes = zip(("rows", "columns"), entries.indices(), strict=True)
        places = tuple(self._add(f"{name}.{axis}", "buffer", each.clone()) for axis, each in axes)
        return Sparse(places, self._add(f"{name}.values", kind, entries.values()), tuple(tensor.shape))


def _name(path: str, keys: tuple[Any, ...]) -> str:
    return join(path, ".".join(map(str, keys))).rstrip(".")


def _refusal(problem: str) -> UnsupportedError:
    hint = "State must keep its dtype and rank from call to call. `freezecli freeze` has no such limit."
    return UnsupportedError(problem, hint)


def _current_values(attributes: list[_Attribute]) -> list[Any]:
    return [values.map_leaves(each.value, lambda _, leaf: leaf) for each in attributes]


def _other_sizes(first: torch.Tensor, second: torch.Tensor) -> set[int] | None:
    """The axes on which two tensors differ. None if their dtypes or ranks do."""
    if (first.dtype, first.dim()) != (second.dtype, second.dim()):
        return None
    sizes = enumerate(zip(first.shape, second.shape, strict=True))
    return {axis for axis, (ours, theirs) in sizes if _torch.expression_of(ours) != _torch.expression_of(theirs)}
