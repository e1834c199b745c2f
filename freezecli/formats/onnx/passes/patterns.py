"""What the fusions share: matching with onnxscript's rewriter, and tidying up afterwards."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from freezecli.formats.onnx.passes.duplicates import merge_duplicates
from freezecli.formats.onnx.passes.editing import RUNTIME, Edit, Rule, rewrite
from freezecli.formats.onnx.passes.no_ops import remove_onnx_no_ops
from freezecli.formats.onnx.passes.reading import Size, region, sizes_of
from freezecli.formats.onnx.passes.shapes import simplify_shapes

# onnxruntime has the fused operators for these.
FUSED_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
# The first opset with Attention, RMSNormalization and RotaryEmbedding.
TRANSFORMER_OPSET = 23
SWAP_HEADS_AND_LENGTH = [0, 2, 1, 3]


class Shape:
    """A pattern of nodes, with the operands of each sum and product in either order."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._orders = pattern.RewriteRule(function, lambda *_, **__: None).commute()

    def matches(self, model: ir.Model, last: ir.Node) -> list[dict[str, Any]]:
        """The values by name, for each way in which nodes of one function match and nothing else reads their work."""
        assert last.graph is not None
        found = (order.match(model, last.graph, last) for order in self._orders)
        return [each.bindings for each in found if each and all(region(node) == region(last) for node in each.nodes)]


def may_use_runtime(model: ir.Model) -> bool:
    return model.meta.get(RUNTIME) == "onnxruntime"


def fuse(model: ir.Model, rules: Mapping[str, Sequence[Rule]]) -> int:
    """A fusion may undo the reshapes and transposes around it, and leave it to the cleaning passes to cancel them."""
    fused = rewrite(model, rules.get)
    if fused:
        for clean in (remove_onnx_no_ops, simplify_shapes, merge_duplicates):
            clean(model)
    return fused


def heads_merged(edit: Edit, value: ir.Value) -> ir.Value:
    batch, heads, length, width = sizes_of(value) or []
    assert isinstance(heads, int) and isinstance(width, int)
    merged = heads * width
    swapped = edit.add("Transpose", value, perm=SWAP_HEADS_AND_LENGTH, sizes=[batch, length, heads, width])
    return edit.add("Reshape", swapped, [0, 0, merged], sizes=[batch, length, merged])


def heads_split(edit: Edit, value: ir.Value, sizes: Sequence[Size]) -> ir.Value:
    batch, heads, length, width = sizes
    assert isinstance(heads, int) and isinstance(width, int)
    split = edit.add("Reshape", value, [0, 0, heads, width], sizes=[batch, length, heads, width])
    return edit.add("Transpose", split, perm=SWAP_HEADS_AND_LENGTH, sizes=sizes)
