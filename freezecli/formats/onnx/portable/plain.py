"""Write each node in its plainest form, which is the one that runtimes have been tested on.

Constant(value_ints=[1, 2])             ->    Constant(value=int64[2])
HardSigmoid(x, alpha=a, beta=0.5)       ->    HardSigmoid(x, alpha=a)
Reshape(x, [2, -1], allowzero=1)        ->    Reshape(x, [2, -1])
Split(x, num_outputs=2)                 ->    Split(x, [4, 4])
CastLike(x, y)                          ->    Cast(x, to=y's type)
Where(c, float64 infinity, x)           ->    Where(c, 1 / Cast(Not(c)), x)
"""

import functools
import math

import onnx
import onnx_ir as ir

from freezecli.formats.onnx.passes.editing import Change, Edit, Rule, rewrite, twins
from freezecli.formats.onnx.passes.reading import literal, operand, operator_of, opset_of, sizes_of

# Every exporter writes these, and some runtimes have other defaults for them than ONNX has.
ALWAYS_WRITTEN = {"alpha", "axis", "epsilon", "group", "keepdims", "mode"}
NUMBER_ATTRIBUTES = {"value_int", "value_ints", "value_float", "value_floats"}


def use_plain_nodes(model: ir.Model) -> None:
    """For the flat graph, in which types and sizes are known."""
    rules: dict[str, list[Rule]] = {"CastLike": [_as_cast], "Where": [_with_computed_infinity]}
    rewrite(model, rules.get)
    for group in twins(model.graph):
        operator = operator_of(group[0])
        if operator == "Reshape" and all(map(_has_target_without_zero, group)):
            for node in group:
                node.attributes.pop("allowzero", None)
        if operator == "Split" and all(map(_part_sizes, group)):
            for node in group:
                _spell_out_parts(model, node)


def use_plain_attributes(model: ir.Model) -> None:
    """After functions have been extracted: calls that differ in an attribute can share one only if all have it."""
    opset = opset_of(model)
    for graph in [model.graph, *(function.graph for function in model.functions.values())]:
        for node in graph.all_nodes():
            if node.domain:
                continue
            if node.op_type == "Constant":
                _hold_as_tensor(node)
                continue
            defaults = _defaults(node.op_type, opset)
            for name, attribute in list(node.attributes.items()):
                if name in defaults and not attribute.is_ref() and attribute.value == defaults[name]:
                    del node.attributes[name]


def _as_cast(node: ir.Node) -> Change | None:
    dtype = operand(node, 1).dtype
    if dtype is None:
        return None
    return lambda edit: edit.add("Cast", operand(node), to=int(dtype), dtype=dtype)


def _with_computed_infinity(where: ir.Node) -> Change | None:
    """A runtime that narrows float64 turns a constant infinity into the largest float32."""
    choices = [literal(value) if value and value.dtype is ir.DataType.DOUBLE else None for value in where.inputs]
    infinite = {
        position: float(choice)
        for position, choice in enumerate(choices)
        if choice is not None and not choice.ndim and math.isinf(choice)
    }
    if not infinite:
        return None

    def change(edit: Edit) -> ir.Value:
        operands = list(where.inputs)
        for position, infinity in infinite.items():
            is_passed_over = edit.add("Not", operand(where)) if position == 1 else operand(where)
            divisor = edit.add("Cast", is_passed_over, to=int(ir.DataType.DOUBLE), dtype=ir.DataType.DOUBLE)
            operands[position] = edit.add("Div", edit.number_like(divisor, math.copysign(1, infinity)), divisor)
        return edit.repeat(operands)

    return change


def _has_target_without_zero(reshape: ir.Node) -> bool:
    target = literal(reshape.inputs[-1])
    return target is not None and bool(target.all())


def _part_sizes(split: ir.Node) -> list[int] | None:
    count = split.attributes.get_int("num_outputs")
    sizes = sizes_of(split.inputs[0])
    if not count or not sizes:
        return None
    length = sizes[split.attributes.get_int("axis", 0)]
    if not isinstance(length, int):
        return None
    part = math.ceil(length / count)
    last = length - part * (count - 1)
    return [*[part] * (count - 1), last] if last > 0 else None


def _spell_out_parts(model: ir.Model, split: ir.Node) -> None:
    parts = Edit(model, split).constant(_part_sizes(split) or [])
    del split.attributes["num_outputs"]
    split.resize_inputs(2)
    split.replace_input_with(1, parts)


def _hold_as_tensor(constant: ir.Node) -> None:
    [attribute] = constant.attributes.values()
    if attribute.name in NUMBER_ATTRIBUTES and not attribute.is_ref():
        tensor = ir.convenience.get_const_tensor(constant.outputs[0])
        assert tensor is not None
        constant.attributes.clear()
        constant.attributes.add(ir.AttrTensor("value", tensor))


@functools.cache
def _defaults(op_type: str, opset: int) -> dict[str, object]:
    """Those that are better left out."""
    if not onnx.defs.has(op_type, opset):
        return {}
    defaults = {}
    for name, formal in onnx.defs.get_schema(op_type, opset).attributes.items():
        if formal.default_value.name and name not in ALWAYS_WRITTEN:
            defaults[name] = ir.serde.deserialize_attribute(formal.default_value).value
    return defaults
