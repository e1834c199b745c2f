"""Remove operators that do nothing, or whose results nothing reads.

linear(dropout(detach(x), train=False))    ->    linear(x)
"""

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported import _torch, graph
from freezecli.formats.exported.aliasing import written_by
from freezecli.formats.exported.gradients import DETACHES, carrying_gradients
from freezecli.formats.exported.nesting import OPERANDS_AT, drop_unread_operands
from freezecli.formats.exported.weights import remove_weight, weight_of
from freezecli.passes.effects import is_idle_dropout

IDENTITIES = DETACHES | {"aten::alias"}
CASTS = {"aten::to", "aten::type_as"}


def remove_dropout(module: fx.GraphModule) -> int:
    """Dropout with train=True stays: the model is random on purpose."""
    return _bypass(
        [
            node
            for node in graph.all_calls(module)
            if is_idle_dropout(graph.operator_name(node), graph.arguments_of(node))
        ]
    )


def remove_no_ops(module: fx.GraphModule) -> int:
    """Remove operators that return their argument itself, and checks of what the graph's metadata already shows.

    A `detach` stays if a gradient from an input would pass without it.
    """
    checks = [
        node for node in graph.all_calls(module) if node.target is _torch.ASSERT_METADATA and _is_idle_check(node)
    ]
    for node in checks:
        node.graph.erase_node(node)
    carrying = carrying_gradients(module)
    detaches = (node for node in graph.all_calls(module) if graph.operator_name(node) in DETACHES)
    needed = {node for node in detaches if node.args[0] in carrying}
    idle = [node for node in graph.all_calls(module) if _returns_its_argument(node) and node not in needed]
    return len(checks) + _bypass(idle)


def _is_idle_check(node: fx.Node) -> bool:
    arguments = graph.arguments_of(node)
    return arguments["size"] is None and arguments["stride"] is None


def _returns_its_argument(node: fx.Node) -> bool:
    name = graph.operator_name(node)
    if name not in CASTS:
        return name in IDENTITIES
    arguments = graph.arguments_of(node)
    before, after = arguments["self"].meta["val"], node.meta["val"]
    keeps_memory = not arguments.get("copy") and arguments.get("memory_format") in (None, torch.preserve_format)
    return keeps_memory and (before.dtype, before.device) == (after.dtype, after.device)


def _bypass(nodes: list[fx.Node]) -> int:
    for node in nodes:
        graph.replace(node, node.all_input_nodes[0])
    return len(nodes)


def remove_dead_code(module: fx.GraphModule) -> int:
    removed = 0
    for each in reversed(graph.graph_modules(module)):
        for node in reversed(each.graph.nodes):
            if node.target in OPERANDS_AT:
                drop_unread_operands(node)
            weight = weight_of(module, node) if each is module else None
            if node.users or node.op in ("placeholder", "output") or (weight and weight.live) or _has_effect(node):
                continue
            each.graph.erase_node(node)
            removed += node.op == "call_function"
            if weight:
                remove_weight(module, node.target)
    return removed


def _has_effect(node: fx.Node) -> bool:
    if node.op != "call_function":
        return node.op != "get_attr"
    # Entering and leaving a `vmap` or `jvp` region are calls whose results may be unread.
    if getattr(node.target, "__name__", "").endswith(("_nesting", "_dual_level")):
        return True
    schema = schema_of(node.target)
    # Drawing random numbers is an effect: it moves the generator on.
    if written_by(node) or graph.is_random(node) or (schema and not schema.returns) or node.target in _torch.ASSERTIONS:
        return True
    return any(_has_effect(inner) for body in graph.bodies_of(node) for inner in graph.all_calls(body))
