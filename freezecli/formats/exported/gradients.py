"""Which values of a program carry a gradient back to its inputs."""

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported.graph import graph_modules, operator_name

DETACHES = {"aten::detach", "aten::detach_"}
# Key in a module's metadata: the program is written as a torch file, whose callers may differentiate it.
KEEPS_GRADIENTS = "keeps_gradients"


def carrying_gradients(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes that may depend differentiably on an input. None do in a program that keeps no gradients."""
    carrying: set[fx.Node] = set()
    if not module.meta.get(KEEPS_GRADIENTS):
        return carrying
    for each in graph_modules(module):
        for node in each.graph.nodes:
            is_reached = node.op == "placeholder" or not carrying.isdisjoint(node.all_input_nodes)
            if is_reached and operator_name(node) not in DETACHES and _has_floats(node):
                carrying.add(node)
    return carrying


def _has_floats(node: fx.Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    return any(isinstance(each, torch.Tensor) and (each.is_floating_point() or each.is_complex()) for each in values)
