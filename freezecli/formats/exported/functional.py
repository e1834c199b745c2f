"""Rid a program of in-place operators, but for one `copy_` at the end for each weight or input that it writes.

Most are simple, such as `relu_` on a fresh tensor, and are replaced on the spot. For the rest torch traces the whole
program again, which is slow.
"""

import dataclasses
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.base.errors import UnsupportedError, cause_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.aliasing import Aliases, written_by
from freezecli.formats.exported.graph import all_calls, fetch, graph_modules, operator_name, place_of
from freezecli.formats.exported.program import Program, to_exported, unlift
from freezecli.formats.exported.weights import weight_nodes, weights_of
from freezecli.formats.exported.wrappers import uses_autocast
from freezecli.passes.memory import overlap

# How the lifter stores state that changes its size.
REPLACE = torch.ops.aten.set_.source_Tensor


def make_functional(program: Program) -> Program:
    module = program.module
    _refuse_overlapping_state(module)
    for each in graph_modules(module):
        _replace_simple_writes(each.graph, program.fake_mode)
    final = final_writes(module)
    remaining = [node for node in all_calls(module) if written_by(node) and node not in final.values()]
    if not remaining and not uses_autocast(module):
        return program
    try:
        return dataclasses.replace(program, module=unlift(_torch.functionalized(to_exported(program))))
    except Exception as error:
        culprit = f"`{operator_name(remaining[0])}` in {place_of(remaining[0])}" if remaining else "`autocast`"
        hint = "Rewrite that step without changing a tensor in place."
        raise UnsupportedError(f"cannot express {culprit} in ONNX: {cause_of(error)}", hint) from error


def final_writes(module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """For each weight or input that is overwritten whole at the very end, the `copy_` that does it."""
    writes: dict[fx.Node, fx.Node] = {}
    for node in reversed(list(module.graph.nodes)[:-1]):
        if node.target not in (torch.ops.aten.copy_.default, REPLACE) or node.users:
            break
        target, value = node.args[:2]
        fits = node.target is REPLACE or _have_one_type(target, value.meta["val"])
        if target.op == "call_function" or target in writes or not fits:
            break
        writes[target] = node
    aliases = Aliases(module.graph)
    read_later = [copy.args[1] for copy in writes.values()]
    if any(aliases.escapes(target) or set(aliases.group(target)).intersection(read_later) for target in writes):
        return {}
    return dict(reversed(writes.items()))


def _refuse_overlapping_state(module: fx.GraphModule) -> None:
    aliases = Aliases(module.graph)
    nodes = [node for node in weight_nodes(module) if node.users]
    for written in filter(aliases.writers, nodes):
        for other in nodes:
            if other is not written and overlap(fetch(module, written.target), fetch(module, other.target)):
                first, second = (weights_of(module)[str(node.target)].name for node in (written, other))
                hint = "ONNX state cannot overlap. Give each its own memory with .clone()."
                raise UnsupportedError(f"the model writes to '{first}', which shares memory with '{second}'", hint)


def _replace_simple_writes(graph: fx.Graph, mode: _torch.FakeMode) -> None:
    """A write is simple if it is to the graph's own memory, and no other view of that is read afterwards."""
    aliases = Aliases(graph)
    position = {node: index for index, node in enumerate(graph.nodes)}
    for node in list(graph.nodes):
        twin = _out_of_place(node) if node.op == "call_function" else None
        if twin is None or written_by(node) != [node.args[0]]:
            continue
        target: Any = node.args[0]
        earlier = [member for member in aliases.group(target) if position[member] < position[node]]
        if any(member.op != "call_function" for member in earlier):
            continue
        target.replace_all_uses_with(node, delete_user_cb=lambda user, node=node: position[user] > position[node])
        if any(position[user] > position[node] for member in earlier for user in member.users):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        if _have_one_type(target, _torch.fake_call(mode, twin, args, kwargs)[0]):
            node.target = twin


def _out_of_place(node: fx.Node) -> Any:
    schema = schema_of(node.target)
    if schema is None or not schema.name.startswith("aten::") or not schema.is_mutable:
        return None
    name = schema.name.removeprefix("aten::")
    name = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    twin = getattr(getattr(torch.ops.aten, name, None), schema.overload_name or "default", None)
    twin_schema = schema_of(twin)
    if twin_schema is None or twin_schema.is_mutable or torch.Tag.inplace_view in node.target.tags:  # type: ignore[union-attr]
        return None
    return twin if [each.name for each in twin_schema.arguments] == [each.name for each in schema.arguments] else None


def _have_one_type(node: fx.Node, value: torch.Tensor) -> bool:
    own = node.meta["val"]
    shapes = [[_torch.expression_of(size) for size in each.shape] for each in (own, value)]
    return bool(own.dtype == value.dtype and shapes[0] == shapes[1])
