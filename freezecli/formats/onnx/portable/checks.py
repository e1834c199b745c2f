"""Make a file's checks hold in every runtime.

Translation has a check raise through an index out of range, and the model wait for it behind a `Reshape`. OpenVINO
does not raise, tract does not load such a `Reshape`, and graph optimizers delete it. onnxruntime's own does so when
it merges it with a neighbouring one. So at the end:

    Reshape(x, [0, 0] + zero)    ->    Sub(x, zero)
    y                            ->    Add(y, Sqrt(-broken))      for each float output

`broken` counts the conditions that do not hold. The square root is NaN if there is any, and else -0, which changes
nothing. Checks inside a function are not counted: carrying that out would change the function's signature.
"""

from collections.abc import Collection

import numpy
import onnx_ir as ir

from freezecli.core.model import CACHE_INPUT
from freezecli.formats.onnx.copying import constant_node, subgraphs
from freezecli.formats.onnx.passes.editing import Change, Edit, remove_if_unread, rewrite
from freezecli.formats.onnx.passes.reading import operand
from freezecli.formats.onnx.translating.guards import (
    PASSES_ON,
    REQUIRES,
    nodes_of_checks,
    waiting_nodes,
    waiting_reshapes,
)

Type = ir.DataType
# The type in which a value of each type is passed on. Every runtime can subtract in these.
ARITHMETIC_TYPES = {
    **{dtype: dtype for dtype in (Type.FLOAT, Type.FLOAT16, Type.DOUBLE, Type.INT32, Type.INT64, Type.BOOL)},
    **dict.fromkeys((Type.UINT8, Type.INT8, Type.INT16, Type.UINT16), Type.INT32),
    Type.BFLOAT16: Type.FLOAT,
}


def hold_checks_in_onnxruntime(model: ir.Model) -> None:
    """It raises, so the outputs stay as they are. A cache is not copied: a decoder's other inputs wait too."""
    for reshape in waiting_reshapes(model.graph):
        if not (operand(reshape).name or "").startswith(CACHE_INPUT):
            _wait_by_arithmetic(model, reshape)


def hold_checks_everywhere(model: ir.Model, spared_outputs: Collection[str] = ()) -> None:
    """`spared_outputs` are no answer of their own, and too large to copy for nothing."""
    graph = model.graph
    reshapes = waiting_reshapes(graph)
    if not reshapes and not _only_raises(graph):
        return
    own_nodes = nodes_of_checks(graph)
    rewrite(model, {"Equal": [lambda node: as_two_comparisons(node) if node in own_nodes else None]}.get)
    for reshape in reshapes:
        _wait_by_arithmetic(model, reshape)
    answers = [value for value in graph.outputs if _is_float(value) and value.name not in spared_outputs]
    broken = _count_broken(model, graph) if answers else None
    if broken is None:
        return
    edit = _at_end(model, graph)
    poison = edit.add("Sqrt", edit.add("Neg", broken, sizes=[]), sizes=[])
    for value in answers:
        poisoned = _combined(edit, "Add", value, poison)
        poisoned.name = value.name
        value.name = f"{value.name}_unchecked"
        graph.outputs[graph.outputs.index(value)] = poisoned


def as_two_comparisons(equal: ir.Node) -> Change | None:
    """For integers. tract takes two sizes for unequal as it loads the file, unless it can prove them equal."""
    left = operand(equal)
    right = operand(equal, 1)
    if left.dtype is not Type.INT64:
        return None

    def change(edit: Edit) -> ir.Value:
        sides = [edit.add(name, left, right, dtype=Type.BOOL) for name in ("Less", "Greater")]
        return edit.add("Not", edit.add("Or", *sides))

    return change


def _only_raises(graph: ir.Graph) -> bool:
    """Whether it has checks that leave the outputs alone, as an ONNX source that was written for onnxruntime has."""
    operators = {node.op_type for node in waiting_nodes(graph)}
    return bool(operators) and "Add" not in operators


def _is_in_function(node: ir.Node) -> bool:
    return bool(node.meta.get("calls"))


