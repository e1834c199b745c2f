"""What passes ask of an ONNX graph."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.translating.model import IS_LIVE, LARGEST_LITERAL

Array: TypeAlias = numpy.ndarray[Any, Any]
# A number, the name of a free size, or the value and axis of a size that has neither. Equal ones are equal in a run.
Size: TypeAlias = int | str | tuple[ir.Value, int]


def fixed_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """A constant's tensor. Preserved weights, and those that a caller may override, are not constants."""
    if value is None or value.meta.get(IS_LIVE) or value.is_graph_input():
        return None
    producer = value.producer()
    if producer is not None and (producer.op_type != "Constant" or "sparse_value" in producer.attributes):
        return None
    return ir.convenience.get_const_tensor(value)


def literal(value: ir.Value | None) -> Array | None:
    """A small constant's numbers."""
    tensor = fixed_tensor(value)
    if tensor is None or tensor.size > LARGEST_LITERAL or tensor.dtype is ir.DataType.STRING:
        return None
    return tensor.numpy()


def number(value: ir.Value | None) -> float | None:
    """A constant without axes, which therefore broadcasts nothing."""
    array = literal(value)
    return array.item() if array is not None and not array.ndim else None


def integers(node: ir.Node, position: int, attribute: str) -> list[int] | None:
    """A list that newer opsets pass as an input, and older ones as an attribute."""
    if attribute in node.attributes:
        return list(node.attributes[attribute].as_ints())
    array = literal(optional_input(node, position))
    return None if array is None else array.reshape(-1).tolist()


def operand(node: ir.Node, position: int = 0) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def optional_input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def sizes_of(value: ir.Value | None) -> list[Size] | None:
    if value is None or value.shape is None:
        return None
    return [size if isinstance(size, int) else size.value or (value, axis) for axis, size in enumerate(value.shape)]


def rank_of(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def operator_of(node: ir.Node) -> str:
    """With its domain in front, unless it is a standard one."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def region(node: ir.Node) -> Hashable:
    """Equal for nodes that will lie in one graph and one call of a function."""
    return node.graph, node.meta.get("calls", ())


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    producer = None if value is None else value.producer()
    return producer if producer is not None and producer.op_type in operators and not producer.domain else None


def made_beside(node: ir.Node, value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The value's producer, if it is one of these operators and no function's border parts it from `node`."""
    producer = made_by(value, *operators)
    return producer if producer is not None and region(producer) == region(node) else None


def only_reader(value: ir.Value, *operators: str) -> ir.Node | None:
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    [reader] = value.consumers()
    return reader if reader.op_type in operators and not reader.domain else None


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def permutation(transpose: ir.Node) -> list[int] | None:
    if "perm" in transpose.attributes:
        return list(transpose.attributes["perm"].as_ints())
    rank = rank_of(transpose.inputs[0])
    return None if rank is None else list(reversed(range(rank)))


def opset_of(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)
