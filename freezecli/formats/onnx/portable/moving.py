"""Other forms of the nodes that pick, join and arrange values. `forms.py` has their table."""

import numpy
import onnx_ir as ir

from freezecli.formats.exported.conditions.formulas import Operation
from freezecli.formats.onnx.passes.editing import Change, Edit
from freezecli.formats.onnx.passes.reading import Size, literal, operand, rank_of, sizes_of
from freezecli.formats.onnx.translating.guards import Checks

Type = ir.DataType
LAST = numpy.iinfo(numpy.int64).max


def shape_then_slice(node: ir.Node, _: int) -> Change | None:
    start = node.attributes.get_int("start", 0)
    end = node.attributes.get_int("end", LAST)
    if (start, end) == (0, LAST):
        return None
    return lambda edit: edit.add("Slice", edit.add("Shape", operand(node), dtype=Type.INT64), [start], [end])


def axis_from_the_front(node: ir.Node, _: int) -> Change | None:
    axis = node.attributes.get_int("axis")
    rank = rank_of(node.inputs[0])
    if axis is None or axis >= 0 or rank is None or len(node.outputs) > 1 or node.op_type == "OneHot":
        return None
    return lambda edit: edit.repeat(node.inputs, axis=axis + rank)


def indices_from_the_front(node: ir.Node, _: int) -> Change | None:
    indices = operand(node, 1)
    known = literal(indices)
    if indices.dtype is not Type.INT64 or (known is not None and (known >= 0).all()):
        return None

    depth = _last_size(indices)
    if node.op_type != "GatherND":
        axes = numpy.array(node.attributes.get_int("axis", 0), numpy.int64)
    elif isinstance(depth, int):
        axes = numpy.arange(depth, dtype=numpy.int64) + node.attributes.get_int("batch_dims", 0)
    else:
        return None

    def change(edit: Edit) -> ir.Value:
        lengths = edit.add("Gather", _lengths(edit, operand(node)), axes)
        return edit.repeat([operand(node), _wrapped(edit, indices, lengths), *node.inputs[2:]])

    return change


def _last_size(value: ir.Value) -> Size | None:
    sizes = sizes_of(value)
    return sizes[-1] if sizes else None


def _lengths(edit: Edit, value: ir.Value) -> ir.Value:
    """Its shape as plain numbers. A runtime with symbolic sizes may not compute with those and tensors together."""
    narrow = edit.add("Cast", edit.add("Shape", value, dtype=Type.INT64), to=int(Type.INT32), dtype=Type.INT32)
    return edit.add("Cast", narrow, to=int(Type.INT64), dtype=Type.INT64)


def _wrapped(edit: Edit, indices: ir.Value, lengths: ir.Value) -> ir.Value:
    is_negative = edit.add("Less", indices, edit.number_like(indices, 0), dtype=Type.BOOL)
    return edit.add("Where", is_negative, edit.add("Add", indices, lengths), indices, dtype=Type.INT64)


def gather_from_rows(node: ir.Node, _: int) -> Change | None:
    """GatherND as a Gather from the tensor with its indexed axes joined."""
    depth = _last_size(operand(node, 1))
    rank = rank_of(node.inputs[0])
    if not isinstance(depth, int) or rank is None or node.attributes.get_int("batch_dims"):
        return None

    def change(edit: Edit) -> ir.Value:
        shape = edit.add("Shape", operand(node), dtype=Type.INT64)
        lengths = _lengths(edit, operand(node))
        position = None
        for axis in range(depth):
            length = edit.add("Gather", lengths, numpy.array(axis, numpy.int64))
            index = edit.add("Gather", operand(node, 1), numpy.array(axis, numpy.int64), axis=-1)
            index = _wrapped(edit, index, length)
            position = index if position is None else edit.add("Add", edit.add("Mul", position, length), index)
        rest = [edit.add("Slice", shape, [depth], [rank])] if depth < rank else []
        rows = edit.add("Reshape", operand(node), edit.add("Concat", [-1], *rest, axis=0))
        return edit.add("Gather", rows, position, axis=0)

    return change


def times_ones(node: ir.Node, _: int) -> Change | None:
    dtype = operand(node).dtype
    if dtype not in (Type.FLOAT, Type.FLOAT16, Type.DOUBLE, Type.INT32, Type.INT64):
        return None
    one = ir.tensor(numpy.ones(1, dtype.numpy()))
    return lambda edit: edit.add(
        "Mul", operand(node), edit.add("ConstantOfShape", operand(node, 1), value=one, dtype=dtype)
    )


def cut_to_one_size(node: ir.Node, _: int) -> Change | None:
    """For a runtime that must prove the operands' sizes equal. A check keeps the cut from hiding that they are not."""
    first, *others = [sizes_of(value) for value in node.inputs]
    if first is None or None in others:
        return None
    joined = node.attributes.get_int("axis", 0) % len(first)
    doubts = [
        [axis for axis, size in enumerate(sizes or ()) if axis != joined and size != first[axis]] for sizes in others
    ]
    if not any(doubts):
        return None

    def change(edit: Edit) -> ir.Value:
        operands = [operand(node)]
        for position, axes in enumerate(doubts, start=1):
            value = operand(node, position)
            operands.append(_cut_like(edit, value, operand(node), axes) if axes else value)
        return edit.repeat(operands)

    return change


def _cut_like(edit: Edit, value: ir.Value, model: ir.Value, axes: list[int]) -> ir.Value:
    sides = {"own": value, "wanted": model}
    checks = Checks({f"{side} {axis}": (tensor, axis) for side, tensor in sides.items() for axis in axes})
    for axis in axes:
        checks.require(Operation("eq", (f"own {axis}", f"wanted {axis}")), "that joined tensors fit each other")
    checked = checks.after_checks(value, f"{value.name}_checked")
    assert edit.node.graph is not None
    for check in checks.nodes:
        check.meta.update({key: edit.node.meta[key] for key in ("scope", "calls") if key in edit.node.meta})
    edit.node.graph.insert_before(edit.node, checks.nodes)
    ends = edit.add("Gather", edit.add("Shape", model, dtype=Type.INT64), axes)
    return edit.add("Slice", checked, [0] * len(axes), ends, axes)


def with_a_second_axis(node: ir.Node, _: int) -> Change | None:
    """Pooling along one axis, as pooling of a picture that is one pixel wide."""
    if len(node.attributes["kernel_shape"].as_ints()) != 1 or len(node.outputs) > 1:
        return None
    settings = {}
    for name in ("kernel_shape", "strides", "dilations"):
        settings[name] = [*node.attributes.get_ints(name, [1]), 1]
    if "dilations" not in node.attributes:
        del settings["dilations"]  # older opsets have none
    if "pads" in node.attributes:
        before, after = node.attributes["pads"].as_ints()
        settings["pads"] = [before, 0, after, 0]
    return lambda edit: edit.add("Squeeze", edit.repeat([edit.add("Unsqueeze", operand(node), [3])], **settings), [3])
