"""Compute a norm, or a residual sum and its norm, in one operator."""

import functools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, remove_if_unread, rewrite
from freezecli.formats.onnx.passes.reading import (
    integers,
    made_beside,
    number,
    operand,
    opset_of,
    optional_input,
    rank_of,
    sizes_of,
)

DEFAULT_EPSILON = 1e-5


def _root_mean_square(op: Any, x: Any, power: Any, epsilon: Any) -> Any:
    mean = op.ReduceMean(op.Pow(x, power), _allow_other_inputs=True, _outputs=["mean"])
    return op.Sqrt(op.Add(mean, epsilon))


RMS_NORMS = [
    patterns.Shape(
        lambda op, x, gain, power, epsilon: gain * (x * op.Reciprocal(_root_mean_square(op, x, power, epsilon)))
    ),
    patterns.Shape(lambda op, x, gain, power, epsilon: gain * (x / _root_mean_square(op, x, power, epsilon))),
]


@dataclass
class _Norm:
    x: ir.Value
    gain: ir.Value
    shift: ir.Value | None
    epsilon: float


def fuse_rms_norm(model: ir.Model) -> int:
    """gain * (x * rsqrt(mean(x ** 2) + epsilon))    ->    RMSNormalization(x, gain), from opset 23

    1. The mean is over the last axis, which is the gain's only one.
    """

    def rule(node: ir.Node) -> Change | None:
        if (norm := _rms_norm(model, node)) is None:
            return None
        return lambda edit: edit.add("RMSNormalization", norm.x, norm.gain, epsilon=norm.epsilon)

    return rewrite(model, {"Mul": [rule]}.get) if opset_of(model) >= patterns.TRANSFORMER_OPSET else 0


def fuse_skip_norm(model: ir.Model) -> int:
    """norm(x + skip)    ->    onnxruntime's SkipLayerNormalization, or its form for RMS norms

    1. `x` and `skip` have one shape, with three axes, and the norm is over the last.
    2. Other readers of the sum get it from the fused operator.
    """

    def rule(node: ir.Node) -> Change | None:
        norm = _rms_norm(model, node) if node.op_type == "Mul" else _norm_operator(node)
        addition = norm and _residual_sum(node, norm)
        if not (norm and addition) or norm.gain.producer() or (norm.shift and norm.shift.producer()):
            return None
        return functools.partial(_skip_norm, norm, addition)

    rules = {name: [rule] for name in ("LayerNormalization", "RMSNormalization", "Mul")}
    return rewrite(model, rules.get) if patterns.may_use_runtime(model) else 0


def avoid_skip_norm(model: ir.Model) -> int:
    """LayerNormalization(Add(x, skip))    ->    LayerNormalization(Sum(x, skip))

    onnxruntime fuses the first form when it loads a file, and on many CPUs its fused kernel is the slower.
    """

    def rule(node: ir.Node) -> Change | None:
        is_normed = any(reader.op_type == "LayerNormalization" for reader in node.outputs[0].consumers())
        sizes = sizes_of(node.inputs[0])
        if not is_normed or sizes is None or sizes != sizes_of(node.inputs[1]):
            return None
        return lambda edit: edit.add("Sum", *node.inputs)

    return rewrite(model, {"Add": [rule]}.get)


def _rms_norm(model: ir.Model, last: ir.Node) -> _Norm | None:
    if not any(made_beside(last, each, "Mul", "Div") for each in last.inputs):
        return None
    for found in (each for shape in RMS_NORMS for each in shape.matches(model, last)):
        x, mean, epsilon = found["x"], found["mean"].producer(), number(found["epsilon"])
        is_over_last = integers(mean, 1, "axes") in ([-1], [(rank_of(x) or 0) - 1])
        if is_over_last and mean.attributes.get_int("keepdims", 1) and number(found["power"]) == 2 and epsilon:
            norm = _Norm(x, found["gain"], None, epsilon)
            return norm if _is_plain(norm) else None
    return None


def _norm_operator(node: ir.Node) -> _Norm | None:
    x = operand(node)
    if len(node.outputs) > 1 or node.attributes.get_int("axis", -1) not in (-1, (rank_of(x) or 0) - 1):
        return None
    epsilon = node.attributes.get_float("epsilon", DEFAULT_EPSILON) or 0.0
    norm = _Norm(x, operand(node, 1), optional_input(node, 2), epsilon)
    return norm if _is_plain(norm) else None


def _is_plain(norm: _Norm) -> bool:
    sizes = sizes_of(norm.x)
    if not sizes or norm.x.dtype not in patterns.FUSED_TYPES:
        return False
    return all(sizes_of(each) == sizes[-1:] for each in (norm.gain, norm.shift) if each is not None)


def _residual_sum(node: ir.Node, norm: _Norm) -> ir.Node | None:
    addition, sizes = made_beside(node, norm.x, "Add"), sizes_of(norm.x) or []
    is_plain = addition and len(sizes) == 3 and all(sizes_of(each) == sizes for each in addition.inputs)
    return addition if is_plain else None


def _skip_norm(norm: _Norm, addition: ir.Node, edit: Edit) -> ir.Value:
    is_centred = edit.node.op_type == "LayerNormalization"
    operator = "SkipLayerNormalization" if is_centred else "SkipSimplifiedLayerNormalization"
    inputs = [*addition.inputs, norm.gain, *([norm.shift] if norm.shift else [])]
    at_sum = Edit(edit.model, addition)
    fused = at_sum.add_node(f"{RUNTIME_DOMAIN}.{operator}", inputs, {"epsilon": norm.epsilon}, count=4)
    result, *statistics, total = fused.outputs
    for each in statistics:
        each.name, each.type = "", None
    at_sum.replace(addition.outputs[0], total)
    remove_if_unread([addition])
    return result
