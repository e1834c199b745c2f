"""Dissolve the regions that `no_grad` and a switched-off `autocast` leave in a graph, so that passes see inside.

    with no_grad(): y = f(x)    ->    y = f(detach(x))

The `detach` is there only if `x` carries a gradient that is to be kept.
"""

from typing import Any

import torch
from torch import fx

from freezecli.base.names import unused
from freezecli.formats.exported.aliasing import written_by
from freezecli.formats.exported.gradients import carrying_gradients
from freezecli.formats.exported.graph import bodies_of, fetch, graph_modules, insert_call, operator_name, replace

NO_GRAD = "wrap_with_set_grad_enabled"
# How many arguments each takes before its body's operands.
SETTINGS = {NO_GRAD: 2, "wrap_with_autocast": 5}


def uses_autocast(module: fx.GraphModule) -> bool:
    nodes = (node for each in graph_modules(module) for node in each.graph.nodes)
    return any(operator_name(node) == "wrap_with_autocast" and node.args[2] for node in nodes)


def inline_wrappers(module: fx.GraphModule) -> None:
    # Inside an active autocast region, one that switches it off matters.
    idle = {NO_GRAD} if uses_autocast(module) else set(SETTINGS)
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
    reference: Any = node.args[settings - 1]
    copies: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), node.args[settings:], strict=True))
    for inner in body.graph.find_nodes(op="get_attr"):
        name = unused(inner.target, dir(owner))
        setattr(owner, name, fetch(body, inner.target))
        inner.target = name
    with owner.graph.inserting_before(node):
        results: Any = owner.graph.graph_copy(body.graph, copies)
    for user in list(node.users):
        position: Any = user.args[-1]
        result = results[position] if isinstance(results, list | tuple) else results
        if user in carrying:
            carrying.add(result)
        replace(user, result)
    owner.graph.erase_node(node)
    owner.graph.erase_node(reference)
    delattr(owner, reference.target)
