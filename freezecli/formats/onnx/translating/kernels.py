"""Where onnxruntime has no kernel for a narrow type, compute in a wider one.

Where(test, a: bool, b: bool)    ->    Cast(Where(test, Cast(a, uint8), Cast(b, uint8)), bool)
"""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

Type = ir.DataType
# For each type, those that hold all its values, the cheapest first.
WIDER = {
    Type.BOOL: (Type.UINT8, Type.INT32, Type.INT64, Type.FLOAT),
    Type.UINT8: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.INT8: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.INT16: (Type.INT32, Type.INT64, Type.FLOAT),
    Type.INT32: (Type.INT64, Type.DOUBLE),
}


def widen_for_kernels(graph: ir.Graph, opset: int) -> None:
    for node in list(graph.all_nodes()):
        for parameter, supported in _kernel_types(node.op_type, opset).items() if not node.domain else ():
            schema = onnx.defs.get_schema(node.op_type, opset)
            positions = _positions(schema.inputs, len(node.inputs), parameter)
            operands = [operand for position in positions if (operand := node.inputs[position]) is not None]
            narrow = next((each.dtype for each in operands if each.dtype is not None), None)
            if narrow is None or (narrow.name in supported and not _cannot_reduce(node, narrow)):
                continue
            choices = [Type.FLOAT] if _cannot_reduce(node, narrow) else WIDER.get(narrow, ())
            if wide := next((each for each in choices if each.name in supported), None):
                _widen(node, positions, _positions(schema.outputs, len(node.outputs), parameter), narrow, wide)


def _cannot_reduce(node: ir.Node, dtype: ir.DataType) -> bool:
    """The scatter kernels are registered for these types, and fail when they are run."""
    reduction = node.attributes.get_string("reduction") if node.op_type.startswith("Scatter") else None
    return reduction not in (None, "none") and (
        dtype is Type.FLOAT16 or (dtype is Type.BOOL and reduction in ("max", "min"))
    )


@functools.cache
def _kernel_types(op_type: str, opset: int) -> dict[str, set[str]]:
    """For each type parameter of a standard operator, the types that onnxruntime's CPU kernels take."""
    types: dict[str, set[str]] = {}
    for kernel in _kernels().get(op_type, ()):
        if kernel.version_range[0] <= opset <= kernel.version_range[1]:
            for parameter, names in kernel.type_constraints.items():
                types.setdefault(parameter, set()).update(name[len("tensor(") : -1].upper() for name in names)
    return types


@functools.cache
def _kernels() -> dict[str, list[Any]]:
    kernels: dict[str, list[Any]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain:
            kernels.setdefault(kernel.op_name, []).append(kernel)
    return kernels


def _positions(formals: Sequence[onnx.defs.OpSchema.FormalParameter], count: int, parameter: str) -> list[int]:
    """The last formal parameter may stand for any number of values."""
    return [position for position in range(count) if formals[min(position, len(formals) - 1)].type_str == parameter]


def _widen(node: ir.Node, inputs: list[int], outputs: list[int], narrow: ir.DataType, wide: ir.DataType) -> None:
    for position in inputs:
        if (operand := node.inputs[position]) is not None:
            node.prepend(cast := _cast(operand, wide))
            node.replace_input_with(position, cast.outputs[0])
    for result in (node.outputs[position] for position in outputs):
        cast = _cast(result, narrow)
        result.replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
        cast.replace_input_with(0, result)
        node.append(cast)
        result.type = ir.TensorType(wide)


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    node = ir.node("Cast", [value], {"to": int(dtype)})
    node.outputs[0].dtype, node.outputs[0].shape = dtype, value.shape
    return node
