"""One operator call apart from its graph, and what makes two calls the same."""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import pytree, schema_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import SCALARS, is_getitem
from freezecli.formats.onnx.translating.finite import KEPT_AWAY, kept_away
from freezecli.formats.onnx.translating.zero_signs import ZERO_SIGN, stake_of

PER_AXIS = {"kernel_size", "stride", "padding", "output_padding", "dilation"}


def blank(value: Any, resize: Callable[[Any], Any] = lambda size: size) -> Any:
    """A fake value of its own, and contiguous: ONNX has no strides. Call it in fake mode."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty([resize(size) for size in value.shape], dtype=value.dtype, device=value.device)


def alone(node: fx.Node, mode: _torch.FakeMode, resize: Callable[[Any], Any] | None = None) -> fx.Node:
    """A copy of the call in a graph that returns each of its results. `resize` maps its sizes and integer arguments."""
    graph = fx.Graph()
    inputs = {each: graph.placeholder(f"input_{index}") for index, each in enumerate(node.all_input_nodes)}
    with _torch.faking(mode):
        for original, placeholder in inputs.items():
            placeholder.meta["val"] = blank(original.meta["val"], resize or (lambda size: size))
    call = graph.node_copy(node, inputs.__getitem__)
    value = node.meta["val"]
    if resize:
        call.args = fx.node.map_aggregate(call.args, resize)
        fakes = fx.node.map_arg((call.args, call.kwargs), lambda each: each.meta["val"])
        value = _torch.fake_call(mode, call.target, *fakes)[0]  # type: ignore[arg-type]
    call.meta = {"val": value, "nn_module_stack": {}, KEPT_AWAY: kept_away(node), ZERO_SIGN: stake_of(node)}
    results = [call]
    if isinstance(value, list | tuple):
        results = [graph.call_function(operator.getitem, (call, index)) for index in used_results(node)]
        for result, index in zip(results, used_results(node), strict=True):
            result.meta["val"] = value[index]
    graph.output(tuple(results))
    return call


def spell_out_arguments(call: fx.Node) -> None:
    """The library takes neither one number in a list for all axes, nor torch's empty vector among what is joined."""
    schema = schema_of(call.target)
    for position, (parameter, value) in enumerate(zip(schema.arguments if schema else (), call.args, strict=False)):
        if parameter.name in PER_AXIS and parameter.N and isinstance(value, list | tuple) and len(value) == 1:
            call.update_arg(position, list(value) * parameter.N)
    if call.target is torch.ops.aten.cat.default:
        parts: Any = call.args[0]
        call.update_arg(0, [each for each in parts if each.meta["val"].dim() == call.meta["val"].dim()])


def used_results(node: fx.Node) -> list[int]:
    """The positions that are read, of an operator with several results."""
    count = len(node.meta["val"])
    if not all(map(is_getitem, node.users)):
        return list(range(count))
    positions: list[Any] = [user.args[1] for user in node.users]
    return sorted({position % count for position in positions})


def call_key(node: fx.Node) -> Hashable:
    """Equal for calls of one operator with equal arguments, dtypes and symbolic shapes."""
    positions = {each: index for index, each in enumerate(node.all_input_nodes)}
    leaves, structure = pytree.tree_flatten((node.args, node.kwargs))
    arguments = tuple(
        (positions[leaf], _type_key(leaf.meta["val"])) if isinstance(leaf, fx.Node) else repr(leaf) for leaf in leaves
    )
    results = tuple(used_results(node)) if isinstance(node.meta["val"], list | tuple) else None
    return node.target, arguments, repr(structure), results, kept_away(node), stake_of(node)


def _type_key(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(map(_torch.expression_of, value.shape))
    return (type(value).__name__, _torch.expression_of(value)) if isinstance(value, SCALARS) else id(value)
