"""Replace the in-place operators whose effect is plain from the graph, without tracing the program again.

    y.relu_()          ->    y = relu(y)
    y[a:b].fill_(1)    ->    y = slice_scatter(y, fill(y[a:b], 1), a, b)

A write is plain if it is to the graph's own memory, and only one view of what it changes is read afterwards.
"""

import functools
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import Schema, schema_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import Aliases, lineage_of, written_by
from freezecli.formats.exported.graph.nodes import arguments_of, is_getitem, operator_name

aten = torch.ops.aten
SCATTERS: dict[Any, Any] = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
# No two of their results overlap.
SPLITS = {f"aten::{kind}{name}" for kind in ("", "unsafe_") for name in ("chunk", "split", "split_with_sizes")}


def replace_plain_writes(graph: fx.Graph, mode: _torch.FakeMode) -> None:
    _Rewriter(graph, mode).run()


class _Rewriter:
    def __init__(self, graph: fx.Graph, mode: _torch.FakeMode) -> None:
        self._graph = graph
        self._mode = mode
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._keeps_type: dict[Any, bool] = {}

    def run(self) -> None:
        aliases = Aliases(self._graph)
        # By the first member of each group, those so far that may still be read, and those from outside.
        earlier: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        for node in list(self._graph.nodes):
            members = earlier[aliases.group(node)[0]]
            twin = _out_of_place(node.target) if node.op == "call_function" else None
            is_own_memory = twin is not None and all(each.op == "call_function" for each in members)
            if is_own_memory and written_by(node) == [node.args[0]]:
                self._redirect(node.all_input_nodes[0], node, after=node)
                members[:] = [each for each in members if self._is_read(each, after=node)]
                members += self._replace(node, twin, members)
            members.append(node)

    def _replace(self, write: fx.Node, twin: Any, still_read: list[fx.Node]) -> list[fx.Node]:
        """Returns the nodes that it added."""
        target = write.all_input_nodes[0]
        affected = [each for each in still_read if _may_overlap(each, target)]
        if len(affected) > 1 or (affected and write.users):
            return []
        views = _views_between(target, affected[0]) if affected else []
        if views is None or not self._has_type_of_target(write, twin):
            return []
        write.target = twin
        if not views:
            return []
        whole = write
        for view in views:
            outer, *place = arguments_of(view).values()
            with self._graph.inserting_after(whole):
                whole = self._graph.call_function(SCATTERS[view.target], (outer, whole, *place))
            whole.meta = write.meta | {"val": outer.meta["val"]}
            self._position[whole] = self._position[write]
        self._redirect(affected[0], whole, after=write)
        return [whole]

    def _has_type_of_target(self, write: fx.Node, twin: Any) -> bool:
        """Out of place, an operator may promote or broadcast."""
        args, kwargs = fx.node.map_arg((write.args, write.kwargs), lambda each: each.meta["val"])
        key = twin, repr(fx.node.map_aggregate((args, kwargs), _type_key))
        if key not in self._keeps_type:
            target = write.all_input_nodes[0].meta["val"]
            # Of a slice, torch would ask whether it is dense, and take the example's answer for granted.
            dense = _torch.new_fake(self._mode, target.shape, target.dtype, target.device)
            result = _torch.fake_call(self._mode, twin, (dense, *args[1:]), kwargs)[0]
            self._keeps_type[key] = has_type_of(write.all_input_nodes[0], result)
        return self._keeps_type[key]

    def _is_read(self, node: fx.Node, *, after: fx.Node) -> bool:
        return any(self._position[user] > self._position[after] for user in node.users)

    def _redirect(self, old: fx.Node, new: fx.Node, *, after: fx.Node) -> None:
        old.replace_all_uses_with(new, delete_user_cb=lambda user: self._position[user] > self._position[after])


def _views_between(part: fx.Node, whole: fx.Node) -> list[fx.Node] | None:
    """The slices that lead from a part up to the whole, or None if anything else is on the way."""
    views = []
    while part is not whole:
        if part.target not in SCATTERS:
            return None
        views.append(part)
        part = part.all_input_nodes[0]
    return views


def _may_overlap(first: fx.Node, second: fx.Node) -> bool:
    ours, theirs = lineage_of(first), lineage_of(second)
    if ours is None or theirs is None:
        return True
    if ours[0] is not theirs[0]:
        return False
    if schema_of(ours[0].target) and _are_other_pieces(ours[1:], theirs[1:]):
        return False  # such as the values and the indices of `topk`
    if min(len(ours), len(theirs)) < 3 or ours[1] is not theirs[1] or operator_name(ours[1]) not in SPLITS:
        return True
    # An operator's own result has no two elements in one place, unless it was asked for strides.
    return not _are_other_pieces(ours[2:], theirs[2:]) or "strided" in operator_name(ours[0])


def _are_other_pieces(ours: list[fx.Node], theirs: list[fx.Node]) -> bool:
    """Whether two lineages begin by picking different results of one operator."""
    places: list[Any] = [each[0].args[1] for each in (ours, theirs) if each and is_getitem(each[0])]
    return len(places) == 2 and min(places) >= 0 and places[0] != places[1]


@functools.cache
def _out_of_place(operator: Any) -> Any:
    schema = schema_of(operator)
    if schema is None or not schema.name.startswith("aten::") or not schema.is_mutable:
        return None
    name = schema.name.removeprefix("aten::")
    name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None)
    if packet is None or torch.Tag.inplace_view in operator.tags:
        return None
    # The overload's name is no guide: `pow_.Scalar` raises a tensor to a number, and `pow.Scalar` the reverse.
    for twin in (getattr(packet, overload) for overload in packet.overloads()):
        if (own := schema_of(twin)) and not own.is_mutable and _parameters(own) == _parameters(schema):
            return twin
    return None


def _parameters(schema: Schema) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in schema.arguments]


def _type_key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, [_type_key(size) for size in value.shape]
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return (type(value), hash(_torch.expression_of(value))) if is_symbolic else value


def has_type_of(node: fx.Node, value: torch.Tensor) -> bool:
    own = node.meta["val"]
    shapes = [[_torch.expression_of(size) for size in each.shape] for each in (own, value)]
    return bool(own.dtype == value.dtype and shapes[0] == shapes[1])
