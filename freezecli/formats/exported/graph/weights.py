"""The tensors of a program. Each is an attribute of its module, read by one `get_attr` node."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx, nn

from freezecli.base.names import unused
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nesting import handed_to, outermost, place_in_root
from freezecli.formats.exported.graph.nodes import fetch
from freezecli.passes.memory import storage_key
from freezecli.passes.spilling import spilled


@dataclass
class Weight:
    name: str
    kind: Literal["parameter", "buffer", "transient buffer", "constant"]
    # A weight that is preserved or written stays live: nothing is folded into or out of it.
    live: bool = True
    # False for literals and folded results, which the model's author never named.
    named: bool = True


def weights_of(module: fx.GraphModule) -> dict[str, Weight]:
    """By `get_attr` target, which is the weight's dotted name unless a GraphModule has its own use for that."""
    weights: dict[str, Weight] = module.meta.setdefault("weights", {})
    return weights


def weight_of(module: fx.GraphModule, node: object) -> Weight | None:
    """The weight that a node reads, or that an input of a body stands for."""
    node = outermost(module, node) if isinstance(node, fx.Node) else node
    if isinstance(node, fx.Node) and node.op == "get_attr" and node.graph is module.graph:
        return weights_of(module).get(str(node.target))
    return None


def weight_nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.find_nodes(op="get_attr") if node.target in weights_of(module)]


def add_weight(
    module: fx.GraphModule, weight: Weight, tensor: torch.Tensor, fake: torch.Tensor | None = None
) -> fx.Node:
    """Attach a tensor, and read it at the graph's insertion point."""
    root = weight.name.partition(".")[0]
    is_reserved = hasattr(fx.GraphModule, root) or root in ("meta", "training")
    target = unused(f"model_{weight.name}" if is_reserved else weight.name, weights_of(module))
    weights_of(module)[target] = weight
    store(module, target, tensor)
    node = module.graph.create_node("get_attr", target)
    node.meta["val"] = _torch.as_fake(module.meta["fake_mode"], tensor) if fake is None else fake
    return node


def add_constant(module: fx.GraphModule, name: str, tensor: torch.Tensor, *, named: bool) -> fx.Node:
    taken = {weight.name for weight in weights_of(module).values()}
    if "." not in name:
        taken |= {each.partition(".")[0] for each in taken}
    return add_weight(module, Weight(unused(name, taken), "constant", live=False, named=named), spilled(tensor))


def add_constant_for(
    reader: fx.Node, module: fx.GraphModule, name: str, tensor: torch.Tensor, *, named: bool
) -> fx.Node:
    """A new constant as a node of any graph sees it."""
    with module.graph.inserting_before(place_in_root(module, reader)):
        return handed_to(module, reader.graph, add_constant(module, name, tensor, named=named))


def store(module: fx.GraphModule, target: str, tensor: torch.Tensor) -> None:
    *parents, leaf = target.split(".")
    owner: torch.nn.Module = module
    for name in parents:
        if not isinstance(getattr(owner, name, None), torch.nn.Module):
            _torch.put(owner, name, torch.nn.Module())
        owner = getattr(owner, name)
    tensor = tensor.detach()
    if weights_of(module)[target].kind == "parameter" or isinstance(getattr(owner, leaf, None), nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    _torch.put(owner, leaf, tensor)


def remove_weight(module: fx.GraphModule, target: str) -> None:
    parent, _, leaf = target.rpartition(".")
    delattr(fetch(module, parent) if parent else module, leaf)
    del weights_of(module)[target]


def constant_value(module: fx.GraphModule, node: object) -> torch.Tensor | None:
    """The tensor behind a node, if a pass may rely on it."""
    weight = weight_of(module, node)
    if weight is None or weight.live or not isinstance(node, fx.Node):
        return None
    value: torch.Tensor = fetch(module, outermost(module, node).target)
    return value


def shared_storages(module: fx.GraphModule) -> set[int]:
    """Buffers that several weights in use are views of. Replacing one of those weights frees nothing."""
    uses = Counter(storage_key(fetch(module, node.target)) for node in weight_nodes(module) if node.users)
    return {key for key, count in uses.items() if count > 1}
