"""A pass of your own takes an fx.GraphModule and edits it."""

import torch
from torch import fx


def relu_as_clamp(module: fx.GraphModule) -> int:
    """For a runtime that has a fast clamp: relu(x) -> clamp_min(x, 0). Returns how many nodes changed."""
    nodes = module.graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default)
    for node in nodes:
        node.target = torch.ops.aten.clamp_min.default
        node.args = (node.args[0], 0.0)
    return len(nodes)