def _is_float(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype in ARITHMETIC_TYPES and value.dtype.is_floating_point()


def _wait_by_arithmetic(model: ir.Model, reshape: ir.Node) -> None:
    value = operand(reshape)
    addition = operand(reshape, 1).producer()
    if value.dtype not in ARITHMETIC_TYPES or addition is None:
        return
    edit = Edit(model, reshape)
    waited = _combined(edit, "Or" if value.dtype is Type.BOOL else "Sub", value, operand(addition, 1))
    edit.replace(reshape.outputs[0], waited)
    remove_if_unread([reshape])


def _combined(edit: Edit, operator: str, value: ir.Value, scalar: ir.Value) -> ir.Value:
    assert value.dtype is not None
    dtype = ARITHMETIC_TYPES[value.dtype]
    result = edit.add(operator, _cast(edit, value, dtype), _cast(edit, scalar, dtype))
    result.shape = value.shape
    node = result.producer()
    assert node is not None
    node.name = PASSES_ON
    return _cast(edit, result, value.dtype)


def _cast(edit: Edit, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    if value.dtype is dtype:
        return value
    result = edit.add("Cast", value, to=int(dtype), dtype=dtype)
    result.shape = value.shape
    return result


def _at_end(model: ir.Model, graph: ir.Graph) -> Edit:
    """Adds nodes that belong to no module, after all others."""
    marker = constant_node(ir.tensor(0))  # unused, and so dropped when the model is tidied
    marker.name = "check"
    marker.meta.update(scope=(), calls=())
    graph.append(marker)
    return Edit(model, marker, is_after=True)


def _count_broken(model: ir.Model, graph: ir.Graph) -> ir.Value | None:
    """A float32 scalar, or None if neither the graph nor its bodies have a check."""
    counts: list[ir.Value | None] = []
    for node in list(graph):
        if _is_in_function(node) or node.domain:
            continue
        if (node.name or "").startswith(REQUIRES):
            counts.append(operand(node, 1))
        elif node.op_type == "If":
            counts.append(_count_in_branches(model, node))
        elif node.op_type == "Loop":
            counts.append(_count_in_loop(model, node))
    found = [count for count in counts if count is not None]
    if not found:
        return None
    edit = _at_end(model, graph)
    total, *others = [_cast(edit, count, Type.FLOAT) for count in found]
    for count in others:
        total = edit.add("Add", total, count, sizes=[])
    return total


def _count_in_branches(model: ir.Model, node: ir.Node) -> ir.Value | None:
    counts = {arm: _count_broken(model, arm) for arm in subgraphs(node)}
    if all(count is None for count in counts.values()):
        return None
    for arm, count in counts.items():
        edit = _at_end(model, arm)
        arm.outputs.append(edit.add("Identity", count or edit.constant(numpy.float32(0)), sizes=[]))
    node.resize_outputs(len(node.outputs) + 1)
    return _as_count(node.outputs[-1])


def _count_in_loop(model: ir.Model, node: ir.Node) -> ir.Value | None:
    """It is carried from turn to turn, after the loop's own values and before the results that are stacked."""
    [body] = subgraphs(node)
    in_a_turn = _count_broken(model, body)
    if in_a_turn is None:
        return None
    carried = len(node.inputs) - 2
    body.inputs.append(_as_count(ir.Value()))
    body.outputs.insert(1 + carried, _at_end(model, body).add("Add", body.inputs[-1], in_a_turn, sizes=[]))
    edit = Edit(model, node)
    inputs = [*node.inputs, edit.constant(numpy.float32(0))]
    longer = edit.add_node("Loop", inputs, node.attributes, count=len(node.outputs) + 1)
    results = list(longer.outputs)
    count = _as_count(results.pop(carried))
    for old, new in zip(node.outputs, results, strict=True):
        new.type = old.type
        edit.replace(old, new)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    return count


def _as_count(value: ir.Value) -> ir.Value:
    value.name = "broken"
    value.type = ir.TensorType(Type.FLOAT)
    value.shape = ir.Shape([])
    return value
