"""Other ways to write an ONNX node, for a runtime that lacks it or gets it wrong. Each computes the same.

Nothing here knows a runtime. A job tries the forms of the nodes at fault, in the table's order.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy
import onnx
import onnx_ir as ir

from freezecli.core.safeguards import OtherForm
from freezecli.formats.exported.conditions.formulas import Operation
from freezecli.formats.onnx.flat import infer_shapes
from freezecli.formats.onnx.passes.editing import Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import (
    literal,
    made_by,
    number,
    operand,
    operator_of,
    opset_of,
    optional_input,
    rank_of,
    sizes_of,
)
from freezecli.formats.onnx.portable.checks import as_two_comparisons, hold_checks_everywhere
from freezecli.formats.onnx.portable.definitions import by_definition
from freezecli.formats.onnx.portable.plain import use_plain_nodes
from freezecli.formats.onnx.translating.guards import REQUIRES, Checks

Type = ir.DataType
NARROW_TYPES = (Type.BOOL, Type.UINT8, Type.INT8, Type.INT16, Type.UINT16)
# These look at their operand's bits, or must be given the narrow type.
BOUND_TO_THEIR_TYPE = ("Bit", "Cast", "Dequantize", "Quantize", "QLinear", "MatMulInteger", "ConvInteger")
LAST = numpy.iinfo(numpy.int64).max
# The first opset in which reductions take their axes as an input.
AXES_AS_INPUT = 18


@dataclass(frozen=True)
class Form:
    # Completes "Gelu is written ...".
    name: str
    # Given a node and the opset, how to rewrite it, or None if the form is not for it.
    rule: Callable[[ir.Node, int], Change | None]
    # Empty if the rule alone decides.
    operators: tuple[str, ...] = ()

    def change_of(self, opset: int, node: ir.Node) -> Change | None:
        is_check = (node.name or "").startswith(REQUIRES)
        if node.domain or is_check or not node.inputs or (self.operators and node.op_type not in self.operators):
            return None
        return self.rule(node, opset)


def forms_for(nodes: Iterable[ir.Node], opset: int) -> list[OtherForm]:
    """Those that would change one of the nodes, the first node's first."""
    found = []
    for node in nodes:
        found += [OtherForm(operator_of(node), form.name) for form in FORMS if form.change_of(opset, node)]
    return list(dict.fromkeys(found))


def use_forms(model: ir.Model, wanted: Sequence[OtherForm], spared_outputs: Collection[str] = ()) -> int:
    """Write all nodes of each operator in its other form. Returns how many that changed."""
    changed = 0
    for choice in wanted:
        if any(node.op_type == choice.operator for node in model.graph.all_nodes()):
            infer_shapes(model)
            form = next(form for form in FORMS if form.name == choice.name)
            changed += rewrite(model, {choice.operator: [functools.partial(form.change_of, opset_of(model))]}.get)
            use_plain_nodes(model)
    if changed:
        hold_checks_everywhere(model, spared_outputs)
        infer_shapes(model)
    return changed


def _shape_then_slice(node: ir.Node, _: int) -> Change | None:
    start = node.attributes.get_int("start", 0)
    end = node.attributes.get_int("end", LAST)
    if (start, end) == (0, LAST):
        return None
    return lambda edit: edit.add("Slice", edit.add("Shape", operand(node), dtype=Type.INT64), [start], [end])


def _axis_from_the_front(node: ir.Node, _: int) -> Change | None:
    axis = node.attributes.get_int("axis")
    rank = rank_of(node.inputs[0])
    if axis is None or axis >= 0 or rank is None or len(node.outputs) > 1 or node.op_type == "OneHot":
        return None
    return lambda edit: _again(edit, node, node.inputs, axis=axis + rank)


def _indices_from_the_front(node: ir.Node, _: int) -> Change | None:
    indices = operand(node, 1)
    known = literal(indices)
    if indices.dtype is not Type.INT64 or (known is not None and (known >= 0).all()):
        return None

    depth = (sizes_of(indices) or [None])[-1]
    if node.op_type != "GatherND":
        axes = numpy.array(node.attributes.get_int("axis", 0), numpy.int64)
    elif isinstance(depth, int):
        axes = numpy.arange(depth, dtype=numpy.int64) + node.attributes.get_int("batch_dims", 0)
    else:
        return None

    def change(edit: Edit) -> ir.Value:
        lengths = edit.add("Gather", _lengths(edit, operand(node)), axes)
        return _again(edit, node, [operand(node), _wrapped(edit, indices, lengths), *node.inputs[2:]])

    return change


