"""Find the calls whose whole results must be exact in a further runtime: those that are later rounded or compared.

Some runtimes divide by multiplying with the reciprocal. Anywhere else, that last bit is ordinary rounding.
"""

from collections.abc import Hashable, Iterable

import torch
from torch import fx

from freezecli.formats.exported.graph.nodes import arguments_of, bodies_of, operator_name
from freezecli.formats.onnx.checking.judge import EXACT_WHEN_WHOLE
from freezecli.formats.onnx.translating.calls import call_key
from freezecli.passes.affine import LAYERS

STEPS = {
    *("floor", "ceil", "trunc", "fix", "round", "frac", "floor_divide", "remainder", "fmod", "sign", "sgn"),
    *("eq", "ne", "lt", "le", "gt", "ge", "isin", "bucketize", "searchsorted", "histc", "heaviside", "threshold"),
    *("item", "_local_scalar_dense"),
}
CASTS = {"to", "_to_copy", "type_as", "copy"}
# No model counts on a whole result from these.
BLURRING = {name.removeprefix("aten::") for name in LAYERS} | {
    *("matmul", "mm", "bmm", "addmm", "einsum", "scaled_dot_product_attention"),
    *("softmax", "log_softmax", "sigmoid", "tanh", "gelu", "silu", "sin", "cos"),
    *("layer_norm", "group_norm", "batch_norm", "instance_norm", "rms_norm"),
}


def exact_calls(graphs: Iterable[fx.Graph]) -> set[Hashable]:
    """Their keys. Whatever enters or leaves a branch or a loop counts as rounded."""
    pending = [node for graph in graphs for node in graph.nodes if node.op == "call_function" and _is_step(node)]
    reached = set()
    while pending:
        node = pending.pop()
        if node not in reached and _name(node) not in BLURRING:
            reached.add(node)
            pending += filter(_may_hold_floats, node.all_input_nodes)
            pending += [body.graph.output_node() for body in bodies_of(node)]
    return {call_key(node) for node in reached if operator_name(node) in EXACT_WHEN_WHOLE}


def _name(node: fx.Node) -> str:
    return operator_name(node).removeprefix("aten::")


def _is_step(call: fx.Node) -> bool:
    if _name(call) in CASTS:
        return not _may_hold_floats(call)
    if _name(call) == "div":
        return arguments_of(call).get("rounding_mode") is not None
    return _name(call) in STEPS or bool(bodies_of(call))


def _may_hold_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    return not isinstance(value, int | torch.SymInt)
