"""Find what the kept methods write to, and what they hand to their caller.

A location is a module attribute with all that it holds, or the result of one node. Each value points to the locations
that it may share memory with, and each location records what has been stored in it. Order is ignored, so the answer
holds for any sequence of calls and errs towards "written".
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from freezecli.base._torch import has_kernel
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Node, Value, parse_schema
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import inputs_of, outputs_of, walk
from freezecli.formats.torchscript.tree import Holder, Slot, slot_at
from freezecli.passes.effects import DEPEND_ON_ARGUMENTS, aliased_arguments, only_computes, written_arguments

Location = Hashable
CONSTRUCTORS = {"prim::ListConstruct", "prim::TupleConstruct", "prim::DictConstruct"}
CONTAINERS = {"ListType", "DictType", "ClassType"}
INERT = {"prim::Constant", "prim::CreateObject", "prim::Uninitialized"}


class Write(NamedTuple):
    method: Method
    node: Node


class _Access(NamedTuple):
    """Of a node's inputs: those that it changes, those that it may put in them, and those that its results may show."""

    written: Sequence[Value]
    stored: Sequence[Value]
    viewed: Sequence[Value]


def _access_of(node: Node, inputs: list[Value]) -> _Access:
    if (schema := graphs.schema_of(node)) is None:
        return _Access([], [], inputs)
    named = {each.name: value for each, value in zip(schema.arguments, inputs, strict=False)}
    constants = graphs.constants_by_name(node) if schema.name in DEPEND_ON_ARGUMENTS else {}
    written = [named[name] for name in written_arguments(schema, constants)]
    viewed = [named[name] for name in aliased_arguments(schema, constants)]
    if has_kernel(schema):
        return _Access(written, [], viewed)
    # Built-ins move things in and out of containers in ways that their schemas do not describe.
    has_container = any(graphs.holds(value.type(), CONTAINERS) for value in inputs)
    return _Access(written, inputs, inputs if has_container else viewed)


def _flows_through_blocks(node: Node) -> list[tuple[Value, Value]]:
    """Each value that a branch or loop defines, with each value that it may be."""
    pairs: list[tuple[Value, Value]] = []
    for block in graphs.blocks_of(node):
        if node.kind() == "prim::If":
            pairs += zip(outputs_of(node), inputs_of(block.returnNode()), strict=True)
        else:
            origins = zip(inputs_of(node)[2:], inputs_of(block.returnNode())[1:], strict=True)
            targets = zip(outputs_of(node), outputs_of(block.paramNode())[1:], strict=True)
            # Each carried value, in the body and after it, comes from before the loop or from the last turn.
            pairs += [pair for ends in zip(targets, origins, strict=True) for pair in itertools.product(*ends)]
    return pairs


@functools.cache
def _is_inert(kind: str, schema_text: str) -> bool:
    """Most nodes neither write nor pass memory on, and need no visit."""
    if kind in INERT:
        return True
    schema = parse_schema(schema_text) if kind.startswith("aten::") else None
    return schema is not None and has_kernel(schema) and only_computes(schema)


