"""Compute once what is computed twice.

    Add(Relu(x), Relu(x))    ->    y = Relu(x); Add(y, y)

1. Both nodes lie in one call of one function. onnx-ir's pass would let later layers read the first one's results.
2. They are standard operators with one result and no body, and draw no random numbers.
"""

from collections.abc import Hashable

import onnx_ir as ir

from freezecli.formats.onnx.flat import is_literal
from freezecli.formats.onnx.passes.editing import Change, keeping, rewrite
from freezecli.formats.onnx.passes.reading import literal, region, sizes_of
from freezecli.formats.onnx.running.randomness import RANDOM_OPERATORS
from freezecli.formats.onnx.tidy import attribute_key
from freezecli.formats.onnx.translating.guards import nodes_of_checks

NEVER_MERGED = {*RANDOM_OPERATORS, "Dropout", "If", "Loop", "Scan", "SequenceMap"}


def merge_duplicates(model: ir.Model) -> int:
    first: dict[Hashable, ir.Node] = {}
    checks = nodes_of_checks(model.graph)
    position = {node: index for index, node in enumerate(model.graph.all_nodes())}

    def duplicate(node: ir.Node) -> Change | None:
        if node.domain or len(node.outputs) != 1 or node.outputs[0].is_graph_output():
            return None
        earlier = first.setdefault(_size_key(node, checks) or _key(node), node)
        is_usable = earlier.graph is not None and position[earlier] < position[node]
        return keeping(earlier.outputs[0]) if is_usable else None

    return rewrite(model, lambda operator: None if operator in NEVER_MERGED else [duplicate])


def _size_key(node: ir.Node, checks: set[ir.Node]) -> Hashable:
    """Equal sizes are equal whichever tensor they are read from, but for a check, which is there to find that out."""
    sizes = sizes_of(node.inputs[0]) if node.op_type == "Shape" and node not in checks else None
    if sizes is None:
        return None
    return region(node), tuple(sizes[node.attributes.get_int("start") : node.attributes.get_int("end")])


def _key(node: ir.Node) -> Hashable:
    attributes = frozenset((name, attribute_key(each)) for name, each in node.attributes.items())
    return region(node), node.op_type, attributes, tuple(map(_operand_key, node.inputs))


def _operand_key(value: ir.Value | None) -> Hashable:
    """Two small weights that happen to be equal stay apart: in the next layer they may not be."""
    array = literal(value) if value is not None and is_literal(value) else None
    return value if array is None else (array.dtype, array.shape, array.tobytes())
