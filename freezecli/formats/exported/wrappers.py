"""Dissolve the regions of `no_grad`, a switched-off `autocast` and `nested_compile_region`, so that passes see inside.

    with no_grad(): y = f(x)    ->    y = f(detach(x))

The `detach` is there only if `x` carries a gradient that is to be kept.
"""

import collections
import copy
from typing import Any

import torch
from torch import fx

from freezecli.base.names import unused
from freezecli.formats.exported.aliasing import written_by
from freezecli.formats.exported.gradients import carrying_gradients
from freezecli.formats.exported.graph import (
    all_calls,
    bodies_of,
    fetch,
    graph_modules,
    insert_call,
    is_getitem,
    operator_name,
    replace,
    scope_of,
)

NO_GRAD = "wrap_with_set_grad_enabled"
MARKED = "invoke_subgraph"
# How many arguments each takes before its body's operands.
SETTINGS = {NO_GRAD: 2, "wrap_with_autocast": 5, MARKED: 2}


def uses_autocast(module: fx.GraphModule) -> bool:
    nodes = (node for each in graph_modules(module) for node in each.graph.nodes)
    return any(operator_name(node) == "wrap_with_autocast" and node.args[2] for node in nodes)


def marked_classes(module: fx.GraphModule) -> list[str]:
    """The classes of the modules whose `forward` is one `nested_compile_region`."""
    calls = [node for node in all_calls(module) if scope_of(node) and not is_getitem(node)]
    sizes = collections.Counter(each for node in calls for each in scope_of(node))
    marked = [scope_of(node)[-1] for node in calls if operator_name(node) == MARKED]
    return list(dict.fromkeys(each.cls for each in marked if sizes[each] == 1))


def inline_wrappers(module: fx.GraphModule) -> None:
    # Inside an active autocast region, one that switches it off matters.
    idle = {NO_GRAD, MARKED} if uses_autocast(module) else set(SETTINGS)
    carrying = carrying_gradients(module)
    for owner in reversed(graph_modules(module)):
        for node in list(owner.graph.nodes):
            if node.op != "call_function" or operator_name(node) not in idle:
                continue
            operands = [each for each in node.all_input_nodes if each in carrying]
            if operator_name(node) == NO_GRAD and not node.args[0] and operands:
                if carrying.intersection(written_by(node)):
                    continue  # the tensor changes but keeps its gradient, which only the region itself can say
                _detach(node, operands)
            _inline(owner, node, carrying)


def _detach(node: fx.Node, operands: list[fx.Node]) -> None:
    with node.graph.inserting_before(node):
        for operand in operands:
            detached = insert_call(node, torch.ops.aten.detach.default, (operand,), operand.meta["val"])
            node.replace_input_with(operand, detached)


def _inline(owner: fx.GraphModule, node: fx.Node, carrying: set[fx.Node]) -> None:
    [body] = bodies_of(node)
    settings = SETTINGS[operator_name(node)]
    reference = next(each for each in node.all_input_nodes if each.op == "get_attr")
    copies: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[settings:], strict=True))
    operands = set(copies)
    with owner.graph.inserting_before(node):
        results: Any = owner.graph.graph_copy(body.graph, copies)
    for inner in [each for each in copies if each not in operands]:
        if inner.op == "get_attr":
            copies[inner].target = unused(str(inner.target), dir(owner))
            setattr(owner, copies[inner].target, copy.deepcopy(fetch(body, inner.target)))
        if operator_name(node) == MARKED:
            # One body serves several modules, so only its call says which this is.
            copies[inner].meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
    for user in list(node.users):
        position: Any = user.args[-1]
        result = results[position] if isinstance(results, list | tuple) else results
        if user in carrying:
            carrying.add(result)
        replace(user, result)
    owner.graph.erase_node(node)
    if not reference.users:
        owner.graph.erase_node(reference)
    if all(each.target != reference.target for each in owner.graph.find_nodes(op="get_attr")):
        delattr(owner, str(reference.target))
