"""Fold arithmetic on sizes.

    Reshape(x, Concat(Shape(x)[0], Shape(x)[1], [12], [32]))    ->    Reshape(x, [0, 0, 12, 32])

1. A list of sizes that are all fixed becomes a constant.
2. A reshape whose free sizes stay where they are copies them with 0. No -1 is added: it would accept more than the
   source does, and fail on an empty tensor.
3. A reshape, an expansion or a slice that provably keeps the shape is dropped.
4. The nodes that check the file's conditions stay, since the recorded shapes take those conditions for granted.
"""

from typing import TypeAlias

import numpy
import onnx_ir as ir

from freezecli.formats.onnx import flat
from freezecli.formats.onnx.passes.editing import Change, Rule, keeping, rewrite
from freezecli.formats.onnx.passes.reading import (
    Size,
    integers,
    literal,
    made_beside,
    operand,
    optional_input,
    sizes_of,
)
from freezecli.formats.onnx.translating.guards import nodes_of_checks

# The elements of a vector of sizes, or the one of a scalar. None for one that is not known.
Entries: TypeAlias = list[Size | None]
REARRANGING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def simplify_shapes(model: ir.Model) -> int:
    shapes = _Shapes(nodes_of_checks(model.graph))
    rules: dict[str, list[Rule]] = {
        **{name: [shapes.as_constant] for name in ("Shape", "Gather", "Concat", "Squeeze")},
        "Reshape": [shapes.as_constant, shapes.keeps_shape, shapes.undoes, _as_vector_again, shapes.with_fixed_target],
        "Unsqueeze": [shapes.as_constant, shapes.undoes, _as_vector_again],
        "Slice": [shapes.as_constant, shapes.takes_everything],
        "Expand": [shapes.keeps_shape],
    }
    changed = rewrite(model, rules.get)
    if changed and model.meta.get(flat.HAS_INFERRED_SHAPES):
        flat.infer_shapes(model)
    return changed


class _Shapes:
    def __init__(self, checks: set[ir.Node]) -> None:
        self._checks = checks
        self._known: dict[ir.Value, tuple[Entries, bool] | None] = {}

    def as_constant(self, node: ir.Node) -> Change | None:
        result = node.outputs[0]
        found = None if result.is_graph_output() else self._evaluate(result)
        if found is None or not all(isinstance(entry, int) for entry in found[0]):
            return None
        entries, is_scalar = found
        return lambda edit: edit.constant(numpy.array(entries[0] if is_scalar else entries, numpy.int64))

    def keeps_shape(self, node: ir.Node) -> Change | None:
        sizes = sizes_of(node.inputs[0])
        if sizes is None or node in self._checks or sizes not in (sizes_of(node.outputs[0]), self._target(node)):
            return None
        return keeping(operand(node))

    def undoes(self, node: ir.Node) -> Change | None:
        earlier = made_beside(node, node.inputs[0], *REARRANGING)
        if earlier is None or not self._checks.isdisjoint((node, earlier)):
            return None
        sizes = sizes_of(earlier.inputs[0])
        return keeping(operand(earlier)) if sizes is not None and sizes == sizes_of(node.outputs[0]) else None

    def takes_everything(self, node: ir.Node) -> Change | None:
        sizes, steps = sizes_of(node.inputs[0]), optional_input(node, 4)
        if sizes is None or sizes != sizes_of(node.outputs[0]) or node in self._checks:
            return None
        is_forwards = steps is None or set(integers(node, 4, "steps") or ()) == {1}
        return keeping(operand(node)) if is_forwards else None

    def with_fixed_target(self, node: ir.Node) -> Change | None:
        target, sizes = self._target(node), sizes_of(node.inputs[0]) or []
        if target is None or literal(node.inputs[1]) is not None or node in self._checks:
            return None
        results = sizes_of(node.outputs[0])
        fixed = []
        for axis, entry in enumerate(target):
            size = results[axis] if entry is None and results else entry
            if isinstance(size, int) and (size or not node.attributes.get_int("allowzero")):
                fixed.append(size)
            elif axis < len(sizes) and size == sizes[axis]:
                fixed.append(0)
            else:
                return None
        return lambda edit: edit.add("Reshape", node.inputs[0], fixed)

    def _target(self, node: ir.Node) -> Entries | None:
        found = self._evaluate(optional_input(node, 1))
        return found and found[0]

    def _evaluate(self, value: ir.Value | None) -> tuple[Entries, bool] | None:
        """The entries of an int64 scalar or vector, and whether it is a scalar."""
        if value is None or value.dtype not in (ir.DataType.INT64, None):
            return None
        if value not in self._known:
            self._known[value] = self._evaluate_anew(value)
        return self._known[value]

    def _evaluate_anew(self, value: ir.Value) -> tuple[Entries, bool] | None:
        if (array := literal(value)) is not None:
            is_sizes = array.ndim < 2 and array.dtype == numpy.int64
            return (array.reshape(-1).tolist(), not array.ndim) if is_sizes else None
        node = value.producer()
        found = None if node is None or node.domain or node in self._checks else self._result_of(node)
        if found is None and value.dtype is not None and sizes_of(value) in ([], [1]):
            return [None], not sizes_of(value)
        return found

    def _result_of(self, node: ir.Node) -> tuple[Entries, bool] | None:
        if node.op_type == "Shape":
            sizes = sizes_of(node.inputs[0])
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            return None if sizes is None else (list(sizes[part]), False)
        if node.op_type == "Concat":
            parts = [self._evaluate(each) for each in node.inputs]
            return ([entry for part in parts if part for entry in part[0]], False) if all(parts) else None
        if node.op_type not in ("Gather", "Slice", *REARRANGING) or not (source := self._evaluate(node.inputs[0])):
            return None
        entries, is_scalar = source
        if node.op_type == "Gather":
            index = literal(node.inputs[1])
            if index is None or index.ndim > 1 or any(not -len(entries) <= each < len(entries) for each in index.flat):
                return None
            return [entries[each] for each in index.flat], not index.ndim
        if node.op_type == "Slice":
            starts, ends = integers(node, 1, "starts"), integers(node, 2, "ends")
            is_plain = optional_input(node, 4) is None or integers(node, 4, "steps") == [1]
            return (entries[starts[0] : ends[0]], False) if starts and ends and is_plain else None
        if node.op_type == "Squeeze":
            return (entries, True) if len(entries) == 1 else None
        return (entries, False) if _makes_a_vector(node) and (is_scalar or node.op_type == "Reshape") else None


def _makes_a_vector(node: ir.Node) -> bool:
    """Of a scalar."""
    if node.op_type == "Reshape":
        return integers(node, 1, "shape") in ([-1], [1])
    return node.op_type == "Unsqueeze" and integers(node, 1, "axes") in ([0], [-1])


def _as_vector_again(node: ir.Node) -> Change | None:
    """Reshape(Squeeze(Shape(x)[i : i + 1]), [-1])    ->    Shape(x)[i : i + 1]"""
    squeeze = made_beside(node, node.inputs[0], "Squeeze")
    shape = squeeze and made_beside(node, squeeze.inputs[0], "Shape")
    if shape is None or not _makes_a_vector(node):
        return None
    is_one = shape.attributes.get_int("end") == (shape.attributes.get_int("start") or 0) + 1
    return keeping(shape.outputs[0]) if is_one else None
