"""Other forms of the nodes that compute. `forms.py` has their table."""

import functools
import math

import onnx
import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import Change, Edit
from freezecli.formats.onnx.passes.reading import made_by, number, operand, optional_input, rank_of

Type = ir.DataType
NARROW_TYPES = (Type.BOOL, Type.UINT8, Type.INT8, Type.INT16, Type.UINT16)
# These look at their operand's bits, or must be given the narrow type.
BOUND_TO_THEIR_TYPE = ("Bit", "Cast", "Dequantize", "Quantize", "QLinear", "MatMulInteger", "ConvInteger")
# The first opset in which reductions take their axes as an input.
AXES_AS_INPUT = 18
# Up to here, two terms of Erf's series are exact in float32.
SERIES_REACH = 0.03


def in_type(wide: ir.DataType, node: ir.Node, opset: int) -> Change | None:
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
        result = edit.repeat([casts.get(value, value) if value else None for value in node.inputs])
        if schema.outputs[0].type_str != parameter:
            return result
        result.dtype = wide
        return edit.add("Cast", result, to=int(narrow), dtype=narrow)

    return change


def _holds_truths(value: ir.Value) -> bool:
    while value.dtype is not Type.BOOL and (cast := made_by(value, "Cast")):
        value = operand(cast)
    return value.dtype is Type.BOOL


def by_comparing(node: ir.Node, _: int) -> Change | None:
    x = operand(node)
    if x.dtype is None:
        return None

    def is_nan(edit: Edit) -> ir.Value:
        return edit.add("Not", edit.add("Equal", x, x, dtype=Type.BOOL))

    def is_infinite(edit: Edit) -> ir.Value:
        wanted = []
        for infinity, name in ((math.inf, "detect_positive"), (-math.inf, "detect_negative")):
            if node.attributes.get_int(name, 1):
                wanted.append(infinity)
        # Nothing equals NaN.
        tests = [edit.add("Equal", x, edit.number_like(x, value), dtype=Type.BOOL) for value in wanted or [math.nan]]
        return functools.reduce(functools.partial(edit.add, "Or"), tests)

    return is_nan if node.op_type == "IsNaN" else is_infinite


def with_sides_swapped(node: ir.Node, _: int) -> Change | None:
    """For a kernel that computes `a > b` as `not a <= b`, which holds of NaN."""
    operator = node.op_type.replace("Greater", "Less")
    return lambda edit: edit.add(operator, operand(node, 1), operand(node), dtype=Type.BOOL)


def unequal_to_zero(node: ir.Node, _: int) -> Change | None:
    """A cast from floats to truths."""
    x = operand(node)
    if node.attributes.get_int("to") != Type.BOOL or x.dtype not in (Type.FLOAT, Type.FLOAT16, Type.DOUBLE):
        return None
    return lambda edit: edit.add("Not", edit.add("Equal", x, edit.number_like(x, 0), dtype=Type.BOOL))


def with_a_series_near_zero(node: ir.Node, _: int) -> Change | None:
    """Erf, for a kernel that errs by 1e-7 however small the result."""
    x = operand(node)
    if x.dtype is not Type.FLOAT:
        return None

    def change(edit: Edit) -> ir.Value:
        slope = 2 / math.sqrt(math.pi)
        square = edit.add("Mul", x, x)
        factor = edit.add("Sub", edit.number_like(x, slope), edit.add("Mul", square, edit.number_like(x, slope / 3)))
        is_small = edit.add("Less", square, edit.number_like(x, SERIES_REACH**2), dtype=Type.BOOL)
        return edit.add("Where", is_small, edit.add("Mul", x, factor), edit.repeat([x]), dtype=Type.FLOAT)

    return change


def in_pairs(node: ir.Node, _: int) -> Change | None:
    if len(node.inputs) == 2 and node.op_type != "Sum":
        return None
    operands = [operand(node, position) for position in range(len(node.inputs))]
    operator = "Add" if node.op_type == "Sum" else node.op_type
    return lambda edit: functools.reduce(functools.partial(edit.add, operator), operands)


def as_product(node: ir.Node, _: int) -> Change | None:
    exponent = number(node.inputs[1])
    if exponent not in (2, 3, 4):
        return None
    return lambda edit: functools.reduce(functools.partial(edit.add, "Mul"), [operand(node)] * int(exponent))


def centred_first(node: ir.Node, opset: int) -> Change | None:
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
