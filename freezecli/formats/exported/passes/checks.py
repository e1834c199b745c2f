"""Notice what a pass changed, and check that the graph is still sound."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.base.errors import cause_of, is_out_of_memory
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.inference import Inference
from freezecli.formats.exported.graph.nodes import bodies_of, fetch, graph_modules, place_of, type_text
from freezecli.formats.exported.graph.weights import Weight, weights_of

Snapshot = dict[fx.Node, tuple[Any, ...]]


def snapshot(module: fx.GraphModule) -> Snapshot:
    """Enough about each node to tell later whether it has changed."""
    return {
        node: (node.target, node.args, node.kwargs, _identity(node.meta.get("val")), _attribute_identity(each, node))
        for each in graph_modules(module)
        for node in each.graph.nodes
    }


def _identity(value: object) -> tuple[int, ...]:
    return tuple(map(id, value)) if isinstance(value, list | tuple) else (id(value),)


def _attribute_identity(module: fx.GraphModule, node: fx.Node) -> int | None:
    try:
        return id(fetch(module, node.target)) if node.op == "get_attr" else None
    except AttributeError:
        return None


def changed_nodes(before: Snapshot, after: Snapshot) -> list[fx.Node]:
    return [node for node, state in after.items() if before.get(node) != state]


def retyped_nodes(before: Snapshot, changed: list[fx.Node]) -> list[fx.Node]:
    """Those whose metadata is in doubt. One that only had an input swapped for another of its type is not."""

    def typed(target: Any, args: Any, kwargs: Any, *identities: Any) -> Any:
        return target, fx.node.map_arg((args, kwargs), lambda each: _exact_type(each.meta.get("val"))), identities

    now = {node: (node.target, node.args, node.kwargs, _identity(node.meta.get("val")), None) for node in changed}
    return [node for node in changed if node not in before or typed(*before[node]) != typed(*now[node])]


def _exact_type(value: object) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, [_torch.expression_of(size) for size in value.shape]
    return id(value)


def signature(module: fx.GraphModule) -> list[list[str]]:
    inputs = module.graph.find_nodes(op="placeholder")
    outputs = pytree.tree_leaves([node.args[0] for node in module.graph.find_nodes(op="output")])
    return [
        [type_text(node.meta.get("val") if isinstance(node, fx.Node) else node) for node in side]
        for side in (inputs, outputs)
    ]


def structural_problems(module: fx.GraphModule, *, recompile: bool) -> Iterator[str]:
    for each in graph_modules(module):
        try:
            each.graph.lint()
            if recompile:
                each.recompile()
        except Exception as error:  # any kind, from fx or from compiling the code that it generates
            yield f"the graph is malformed: {cause_of(error)}"
        for node in [*each.graph.find_nodes(op="call_method"), *each.graph.find_nodes(op="call_module")]:
            yield f"node '{node.name}' is a {node.op} node; only operators such as torch.ops.aten.* can be saved"


def refresh_metadata(module: fx.GraphModule, changed: list[fx.Node]) -> list[str]:
    """Give changed nodes the metadata that their operators return, and report where it claimed something else."""
    problems = []
    stale, inference = set(changed), Inference(module.meta["fake_mode"])
    for each in graph_modules(module):
        for node in each.graph.nodes:
            if node not in stale or node.op not in ("call_function", "get_attr") or bodies_of(node):
                continue
            try:
                value = _fake_result(module, each, node, inference)
            except Exception as error:  # whatever the kernel raises on fake tensors
                if is_out_of_memory(error):
                    raise
                problems.append(f"node '{node.name}' in {place_of(node)} cannot run: {cause_of(error)}")
                continue
            if node.op == "call_function" and "nn_module_stack" not in node.meta:
                _adopt_scope(node)
            if "val" in node.meta and _describes(node.meta["val"], value):
                continue
            if "val" in node.meta and node.op != "get_attr":
                claim = f"{type_text(value)}, but its metadata says {type_text(node.meta['val'])}"
                problems.append(f"node '{node.name}' in {place_of(node)} returns {claim}")
            if not isinstance(value, fx.GraphModule):
                node.meta["val"] = value
                stale.update(node.users)
    return problems


def _describes(claimed: object, value: object) -> bool:
    """Where a free size is 1 in the example, torch's recording may have it as 1, and its inference as a formula."""
    if isinstance(claimed, torch.Tensor) and isinstance(value, torch.Tensor) and claimed.dim() == value.dim():
        pairs = zip(claimed.shape, value.shape, strict=True)
        return claimed.dtype == value.dtype and all(_is_same_size(*pair) for pair in pairs)
    return type_text(claimed) == type_text(value)


def _is_same_size(claimed: int | torch.SymInt, found: int | torch.SymInt) -> bool:
    fixed = [each if isinstance(each, int) else None for each in map(_torch.expression_of, (claimed, found))]
    return fixed[0] == fixed[1] or fixed[0] == _torch.example_of(found) == 1


def _fake_result(root: fx.GraphModule, owner: fx.GraphModule, node: fx.Node, inference: Inference) -> Any:
    if node.op == "get_attr":
        value = fetch(owner, node.target)
        if not isinstance(value, torch.Tensor):
            return value
        if owner is root:
            name = str(node.target)
            weights_of(root).setdefault(name, Weight(name, "constant", live=False))
        return _torch.as_fake(root.meta["fake_mode"], value)
    if node.target in _torch.ASSERTIONS:
        return node.meta.get("val")
    return inference.result_of(node)


def _adopt_scope(node: fx.Node) -> None:
    """A node that a pass added belongs to the module that made its input, or else to one that reads it."""
    neighbours = [each for each in [*node.all_input_nodes, *node.users] if each.op == "call_function"]
    model = next((each for each in neighbours if "nn_module_stack" in each.meta), None)
    node.meta.update({key: model.meta[key] for key in ("nn_module_stack", "function") if model and key in model.meta})
