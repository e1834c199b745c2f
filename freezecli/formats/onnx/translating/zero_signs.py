"""Find the calls whose zeros must keep their sign, because something later can tell -0.0 from 0.0.

Keeping it takes further nodes in onnxruntime, so only these calls get them (`operators/signed_zeros.py`).
"""

import enum
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nodes import all_calls, arguments_of, bodies_of, nodes_in, operator_name
from freezecli.formats.onnx.copying import constant_node
from freezecli.passes.affine import LAYERS

# Key in a node's metadata, for its `Stake`.
ZERO_SIGN = "zero_sign"
# By the argument whose zeros they tell apart.
SIGN_READERS = {
    **dict.fromkeys(("atan2", "arctan2"), ("self", "other")),
    **dict.fromkeys(("signbit", "digamma", "special_digamma", "special_psi", "polygamma"), ("self",)),
    "copysign": ("other",),
}
# For these, the sign of the imaginary part picks the side of the branch cut.
COMPLEX_SIGN_READERS = {"angle", "log", "sqrt", "pow"}
DIVISIONS = {
    **dict.fromkeys(("div", "divide", "true_divide", "floor_divide"), ("other",)),
    **dict.fromkeys(("reciprocal", "rsqrt"), ("self",)),
    "addcdiv": ("tensor2",),
}
# Their zeros are positive, or in torch too have a sign that depends on the order of a sum.
FORGET_SIGNS = {name.removeprefix("aten::") for name in LAYERS} | {
    *("abs", "square", "exp", "cos", "cosh", "sigmoid", "softplus", "softmax", "log_softmax", "log", "hypot"),
    *("norm", "linalg_vector_norm", "var", "std", "layer_norm", "group_norm", "batch_norm", "instance_norm"),
    *("matmul", "mm", "bmm", "addmm", "einsum", "scaled_dot_product_attention"),
    *("zeros_like", "ones_like", "new_zeros", "new_ones"),
}
# torch's start from 0.0, so that their result does not depend on the signs of zeros.
SUMS = {"sum", "mean", "cumsum"}
COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


class Stake(enum.IntEnum):
    """What the sign of a zero decides."""

    NOTHING = 0
    INFINITY = 1  # only which infinity a division by it gives
    VALUE = 2


def stake_of(node: fx.Node) -> Stake:
    stake: Stake = node.meta.get(ZERO_SIGN, Stake.NOTHING)
    return stake


def mark_zero_signs(module: fx.GraphModule) -> None:
    callers = {body.graph: call for call in all_calls(module) for body in bodies_of(call)}
    pending = [told for call in all_calls(module) for told in _told_apart_by(call)]
    while pending:
        node, stake = pending.pop()
        if stake_of(node) >= stake or not _has_floats(node) or _forgets_signs(node, stake):
            continue
        node.meta[ZERO_SIGN] = stake
        if _name(node) not in SUMS:
            pending += [(origin, stake) for origin in _origins(node, callers)]


def _name(node: fx.Node) -> str:
    return operator_name(node).removeprefix("aten::")


def _told_apart_by(call: fx.Node) -> Iterator[tuple[fx.Node, Stake]]:
    name = _name(call)
    arguments = arguments_of(call)
    first = arguments.get("self")
    if name in SIGN_READERS:
        for operand in nodes_in([arguments[key] for key in SIGN_READERS[name]]):
            yield operand, Stake.VALUE
    elif name in DIVISIONS:
        for operand in nodes_in([arguments[key] for key in DIVISIONS[name]]):
            yield operand, Stake.INFINITY
    elif not isinstance(first, fx.Node) or not isinstance(first.meta.get("val"), torch.Tensor):
        return
    elif name in COMPLEX_SIGN_READERS and first.meta["val"].is_complex():
        yield first, Stake.VALUE
    elif name == "pow" and (isinstance(arguments["exponent"], fx.Node) or arguments["exponent"].real < 0):
        yield first, Stake.INFINITY


def _has_floats(node: fx.Node) -> bool:
    tensors = [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
    return any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors)


def _forgets_signs(node: fx.Node, stake: Stake) -> bool:
    """Whether neither the call nor those before it need care."""
    if node.op != "call_function":
        return False
    name = _name(node)
    arguments = arguments_of(node)
    if name in SUMS:
        # Many ordinary models divide by a sum, and only one of nothing but -0.0 would differ.
        return stake is Stake.INFINITY
    if name in ("add", "sub", "rsub"):
        return _is_number(arguments["other"]) and arguments["other"] != 0
    if name in ("clamp", "clamp_min", "clip"):
        return _is_number(arguments["min"]) and arguments["min"] > 0
    if name == "pow":
        return _is_number(arguments["exponent"]) and arguments["exponent"] % 2 == 0
    return name in FORGET_SIGNS


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _origins(node: fx.Node, callers: dict[fx.Graph, fx.Node]) -> list[fx.Node]:
    """The values whose zeros may become this one's."""
    if node.op == "get_attr":
        return [user for user in node.users if node in written_by(user)]  # state comes from the call before
    if node.op == "placeholder":
        caller = callers.get(node.graph)
        return [caller] if caller else []
    results = [result for body in bodies_of(node) for result in body.graph.output_node().all_input_nodes]
    return [*node.all_input_nodes, *results]


def with_zero_signs(where: ir.Node, add: Callable[[ir.Node], ir.Node]) -> ir.Value:
    """The result of a `Where` with the signs of its zeros. onnxruntime keeps those only in the last operand.

    The reciprocal of a zero is an infinity, whose sign survives.
    """
    test, if_true, if_false = where.inputs
    [result] = where.outputs
    dtype = result.dtype
    if dtype is None or not dtype.is_floating_point() or _cannot_lose_a_sign(where):
        return result

    def emit(op_type: str, *inputs: ir.Value | None, dtype: ir.DataType = dtype) -> ir.Value:
        [value] = add(ir.node(op_type, inputs)).outputs
        value.dtype = dtype
        return value

    [zero] = add(constant_node(ir.tensor(0.0, dtype=dtype))).outputs
    reciprocals = emit("Where", test, emit("Reciprocal", if_true), emit("Reciprocal", if_false))
    is_not_zero = emit("Greater", emit("Abs", result), zero, dtype=ir.DataType.BOOL)
    return emit("Where", is_not_zero, result, emit("Reciprocal", reciprocals))


def _cannot_lose_a_sign(where: ir.Node) -> bool:
    """As in `where(x == 0, 1, x)`. After a `Not`, onnxruntime would swap the operands."""
    test, if_true, _ = where.inputs
    assert test is not None and if_true is not None
    comparison = test.producer()
    constant = ir.convenience.get_const_tensor(if_true)
    if comparison is None or comparison.op_type not in COMPARISONS or constant is None or constant.size != 1:
        return False
    return str(float(constant.numpy().item())) != "-0.0"
