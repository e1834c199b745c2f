"""Compute GELU in one operator.

    0.5 * x * (1 + erf(x / sqrt(2)))    ->    Gelu(x)

1. The tanh approximation is recognised too, and stays that approximation.
2. From opset 20 the operator is the standard one. With the runtime's operators it is onnxruntime's, which also adds a
   layer's bias.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter.pattern import Var

from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import made_beside, number, only_reader, operand, opset_of, sizes_of

GELU_OPSET = 20
NUMBERS = {"half": 0.5, "one": 1, "root": math.sqrt(2), "inverse_root": math.sqrt(0.5)}
NUMBERS |= {"cube": 3, "bend": 0.044715, "slope": math.sqrt(2 / math.pi)}
# Authors write these constants to six or more digits.
NUMBER_TOLERANCE = 1e-6


def _shapes(curve: Callable[..., Any]) -> list[patterns.Shape]:
    """`curve` runs from -1 to 1. The half may be taken at any point."""

    def rising(op: Any, x: Any) -> Any:
        return curve(op, x) + Var("one")

    return [
        patterns.Shape(lambda op, x, half: (x * half) * rising(op, x)),
        patterns.Shape(lambda op, x, half: (x * rising(op, x)) * half),
        patterns.Shape(lambda op, x, half: x * (rising(op, x) * half)),
    ]


@functools.cache
def _shapes_by_curve() -> dict[str, list[patterns.Shape]]:
    return {
        "Erf": [
            *_shapes(lambda op, x: op.Erf(x / Var("root"))),
            *_shapes(lambda op, x: op.Erf(x * Var("inverse_root"))),
        ],
        "Tanh": _shapes(lambda op, x: op.Tanh(Var("slope") * (x + Var("bend") * op.Pow(x, Var("cube"))))),
    }


def fuse_gelu(model: ir.Model) -> int:
    has_runtime = patterns.may_use_runtime(model)
    if not has_runtime and opset_of(model) < GELU_OPSET:
        return 0

    def spelt_out(node: ir.Node) -> Change | None:
        curve = _curve_before(node, steps=3)
        for found in (
            (each for shape in _shapes_by_curve()[curve] for each in shape.matches(model, node)) if curve else ()
        ):
            x = found["x"]
            if x.dtype in patterns.FUSED_TYPES and all(
                _is_near(found[name], NUMBERS[name]) for name in found.keys() & NUMBERS
            ):
                return functools.partial(_runtimes_gelu if has_runtime else _standard_gelu, x, curve == "Tanh")
        return None

    def standard(node: ir.Node) -> Change | None:
        is_tanh = node.attributes.get_string("approximate") == "tanh"
        if not has_runtime or operand(node).dtype not in patterns.FUSED_TYPES:
            return None
        return functools.partial(_runtimes_gelu, operand(node), is_tanh)

    return rewrite(model, {"Mul": [spelt_out], "Gelu": [standard]}.get)


def _curve_before(node: ir.Node, steps: int) -> str | None:
    """A quick look, since a graph has many products and each pattern many orders."""
    for value in node.inputs if steps else ():
        if producer := made_beside(node, value, "Erf", "Tanh", "Mul", "Add"):
            curve = producer.op_type if producer.op_type in ("Erf", "Tanh") else _curve_before(producer, steps - 1)
            if curve:
                return curve
    return None


def _is_near(value: ir.Value, wanted: float) -> bool:
    found = number(value)
    return found is not None and math.isclose(found, wanted, rel_tol=NUMBER_TOLERANCE)


def _standard_gelu(x: ir.Value, is_tanh: bool, edit: Edit) -> ir.Value:
    return edit.add("Gelu", x, approximate="tanh" if is_tanh else "none")


def _runtimes_gelu(x: ir.Value, is_tanh: bool, edit: Edit) -> ir.Value:
    addition, sizes = made_beside(edit.node, x, "Add"), sizes_of(x)
    if addition and sizes and only_reader(x, "Gelu") and sizes_of(addition.inputs[1]) == sizes[-1:]:
        return edit.add(f"{RUNTIME_DOMAIN}.{'FastGelu' if is_tanh else 'BiasGelu'}", *addition.inputs)
    return edit.add(f"{RUNTIME_DOMAIN}.{'FastGelu' if is_tanh else 'Gelu'}", x)
