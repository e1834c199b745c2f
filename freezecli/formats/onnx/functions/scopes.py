"""Settle which call each node belongs to, and gather the nodes of each call."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from freezecli.formats.exported.graph.nodes import ModuleCall
from freezecli.formats.onnx.copying import subgraphs, with_nested
from freezecli.formats.onnx.functions.selection import Selection

# The calls of selected modules that a node lies in, counted from the graph that holds the node.
Scope = tuple[ModuleCall, ...]


@dataclass(eq=False)
class Call:
    """The nodes of one call of a module, in the graph's order."""

    graph: ir.Graph
    scope: Scope
    nodes: list[ir.Node]

    @property
    def module(self) -> ModuleCall:
        return self.scope[-1]


def assign_scopes(graph: ir.Graph, selection: Selection, around: Scope = ()) -> None:
    """Set `meta["calls"]` from `meta["scope"]`. Constants belong nowhere: each function gets its own."""
    for node in graph:
        if node.op_type == "Constant" and not node.domain:
            node.meta["calls"] = ()
        elif (recorded := node.meta.get("scope")) is not None:
            calls = selection.within(recorded)
            node.meta["calls"] = calls[len(around) :] if calls[: len(around)] == around else ()
    for node in reversed(graph):
        if "calls" not in node.meta:
            node.meta["calls"] = _adopted_scope(node)
        for body in subgraphs(node):
            assign_scopes(body, selection, around + node.meta["calls"])


def _adopted_scope(node: ir.Node) -> Scope:
    """Choose a scope for a node that has none recorded.

    That of its users if they agree; else that of a producer whose result stays inside it; else the common one.
    """
    users = [scope for value in node.outputs for scope in _user_scopes(value, node)]
    if len(set(users)) > 1:
        for value in filter(None, node.inputs):
            producer = value.producer()
            scope: Scope | None = producer.meta.get("calls") if producer and producer.graph is node.graph else None
            if scope and all(other[: len(scope)] == scope for other in _user_scopes(value, node)):
                return scope
    return _common(users)


def _user_scopes(value: ir.Value, beside: ir.Node) -> Iterator[Scope]:
    if value.is_graph_output():
        yield ()
    for user in value.consumers():
        if user.graph is not beside.graph:
            yield ()
        elif "calls" in user.meta:
            yield user.meta["calls"]


def _common(scopes: Sequence[Scope]) -> Scope:
    shared = []
    for calls in zip(*scopes, strict=False):
        if len(set(calls)) > 1:
            break
        shared.append(calls[0])
    return tuple(shared)


def innermost_calls(graph: ir.Graph) -> list[Call]:
    """The calls that hold no other call that is still to be extracted."""
    calls: list[Call] = []
    members: dict[Scope, list[ir.Node]] = {}
    waiting: set[Scope] = set()
    for node in graph:
        scope = node.meta["calls"]
        inner = [call for body in subgraphs(node) for call in innermost_calls(body)]
        calls += inner
        waiting.update(scope[:length] for length in range(len(scope)))
        if inner:
            waiting.add(scope)
        members.setdefault(scope, []).append(node)
    order = list(graph)
    position = {node: index for index, node in enumerate(order)}
    for scope, nodes in members.items():
        if scope and scope not in waiting:
            stretch = order[position[nodes[0]] : position[nodes[-1]] + 1]
            calls += [Call(graph, scope, part) for part in _unbroken_parts(set(nodes), stretch)]
    return calls


def _unbroken_parts(members: set[ir.Node], stretch: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """Split where the nodes wait for an outside node that waits for them: that is a second call of the module."""
    part: list[ir.Node] = []
    inside: set[ir.Value | None] = set()
    detours: set[ir.Value | None] = set()
    for node in stretch:
        inputs = {value for each in with_nested([node]) for value in each.inputs}
        if node in members:
            if inputs & detours:
                yield part
                part, inside, detours = [], set(), set()
            part.append(node)
            inside.update(node.outputs)
        elif inputs & inside or inputs & detours:
            detours.update(node.outputs)
    yield part
