"""Which values of a program carry a gradient, and the `detach` calls that stand for `no_grad`.

with no_grad(): y = f(x)       ->    y = f(detach(x))
with no_grad(): x.clamp_(0)    ->    detach(x).clamp_(0), which leaves `x` its gradient
"""

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.input_types import is_idle_cast
from freezecli.formats.exported.graph.aliasing import Aliases, viewed_by, written_by
from freezecli.formats.exported.graph.nodes import (
    STAYS_IN_TORCH,
    arguments_of,
    graph_modules,
    insert_call,
    operator_name,
)
from freezecli.formats.exported.graph.weights import weight_of
from freezecli.passes.effects import is_idle_dropout

DETACHES = {"aten::detach", "aten::detach_"}
# Key in a node's custom metadata, until `stop_gradients` has run: whether the model switched gradients off around it.
WITHOUT_GRAD = "without_grad"


def note_grad_mode(node: fx.Node, *, is_enabled: bool) -> None:
    """The first note counts, so that of the innermost region must come first."""
    node.meta["custom"] = {WITHOUT_GRAD: not is_enabled} | node.meta.get("custom", {})


def is_without_grad(node: fx.Node) -> bool:
    return bool(node.meta.get("custom", {}).get(WITHOUT_GRAD))


def carrying_gradients(module: fx.GraphModule) -> set[fx.Node]:
    """The nodes that may depend differentiably on an input or a parameter. None do on the way to ONNX."""
    carrying: set[fx.Node] = set()
    if not module.meta.get(STAYS_IN_TORCH):
        return carrying
    for owner in graph_modules(module):
        aliases = Aliases(owner.graph)
        for node in owner.graph.nodes:
            is_reached = _is_origin(module, node) or not carrying.isdisjoint(node.all_input_nodes)
            if not is_reached or operator_name(node) in DETACHES or not _has_floats(node):
                continue
            carrying.add(node)
            for written in written_by(node):
                carrying.update(aliases.group(written))
    return carrying


def _is_origin(module: fx.GraphModule, node: fx.Node) -> bool:
    if node.op not in ("placeholder", "get_attr"):
        return False
    if weight := weight_of(module, node):
        return weight.live and weight.kind == "parameter"
    return node.op == "placeholder"


def _has_floats(node: fx.Node) -> bool:
    tensors = [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def stop_gradients(module: fx.GraphModule) -> None:
    """Detach the operands of the calls that are noted as without grad, where they carry a gradient."""
    noted = {node for owner in graph_modules(module) for node in owner.graph.nodes if _take_note(node)}
    carrying = carrying_gradients(module) if noted else set()
    if not carrying:
        return
    stopping = {node for node in noted if _has_floats(node) and not _keeps_its_operand(node)}
    for owner in graph_modules(module):
        aliases = Aliases(owner.graph)
        # What such a call gives has no gradient, unless another call then writes one into it.
        stopped = {node for node in owner.graph.nodes if node in stopping and noted.issuperset(aliases.writers(node))}
        flowing = carrying - stopped
        for node in list(owner.graph.nodes):
            if node in stopping:
                _detach_operands(node, flowing)


def _take_note(node: fx.Node) -> bool:
    custom = dict(node.meta.get("custom", {}))
    if WITHOUT_GRAD not in custom:
        return False
    is_without_grad = custom.pop(WITHOUT_GRAD)
    node.meta["custom"] = custom
    return is_without_grad and node.op == "call_function"


def _keeps_its_operand(node: fx.Node) -> bool:
    """Such a call returns the very tensor that it is given, with its gradient, in any grad mode."""
    name = operator_name(node)
    if name == "aten::contiguous":
        return _strides(node) == _strides(node.all_input_nodes[0])
    if name in DETACHES or name == "aten::requires_grad_" or torch.Tag.inplace_view in getattr(node.target, "tags", ()):
        return True
    return is_idle_cast(node) or is_idle_dropout(name, arguments_of(node))


def _strides(node: fx.Node) -> list[object]:
    return [_torch.expression_of(stride) for stride in node.meta["val"].stride()]


def _detach_operands(node: fx.Node, flowing: set[fx.Node]) -> None:
    written = written_by(node)
    returns_what_it_writes = len(written) == 1 and viewed_by(node) == written
    if returns_what_it_writes and written[0] in flowing and isinstance(node.meta["val"], torch.Tensor):
        node.replace_all_uses_with(written[0])
    for operand in node.all_input_nodes:
        if operand in flowing and isinstance(operand.meta["val"], torch.Tensor):
            with node.graph.inserting_before(node):
                detached = insert_call(node, torch.ops.aten.detach.default, (operand,), operand.meta["val"])
            node.replace_input_with(operand, detached)
