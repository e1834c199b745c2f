"""Dissolve the regions that `no_grad` and a switched-off `autocast` leave in a graph. Inference needs neither."""

from typing import Any

from torch import fx

from freezecli.base.names import unused
from freezecli.formats.exported.graph import bodies_of, fetch, graph_modules, operator_name, replace

# How many arguments each takes before its body's operands.
SETTINGS = {"wrap_with_set_grad_enabled": 2, "wrap_with_autocast": 5}


def uses_autocast(module: fx.GraphModule) -> bool:
    nodes = (node for each in graph_modules(module) for node in each.graph.nodes)
    return any(operator_name(node) == "wrap_with_autocast" and node.args[2] for node in nodes)


def inline_wrappers(module: fx.GraphModule) -> None:
    # Inside an active autocast region, one that switches it off matters.
    idle = {"wrap_with_set_grad_enabled"} if uses_autocast(module) else set(SETTINGS)
    for owner in reversed(graph_modules(module)):
        for node in list(owner.graph.nodes):
            if node.op == "call_function" and operator_name(node) in idle:
                _inline(owner, node)


def _inline(owner: fx.GraphModule, node: fx.Node) -> None:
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
        replace(user, results[position] if isinstance(results, list | tuple) else results)
    owner.graph.erase_node(node)
    owner.graph.erase_node(reference)
    delattr(owner, reference.target)
