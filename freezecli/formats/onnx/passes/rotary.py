"""Apply rotary position embeddings in one operator: the standard one, or else onnxruntime's.

    x * cos + Concat(-x[..., half:], x[..., :half]) * sin    ->    RotaryEmbedding(x, cos[..., :half], sin[..., :half])

1. x is [batch, heads, length, width], and the tables are the same for all heads.
2. The graph shows that each table's two halves are equal, since the operators read only one.
"""

import functools
from typing import Any

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit
from freezecli.formats.onnx.passes.reading import (
    fixed_tensor,
    integers,
    made_beside,
    number,
    operand,
    opset_of,
    optional_input,
    rank_of,
    sizes_of,
)

INT64 = ir.DataType.INT64
OLDEST_OPSET = 15  # Shape takes a range from here on


def _rotation(op: Any, x: Any, cos: Any, sin: Any) -> Any:
    second, first = (op.Slice(x, _allow_other_inputs=True, _outputs=[name]) for name in ("second", "first"))
    return x * cos + op.Concat(op.Neg(second), first, _outputs=["rotated"]) * sin


ROTATION = patterns.Shape(_rotation)


def fuse_rotary(model: ir.Model) -> int:
    is_standard = opset_of(model) >= patterns.TRANSFORMER_OPSET
    if not is_standard and not (patterns.may_use_runtime(model) and opset_of(model) >= OLDEST_OPSET):
        return 0

    def rule(node: ir.Node) -> Change | None:
        if not all(made_beside(node, each, "Mul") for each in node.inputs):
            return None
        found = next(filter(_fits, ROTATION.matches(model, node)), None)
        return None if found is None else functools.partial(_build, found["x"], found["cos"], found["sin"], is_standard)

    return patterns.fuse(model, {"Add": [rule]})


def _fits(found: dict[str, Any]) -> bool:
    sizes = sizes_of(found["x"]) or []
    if len(sizes) != 4 or not isinstance(width := sizes[3], int) or width % 2 or not isinstance(sizes[1], int):
        return False
    if found["x"].dtype not in patterns.FUSED_TYPES or found["rotated"].producer().attributes.get_int("axis") % 4 != 3:
        return False
    halves = [_channels(found[name].producer(), width) for name in ("first", "second")]
    if halves != [range(width // 2), range(width // 2, width)]:
        return False
    for table in (found["cos"], found["sin"]):
        own = [1, 1, 1, 1, *(sizes_of(table) or [])][-4:]
        is_per_position = own[0] in (1, sizes[0]) and own[1] == 1 and own[2] in (1, sizes[2]) and own[3] == width
        if not is_per_position or (rank_of(table) or 0) > 4 or not _has_equal_halves(table):
            return False
    return True


def _channels(cut: ir.Node, width: int) -> range | None:
    starts, ends = integers(cut, 1, "starts"), integers(cut, 2, "ends")
    is_dense = optional_input(cut, 4) is None or integers(cut, 4, "steps") == [1]
    if not (starts and ends and is_dense) or integers(cut, 3, "axes") not in ([3], [-1]):
        return None
    return range(width)[starts[0] : ends[0]]


def _has_equal_halves(table: ir.Value) -> bool:
    """Along its last axis. It is followed back to Concat(angles, angles), or to a constant."""
    if (tensor := fixed_tensor(table)) is not None:
        first, second = numpy.array_split(numpy.atleast_1d(tensor.numpy()), 2, axis=-1)
        return bool(numpy.array_equal(first, second))
    node, rank = table.producer(), rank_of(table)
    if node is None or node.domain or not rank:
        return False
    last = {-1, rank - 1}
    if node.op_type == "Concat":
        return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1] and node.attributes.get_int("axis") in last
    if node.op_type == "Mul":
        others = [each for each in node.inputs if each is not None and number(each) is None]
        return all(map(_has_equal_halves, others))
    if node.op_type in ("Unsqueeze", "Slice"):
        axes = integers(node, 1 if node.op_type == "Unsqueeze" else 3, "axes")
        keeps_last_axis = axes is not None and last.isdisjoint(axes)
    elif node.op_type == "Gather":
        keeps_last_axis = not node.attributes.get_int("axis") and (rank_of(node.inputs[0]) or 0) > 1
    else:
        keeps_last_axis = node.op_type in ("Cos", "Sin", "Cast", "Identity")
    return keeps_last_axis and _has_equal_halves(operand(node))


def _build(x: ir.Value, cos: ir.Value, sin: ir.Value, is_standard: bool, edit: Edit) -> ir.Value:
    """With the heads merged, as the layer before gives them and fused attention takes them."""
    sizes = sizes_of(x) or []
    heads, width, x = sizes[1], sizes[3], patterns.heads_merged(edit, x)
    assert isinstance(width, int)
    batch, length = (edit.add("Shape", x, start=axis, end=axis + 1, dtype=INT64) for axis in (0, 1))
    full = edit.add("Concat", batch, [1], length, [1], axis=0)
    halves = [edit.add("Expand", edit.add("Slice", table, [0], [width // 2], [-1]), full) for table in (cos, sin)]
    if is_standard:
        tables = [edit.add("Squeeze", half, [1]) for half in halves]
        return patterns.heads_split(
            edit, edit.add("RotaryEmbedding", x, *tables, num_heads=heads, sizes=sizes_of(x)), sizes
        )
    # onnxruntime's operator looks rows up by position, so each token is given a row of its own.
    rows = [edit.add("Reshape", half, [-1, width // 2]) for half in halves]
    count = edit.add("Squeeze", edit.add("Mul", batch, length))
    numbers = edit.add("Range", numpy.array(0, numpy.int64), count, numpy.array(1, numpy.int64))
    positions = edit.add("Reshape", numbers, edit.add("Concat", batch, length, axis=0), allowzero=1)
    result = edit.add(f"{RUNTIME_DOMAIN}.RotaryEmbedding", x, positions, *rows, num_heads=heads, sizes=sizes_of(x))
    return patterns.heads_split(edit, result, sizes)
