"""Compute what depends on constants alone.

An operator is folded if:
1. all its inputs are constants, and it neither draws random numbers nor writes to anything;
2. nothing writes to its result and the caller never gets it, so one copy can serve every call;
3. storing its result does not make the file larger, give or take `max_growth` bytes;
4. it is not part of a module that becomes an ONNX function, whose weights keep their names.
"""

from typing import Any

import torch
from torch import fx

from freezecli._torch import schema_of
from freezecli.exported.aliasing import Aliases
from freezecli.exported.graph import is_getitem, is_random, operator_name, replace
from freezecli.exported.weights import add_constant, constant_value, remove_weight, shared_storages, weight_of
from freezecli.rewrites.effects import is_uninitialised
from freezecli.rewrites.memory import DEFAULT_MAX_GROWTH, compact, is_worth_folding, storage_key, tensors_in


def fold_constants(module: fx.GraphModule, max_growth: int = DEFAULT_MAX_GROWTH) -> int:
    aliases = Aliases(module.graph)
    shared = shared_storages(module)
    folded = 0
    for node in list(module.graph.nodes):
        if not _is_constant_work(module, node) or aliases.writers(node) or aliases.escapes(node):
            continue
        values = {each: constant_value(module, each) for each in node.all_input_nodes}
        released = {
            each: value
            for each, value in values.items()
            if value is not None and len(each.users) == 1 and storage_key(value) not in shared
        }
        if not is_worth_folding(node.meta["val"], released.values(), max_growth):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.get)
        try:
            result = node.target(*args, **kwargs)
        except (RuntimeError, IndexError):
            continue  # the source fails here too, and should go on doing so when it is called
        _substitute(module, node, result, named=any(_is_named(module, each) for each in values))
        for each in released:
            module.graph.erase_node(each)
            remove_weight(module, str(each.target))
        folded += 1
    return folded


def _is_named(module: fx.GraphModule, node: fx.Node) -> bool:
    weight = weight_of(module, node)
    return weight is not None and weight.named


def _is_constant_work(module: fx.GraphModule, node: fx.Node) -> bool:
    schema = schema_of(node.target)
    if schema is None or not schema.name.startswith("aten::") or schema.is_mutable or node.meta.get("function"):
        return False
    if not node.users or is_random(node) or is_uninitialised(operator_name(node)):
        return False
    results = list(tensors_in(node.meta["val"]))
    has_fixed_shape = bool(results) and all(isinstance(size, int) for result in results for size in result.shape)
    is_unpacked = isinstance(node.meta["val"], torch.Tensor) or all(map(is_getitem, node.users))
    return (
        has_fixed_shape
        and is_unpacked
        and all(constant_value(module, each) is not None for each in node.all_input_nodes)
    )


def _substitute(module: fx.GraphModule, node: fx.Node, result: Any, *, named: bool) -> None:
    if isinstance(result, torch.Tensor):
        with module.graph.inserting_before(node):
            replace(node, add_constant(module, f"folded_{node.name}", compact(result), named=named))
        return
    for user in list(node.users):
        _substitute(module, user, result[user.args[1]], named=named)
    module.graph.erase_node(node)