class Effects:
    def __init__(self, methods: Sequence[Method], as_pure: Container[tuple[Method, int]] = ()) -> None:
        """Analyse the methods. An in-place operator whose result is in `as_pure` counts as returning a new tensor."""
        self.writers: dict[Location, Write] = {}
        self.assigners: dict[Slot, Write] = {}
        self.read: set[Slot] = set()
        self._types: dict[Location, object] = {}
        self._points: dict[Location, set[Location]] = defaultdict(set)
        self._contents: dict[Location, set[Location]] = defaultdict(set)
        self._growth = 0
        visits = []
        for method in methods:
            holders = method.holders
            for node in walk(method.graph):
                if _is_inert(node.kind(), node.schema()):
                    continue
                if not (as_pure and any((method, each.unique()) in as_pure for each in outputs_of(node))):
                    visits.append(self._visit_for(method, holders, node))
        settled = -1
        while settled != self._growth:
            settled = self._growth
            for visit in visits:
                visit()
        exposed = [value for method in methods for value in self._exposed(method)]
        self._escaped = self._reach([*exposed, *self.assigners])

    def is_written(self, method: Method, value: Value) -> bool:
        """Whether the value, or anything inside it, may change."""
        return any(location in self.writers for location in self._reach(self._of(method, value)))

    def escapes(self, method: Method, value: Value) -> bool:
        """Whether the caller may get hold of the value's memory."""
        return (method, value.unique()) in self._escaped or not self._escaped.isdisjoint(self._of(method, value))

    def _exposed(self, method: Method) -> list[Location]:
        values = [*list(method.graph.inputs())[1:], *method.graph.outputs()]
        return list(self._all(method, values))

    def _of(self, method: Method, value: Value) -> set[Location]:
        """The locations that a value points to, as the set that the analysis grows."""
        key = (method, value.unique())
        if key not in self._types:
            self._types[key] = value.type()
            if graphs.is_mutable(value.type()):
                self._points[key].add(key)
        return self._points[key]

    def _reach(self, locations: Iterable[Location]) -> set[Location]:
        reached, pending = set(), list(locations)
        while pending:
            location = pending.pop()
            if location not in reached:
                reached.add(location)
                pending.extend(self._contents.get(location, ()))
        return reached

    def _grow(self, target: set[Location], more: Iterable[Location]) -> None:
        before = len(target)
        target.update(more)
        self._growth += len(target) - before

    def _flow(self, method: Method, targets: Iterable[Value], locations: set[Location]) -> None:
        for target in targets:
            if graphs.is_mutable(target.type()):
                self._grow(self._of(method, target), locations)

    def _all(self, method: Method, values: Iterable[Value]) -> set[Location]:
        return {location for value in values for location in self._of(method, value)}

    def _visit_for(self, method: Method, holders: dict[int, Holder], node: Node) -> Callable[[], None]:
        """Asking torch about a node is the costly part, so it is done here, once for all rounds."""
        kind, inputs = node.kind(), inputs_of(node)
        if slot := slot_at(node, holders):
            return lambda: self._visit_attribute(method, node, slot)
        if kind in ("prim::If", "prim::Loop"):
            pairs = _flows_through_blocks(node)
            return lambda: self._visit_blocks(method, pairs)
        if kind in CONSTRUCTORS:
            return lambda: self._grow(self._contents[method, node.output().unique()], self._all(method, inputs))
        if kind in ("prim::SetAttr", "prim::Enter", "prim::Exit", "prim::CallMethod"):
            access = _Access(written=inputs[:1], stored=inputs[1:], viewed=inputs)
        else:
            access = _access_of(node, inputs)
        outputs = outputs_of(node)

        def visit() -> None:
            for target in access.written:
                self._write(method, node, target, access.stored)
            self._flow(method, outputs, self._reach(self._all(method, access.viewed)))

        return visit

    def _visit_attribute(self, method: Method, node: Node, slot: Slot) -> None:
        if slot.module:
            return
        self._types[slot] = slot.type
        if node.kind() == "prim::GetAttr":
            self.read.add(slot)
            self._flow(method, outputs_of(node), self._reach([slot]))
        else:
            self.assigners.setdefault(slot, Write(method, node))
            self._grow(self._contents[slot], self._of(method, node.inputsAt(1)))

    def _visit_blocks(self, method: Method, pairs: list[tuple[Value, Value]]) -> None:
        for target, origin in pairs:
            self._flow(method, [target], set(self._of(method, origin)))

    def _write(self, method: Method, node: Node, target: Value, stored: Sequence[Value]) -> None:
        """Note a write. One to a container leaves the tensors in it alone, and the other way round."""
        schema = graphs.schema_of(node)
        changes_numbers = not graphs.holds(target.type(), CONTAINERS) or (schema is not None and has_kernel(schema))
        if changes_numbers:
            locations, kinds = self._reach(self._of(method, target)), {"AnyType", "TensorType"}
        else:
            locations, kinds = set(self._of(method, target)), {"AnyType", *CONTAINERS}
        for location in locations:
            if graphs.holds(self._types[location], kinds):
                self.writers.setdefault(location, Write(method, node))
                if not changes_numbers:
                    self._grow(self._contents[location], self._all(method, stored))
