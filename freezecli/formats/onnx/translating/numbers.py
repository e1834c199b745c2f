"""Arithmetic on Python numbers, such as sizes, as functions of tensors without axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from freezecli.formats.exported import _torch as exported
from freezecli.formats.exported.graph.nodes import SCALARS, insert_call
from freezecli.formats.onnx import _torch

# The library computes these as Python does, as long as all operands are integers.
RIGHT_ON_INTEGERS = {getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")}
RIGHT_ON_SIZES = {operator.floordiv, operator.mod, torch.sym_max, torch.sym_min}
ON_NUMBERS: dict[Any, Callable[..., Tensor]] = {
    **{function: function for function in (*RIGHT_ON_INTEGERS, operator.neg, operator.abs, operator.pow, operator.mod)},
    operator.floordiv: functools.partial(torch.div, rounding_mode="floor"),
    operator.truediv: lambda left, right: left.double() / right.double(),
    operator.and_: torch.bitwise_and,
    operator.or_: torch.bitwise_or,
    **dict.fromkeys((operator.not_, torch.sym_not), torch.logical_not),
    **dict.fromkeys((math.trunc, torch.sym_int, torch.sym_float), lambda number: number),  # the final cast does it
    math.floor: torch.floor,
    math.ceil: torch.ceil,
    round: torch.round,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_ite: lambda condition, left, right: torch.where(condition.bool(), left, right),
    torch.sym_sqrt: lambda number: number.double().sqrt(),
}


def dtype_of_number(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def as_blank_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.empty((), dtype=dtype_of_number(value))


def on_tensors(node: fx.Node) -> Callable[..., Tensor] | None:
    """An operation on Python numbers as one on tensors without axes. The library would use float32 and C's division."""
    if node.target is torch.ops.aten.scalar_tensor.default and _takes_a_free_float(node):
        return lambda number, **_: number.to(node.meta["val"].dtype)
    if not isinstance(node.meta.get("val"), SCALARS):
        return None
    dtype = dtype_of_number(node.meta["val"])
    if node.target in _torch.ITEMS:
        return lambda tensor: (tensor.reshape(()) if tensor.dim() else tensor).to(dtype)
    operands = [each.meta["val"] if isinstance(each, fx.Node) else each for each in node.args]
    if node.target not in ON_NUMBERS or _is_right_in_library(node.target, operands):
        return None
    function, common = ON_NUMBERS[node.target], functools.reduce(torch.promote_types, map(dtype_of_number, operands))

    def as_tensor(number: Any) -> Tensor:
        return number.to(common) if isinstance(number, Tensor) else torch.tensor(number, dtype=common)

    return lambda *numbers: function(*map(as_tensor, numbers)).to(dtype)


def _takes_a_free_float(node: fx.Node) -> bool:
    return any(isinstance(each.meta["val"], torch.SymFloat) for each in node.all_input_nodes)


def spell_out_products(graph: fx.Graph) -> None:
    """Tracing may take a product of sizes from some tensor's number of elements or its stride. ONNX has only sizes."""
    readings = (torch.ops.aten.sym_numel.default, torch.ops.aten.sym_stride.int)
    for node in [node for node in graph.nodes if node.target in readings]:
        tensor, *axis = node.args
        shape = tensor.meta["val"].shape
        product: Any = 1
        first = axis[0] % len(shape) + 1 if axis else 0
        if exported.expression_of(math.prod(shape[first:])) != exported.expression_of(node.meta["val"]):
            continue
        with graph.inserting_before(node):
            for index in range(first, len(shape)):
                size = insert_call(node, torch.ops.aten.sym_size.int, (tensor, index), shape[index])
                product = insert_call(node, operator.mul, (product, size), math.prod(shape[first : index + 1]))
        node.replace_all_uses_with(product)
        graph.erase_node(node)


def _is_right_in_library(target: Any, operands: list[Any]) -> bool:
    if any(dtype_of_number(each) is not torch.int64 for each in operands):
        return False
    return target in RIGHT_ON_INTEGERS or (
        target in RIGHT_ON_SIZES and all(exported.is_known(n >= 0) for n in operands)
    )
