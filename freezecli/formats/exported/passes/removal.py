"""Remove operators that do nothing, or whose results nothing reads.

linear(dropout(detach(x), train=False))    ->    linear(x)
"""

from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.input_types import Dtypes, is_idle_cast
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nesting import OPERANDS_AT, drop_unread_operands
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    bodies_of,
    graph_modules,
    is_random,
    operator_name,
    replace,
)
from freezecli.formats.exported.graph.weights import remove_weight, weight_of
from freezecli.formats.exported.passes.gradients import DETACHES, carrying_gradients
from freezecli.passes.effects import is_idle_dropout


def remove_dropout(module: fx.GraphModule) -> int:
    """Dropout with train=True stays: the model is random on purpose."""
    return _bypass([node for node in all_calls(module) if is_idle_dropout(operator_name(node), arguments_of(node))])


def remove_no_ops(module: fx.GraphModule) -> int:
    """Remove operators that return their argument itself on every input, and checks that cannot fail.

    A `detach` stays if a gradient from an input or a parameter would pass without it.
    """
    dtypes = Dtypes(module)
    for check in dtypes.idle_checks:
        check.graph.erase_node(check)
    carrying = carrying_gradients(module)
    idle = []
    for node in all_calls(module):
        name = operator_name(node)
        if (
            name == "aten::alias"
            or (name in DETACHES and node.args[0] not in carrying)
            or (is_idle_cast(node) and all(map(dtypes.is_certain, node.all_input_nodes)))
        ):
            idle.append(node)
    return len(dtypes.idle_checks) + _bypass(idle)


def _bypass(nodes: list[fx.Node]) -> int:
    for node in nodes:
        replace(node, node.all_input_nodes[0])
    return len(nodes)


def remove_dead_code(module: fx.GraphModule) -> int:
    removed = 0
    for owner in reversed(graph_modules(module)):
        for node in reversed(owner.graph.nodes):
            if node.target in OPERANDS_AT:
                drop_unread_operands(node)
            weight = weight_of(module, node) if owner is module else None
            if node.users or node.op in ("placeholder", "output") or (weight and weight.live) or _has_effect(node):
                continue
            owner.graph.erase_node(node)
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
    if written_by(node) or is_random(node) or (schema and not schema.returns) or node.target in _torch.ASSERTIONS:
        return True
    return any(_has_effect(inner) for body in bodies_of(node) for inner in all_calls(body))
