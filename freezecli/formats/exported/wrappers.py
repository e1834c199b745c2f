"""Dissolve the regions of `no_grad`, a switched-off `autocast` and `nested_compile_region`, so that passes see inside.

The calls of a `no_grad` region keep a note of it, for `gradients.stop_gradients`.
"""

import collections
import copy
from collections.abc import Sequence
from typing import Any

from torch import fx

from freezecli.base.names import unused
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    bodies_of,
    fetch,
    graph_modules,
    is_getitem,
    operator_name,
    replace,
    scope_of,
)
from freezecli.formats.exported.passes.gradients import note_grad_mode

NO_GRAD = "wrap_with_set_grad_enabled"
MARKED = "invoke_subgraph"
# How many arguments each takes before its body's operands.
SETTINGS = {NO_GRAD: 2, "wrap_with_autocast": 5, MARKED: 2}


def uses_autocast(module: fx.GraphModule) -> bool:
    nodes = (node for owner in graph_modules(module) for node in owner.graph.nodes)
    return any(operator_name(node) == "wrap_with_autocast" and node.args[2] for node in nodes)


def marked_classes(module: fx.GraphModule) -> list[str]:
    """The classes of the modules whose `forward` is one `nested_compile_region`."""
    calls = [node for node in all_calls(module) if scope_of(node) and not is_getitem(node)]
    sizes = collections.Counter(call for node in calls for call in scope_of(node))
    marked = [scope_of(node)[-1] for node in calls if operator_name(node) == MARKED]
    return list(dict.fromkeys(call.cls for call in marked if sizes[call] == 1))


def inline_wrappers(module: fx.GraphModule) -> None:
    # Inside an active autocast region, one that switches it off matters.
    idle = {NO_GRAD, MARKED} if uses_autocast(module) else set(SETTINGS)
    for owner in reversed(graph_modules(module)):
        for node in list(owner.graph.nodes):
            if node.op == "call_function" and operator_name(node) in idle:
                _inline(owner, node)


def _inline(owner: fx.GraphModule, node: fx.Node) -> None:
    [body] = bodies_of(node)
    name = operator_name(node)
    is_enabled = bool(node.args[0])
    stack = node.meta.get("nn_module_stack", {})
    for copied in inline_call(owner, node, body, node.args[SETTINGS[name] :]):
        if name == NO_GRAD:
            note_grad_mode(copied, is_enabled=is_enabled)
        if name == MARKED:
            # One body serves several modules, so only its call says which this is.
            copied.meta["nn_module_stack"] = stack


def inline_call(owner: fx.GraphModule, node: fx.Node, body: fx.GraphModule, operands: Sequence[Any]) -> list[fx.Node]:
    """Put one of a call's bodies in its place. Returns the new nodes."""
    references = [operand for operand in node.all_input_nodes if _is_a_body(owner, operand)]
    copies: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with owner.graph.inserting_before(node):
        results: Any = owner.graph.graph_copy(body.graph, copies)
    new_nodes = {inner: copied for inner, copied in copies.items() if inner.op != "placeholder"}
    for inner, copied in new_nodes.items():
        if inner.op == "get_attr":
            copied.target = unused(str(inner.target), dir(owner))
            setattr(owner, copied.target, copy.deepcopy(fetch(body, inner.target)))
    for user in list(node.users):
        position: Any = user.args[-1]
        result = results[position] if isinstance(results, list | tuple) else results
        replace(user, result)
    owner.graph.erase_node(node)
    for reference in references:
        if not reference.users:
            owner.graph.erase_node(reference)
        if all(other.target != reference.target for other in owner.graph.find_nodes(op="get_attr")):
            delattr(owner, str(reference.target))
    return list(new_nodes.values())


def _is_a_body(owner: fx.GraphModule, node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(fetch(owner, node.target), fx.GraphModule)