def _lengths(edit: Edit, value: ir.Value) -> ir.Value:
    """Its shape as plain numbers. A runtime with symbolic sizes may not compute with those and tensors together."""
    narrow = edit.add("Cast", edit.add("Shape", value, dtype=Type.INT64), to=int(Type.INT32), dtype=Type.INT32)
    return edit.add("Cast", narrow, to=int(Type.INT64), dtype=Type.INT64)


def _wrapped(edit: Edit, indices: ir.Value, lengths: ir.Value) -> ir.Value:
    is_negative = edit.add("Less", indices, edit.number_like(indices, 0), dtype=Type.BOOL)
    return edit.add("Where", is_negative, edit.add("Add", indices, lengths), indices, dtype=Type.INT64)


def _gather_from_rows(node: ir.Node, _: int) -> Change | None:
    """GatherND as a Gather from the tensor with its indexed axes joined."""
    depth = (sizes_of(node.inputs[1]) or [None])[-1]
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


def _times_ones(node: ir.Node, _: int) -> Change | None:
    dtype = operand(node).dtype
    if dtype not in (Type.FLOAT, Type.FLOAT16, Type.DOUBLE, Type.INT32, Type.INT64):
        return None
    one = ir.tensor(numpy.ones(1, dtype.numpy()))
    return lambda edit: edit.add(
        "Mul", operand(node), edit.add("ConstantOfShape", operand(node, 1), value=one, dtype=dtype)
    )


def _cut_to_one_size(node: ir.Node, _: int) -> Change | None:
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
        return _again(edit, node, operands)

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


def _in_type(wide: ir.DataType, node: ir.Node, opset: int) -> Change | None:
    """Compute on a narrow type, or on truths that are held as integers, in a type that more kernels take."""
    if len(node.outputs) > 1 or node.op_type.startswith(BOUND_TO_THEIR_TYPE) or not onnx.defs.has(node.op_type, opset):
        return None
    schema = onnx.defs.get_schema(node.op_type, opset)
    parameter = schema.inputs[-1 if node.op_type == "Where" else 0].type_str
    allowed = [
        name for rule in schema.type_constraints if rule.type_param_str == parameter for name in rule.allowed_type_strs
    ]
    formals = [schema.inputs[min(position, len(schema.inputs) - 1)] for position in range(len(node.inputs))]
    widened = [
        value for value, formal in zip(node.inputs, formals, strict=True) if value and formal.type_str == parameter
    ]
    if f"tensor({wide.name.lower()})" not in allowed or not widened or widened[0].dtype in (wide, None):
        return None
    narrow = widened[0].dtype
    is_exact = all(map(_holds_truths, widened)) or (wide is Type.INT32 and narrow in NARROW_TYPES)
    if narrow is None or narrow.is_floating_point() or not is_exact or node.op_type in ("Div", "Mod"):
        return None

    def change(edit: Edit) -> ir.Value:
        casts = {value: edit.add("Cast", value, to=int(wide), dtype=wide) for value in widened}
        result = _again(edit, node, [casts.get(value, value) if value else None for value in node.inputs])
        if schema.outputs[0].type_str != parameter:
            return result
        result.dtype = wide
        return edit.add("Cast", result, to=int(narrow), dtype=narrow)

    return change


def _holds_truths(value: ir.Value) -> bool:
    while value.dtype is not Type.BOOL and (cast := made_by(value, "Cast")):
        value = operand(cast)
    return value.dtype is Type.BOOL


