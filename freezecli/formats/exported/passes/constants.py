"""Compute what depends on constants alone.

    matmul(x, transpose(w))    ->    matmul(x, folded_transpose)

An operator is folded if:
1. all its inputs are constants, and it neither draws random numbers nor writes to anything;
2. nothing writes to its result and the caller never gets it, so one copy can serve every call;
3. storing its result does not make the file larger, give or take `max_growth` bytes;
4. it is not part of a module that becomes an ONNX function, whose weights keep their names.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported.graph.aliasing import Aliases
from freezecli.formats.exported.graph.nesting import callers_in, in_running_order, outermost, readers_of
from freezecli.formats.exported.graph.nodes import is_getitem, is_random, operator_name, replace
from freezecli.formats.exported.graph.quantized import QUANTIZE
from freezecli.formats.exported.graph.weights import (
    add_constant_for,
    constant_value,
    remove_weight,
    weight_nodes,
    weight_of,
)
from freezecli.passes.budget import Step, worth_folding
from freezecli.passes.effects import is_uninitialised
from freezecli.passes.memory import compact, is_storable, storage_key, tensors_in, total_bytes


def fold_constants(module: fx.GraphModule, max_growth: float) -> int:
    folded = 0
    for node in _choose(module, max_growth):
        values = {each: constant_value(module, each) for each in node.all_input_nodes}
        if any(value is None for value in values.values()):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
        try:
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError):
            continue  # the source fails here too, and should go on doing so when it is called
        _substitute(module, node, result, named=any(_is_named(module, each) for each in values))
        for each in [each for each in values if not each.users and each.op == "get_attr"]:
            module.graph.erase_node(each)
            remove_weight(module, str(each.target))
        folded += 1
    return folded


def _choose(module: fx.GraphModule, max_growth: float) -> list[fx.Node]:
    aliases = {graph: Aliases(graph) for graph in [module.graph, *callers_in(module.graph)]}
    nodes = list(in_running_order(module.graph))
    keys: dict[fx.Node, Hashable] = {}
    stored: dict[Hashable, int] = {}
    for node in weight_nodes(module):
        if (tensor := constant_value(module, node)) is not None:
            keys[node] = key = storage_key(tensor)
            stored[key] = max(stored.get(key, 0), total_bytes([tensor]))
    steps = []
    for node in nodes:
        if node.op == "placeholder" and outermost(module, node) in keys:
            keys[node] = keys[outermost(module, node)]
        if not all(each in keys for each in node.all_input_nodes):
            continue
        if is_getitem(node):
            keys[node] = keys[node.all_input_nodes[0]]
        elif _is_foldable(node) and not (aliases[node.graph].writers(node) or aliases[node.graph].escapes(node)):
            keys[node] = node
            inputs = frozenset(keys[each] for each in node.all_input_nodes)
            steps.append(Step(node, inputs, total_bytes(tensors_in(node.meta["val"]))))
    needed = {key for node, key in keys.items() if any(user not in keys for user in readers_of(node))}
    chosen = worth_folding(steps, stored, needed, max_growth)
    return [node for node in nodes if node in chosen]


def _is_named(module: fx.GraphModule, node: fx.Node) -> bool:
    weight = weight_of(module, node)
    return weight is not None and weight.named


def _is_foldable(node: fx.Node) -> bool:
    schema = schema_of(node.target)
    if schema is None or schema.is_mutable or node.meta.get("function"):
        return False
    if not (schema.name.startswith("aten::") or node.target is QUANTIZE):
        return False
    if not node.users or is_random(node) or is_uninitialised(operator_name(node)):
        return False
    results = list(tensors_in(node.meta["val"]))
    has_fixed_shape = bool(results) and all(isinstance(size, int) for result in results for size in result.shape)
    is_unpacked = isinstance(node.meta["val"], torch.Tensor) or all(map(is_getitem, node.users))
    return has_fixed_shape and is_unpacked and is_storable(results)


def _substitute(module: fx.GraphModule, node: fx.Node, result: Any, *, named: bool) -> None:
    if isinstance(result, torch.Tensor):
        replace(node, add_constant_for(node, module, f"folded_{node.name}", compact(result), named=named))
        return
    for user in list(node.users):
        _substitute(module, user, result[user.args[1]], named=named)
    node.graph.erase_node(node)
