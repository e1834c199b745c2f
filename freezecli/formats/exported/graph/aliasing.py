"""Which nodes of a graph may share memory, and which of those are written."""

from collections import defaultdict
from collections.abc import Callable, Container

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported.graph.nodes import arguments_of, bodies_of, is_getitem, nodes_in
from freezecli.passes.effects import aliased_arguments, written_arguments


def written_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node changes in place."""
    if schema := schema_of(node.target):
        arguments = arguments_of(node)
        return nodes_in([arguments[name] for name in written_arguments(schema, arguments)])
    return _operands_where(node, Aliases.writers)


def _operands_where(node: fx.Node, holds: Callable[["Aliases", fx.Node], object]) -> list[fx.Node]:
    """The operands of a higher-order operator for which `holds` is true in a body, which takes the last of them."""
    found = []
    for body in bodies_of(node):
        aliases = Aliases(body.graph)
        operands = [part for each in node.args for part in (each if isinstance(each, list | tuple) else [each])]
        pairs = zip(reversed(body.graph.find_nodes(op="placeholder")), reversed(operands), strict=False)
        found += [outer for inner, outer in pairs if isinstance(outer, fx.Node) and holds(aliases, inner)]
    return found


def viewed_by(node: fx.Node) -> list[fx.Node]:
    """The inputs that a node's result may share memory with."""
    if node.op != "call_function" or not isinstance(node.meta.get("val", ()), torch.Tensor | list | tuple):
        return []
    if schema := schema_of(node.target):
        arguments = arguments_of(node)
        return nodes_in([arguments[name] for name in aliased_arguments(schema, arguments)])
    if is_getitem(node) or not bodies_of(node):
        return node.all_input_nodes
    return _operands_where(node, Aliases.escapes)


def lineage_of(node: fx.Node) -> list[fx.Node] | None:
    """The node that made the memory, and each view from there to this one. None if there is no single way."""
    lineage = [node]
    while parents := viewed_by(lineage[-1]):
        if len(parents) > 1:
            return None
        lineage.append(parents[0])
    return lineage[::-1]


class Aliases:
    """Groups of nodes that may be views of the same memory. It errs towards sharing."""

    def __init__(self, graph: fx.Graph, as_pure: Container[fx.Node] = ()) -> None:
        """`as_pure` has in-place operators to be taken as if they returned a new tensor."""
        self._parents: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            if node not in as_pure:
                for viewed in viewed_by(node):
                    self._parents[self._root(node)] = self._root(viewed)
        self._members: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self._writers: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            self._members[self._root(node)].append(node)
            if node.op == "call_function" and node not in as_pure:
                for written in written_by(node):
                    self._writers[self._root(written)].append(node)
        self._returned = {self._root(node) for node in graph.output_node().all_input_nodes}

    def _root(self, node: fx.Node) -> fx.Node:
        while (parent := self._parents.get(node, node)) is not node:
            self._parents[node] = self._parents.get(parent, parent)  # which halves the path for next time
            node = parent
        return node

    def group(self, node: fx.Node) -> list[fx.Node]:
        return self._members[self._root(node)]

    def writers(self, node: fx.Node) -> list[fx.Node]:
        return self._writers[self._root(node)]

    def escapes(self, node: fx.Node) -> bool:
        """Whether the caller may be handed this memory."""
        return self._root(node) in self._returned