def _by_comparing(node: ir.Node, _: int) -> Change | None:
    x = operand(node)
    if x.dtype is None:
        return None

    def is_nan(edit: Edit) -> ir.Value:
        return edit.add("Not", edit.add("Equal", x, x, dtype=Type.BOOL))

    def is_infinite(edit: Edit) -> ir.Value:
        signs = [
            sign for sign, name in ((1, "positive"), (-1, "negative")) if node.attributes.get_int(f"detect_{name}", 1)
        ]
        tests = [
            edit.add("Equal", x, edit.number_like(x, sign * math.inf), dtype=Type.BOOL) for sign in signs or [math.nan]
        ]
        return functools.reduce(functools.partial(edit.add, "Or"), tests)

    return is_nan if node.op_type == "IsNaN" else is_infinite


def _in_pairs(node: ir.Node, _: int) -> Change | None:
    if len(node.inputs) == 2 and node.op_type != "Sum":
        return None
    operands = [operand(node, position) for position in range(len(node.inputs))]
    operator = "Add" if node.op_type == "Sum" else node.op_type
    return lambda edit: functools.reduce(functools.partial(edit.add, operator), operands)


def _as_product(node: ir.Node, _: int) -> Change | None:
    exponent = number(node.inputs[1])
    if exponent not in (2, 3, 4):
        return None
    return lambda edit: functools.reduce(functools.partial(edit.add, "Mul"), [operand(node)] * int(exponent))


def _centred_first(node: ir.Node, opset: int) -> Change | None:
    """A layer norm. ONNX's own definition takes the variance as a difference of two squares, which cancel."""
    x = operand(node)
    rank = rank_of(x)
    if rank is None or x.dtype not in (Type.FLOAT, Type.DOUBLE) or any(value.uses() for value in node.outputs[1:]):
        return None
    axes = list(range(node.attributes.get_int("axis", -1) % rank, rank))

    def change(edit: Edit) -> ir.Value:
        def mean(value: ir.Value) -> ir.Value:
            if opset < AXES_AS_INPUT:
                return edit.add("ReduceMean", value, axes=axes, keepdims=1)
            return edit.add("ReduceMean", value, axes, keepdims=1)

        centred = edit.add("Sub", x, mean(x))
        epsilon = edit.number_like(x, node.attributes.get_float("epsilon", 1e-5))
        spread = edit.add("Sqrt", edit.add("Add", mean(edit.add("Mul", centred, centred)), epsilon))
        result = edit.add("Mul", edit.add("Div", centred, spread), operand(node, 1))
        bias = optional_input(node, 2)
        return result if bias is None else edit.add("Add", result, bias)

    return change


def _with_a_second_axis(node: ir.Node, _: int) -> Change | None:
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
    return lambda edit: edit.add(
        "Squeeze", _again(edit, node, [edit.add("Unsqueeze", operand(node), [3])], **settings), [3]
    )


def _again(edit: Edit, node: ir.Node, operands: Sequence[ir.Value | None], **changed: object) -> ir.Value:
    """The node once more, on other operands or with other attributes."""
    [result] = edit.add_node(node.op_type, operands, {**node.attributes, **changed}).outputs
    result.type = node.outputs[0].type and ir.TensorType(node.outputs[0].type.dtype)
    return result


FORMS = (
    Form("as a slice of the whole shape", _shape_then_slice, ("Shape",)),
    Form("with its operands cut to one size", _cut_to_one_size, ("Concat",)),
    Form("as a product with ones", _times_ones, ("Expand",)),
    Form(
        "with indices from the front",
        _indices_from_the_front,
        ("Gather", "GatherElements", "GatherND", "ScatterElements"),
    ),
    Form("as a Gather", _gather_from_rows, ("GatherND",)),
    Form("as a comparison", _by_comparing, ("IsNaN", "IsInf")),
    Form("as two comparisons", lambda node, _: as_two_comparisons(node), ("Equal",)),
    Form("in pairs", _in_pairs, ("Sum", "Max", "Min")),
    Form("as a product", _as_product, ("Pow",)),
    Form("in steps", _centred_first, ("LayerNormalization",)),
    Form("with a second axis", _with_a_second_axis, ("MaxPool", "AveragePool", "LpPool")),
    Form("with its axis from the front", _axis_from_the_front),
    Form("as ONNX defines it", by_definition),
    Form("in int32", functools.partial(_in_type, Type.INT32)),
    Form("in float32", functools.partial(_in_type, Type.FLOAT)),
)
