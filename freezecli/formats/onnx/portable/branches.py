"""Write an `If` so that runtimes which plan their memory ahead can take it.

    Mean(Conv(If(c, Pool(x), x)))    ->    If(c, Mean(Conv(Pool(x))), Mean(Conv(x)))
    y = If(...)                      ->    y = If(...); Expand(y, Shape(y))

The first is for arms whose results differ in size, which tract does not load. The second is for OpenVINO. If only
the next node reads a branch's result, a later tensor may be given the same memory. When that has to grow for a new
size, it does so before the result is read, which loses it. A second reader keeps the memory apart.
"""

import math

import onnx_ir as ir

from freezecli.formats.onnx.copying import Copier, subgraphs
from freezecli.formats.onnx.passes.editing import Edit
from freezecli.formats.onnx.passes.reading import region
from freezecli.formats.onnx.portable.pieces import reads, with_ancestors

# Each arm gets a copy of the nodes that move, and onnxruntime optimizes less in an arm. So by default few may move.
FEW_NODES = 16
# ONNX's inference names the sizes that it cannot tell so.
UNKNOWN_SIZE = "unk__"
SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)


def use_plain_branches(model: ir.Model) -> None:
    join_arms_later(model, FEW_NODES)
    for node in _branches(model):
        for value in filter(_may_be_lost, node.outputs):
            _copy_for_readers(Edit(model, node, is_after=True), value)


def join_arms_later(model: ir.Model, most_nodes: float = math.inf) -> int:
    """Move what follows a branch into its arms, up to results of one size. Returns how many branches changed."""
    changed = 0
    # From the last, since a branch that moves is copied.
    for branch in reversed(_branches(model)):
        tail = _tail_of(branch)
        if tail and len(tail) <= most_nodes and all(_can_move(node, branch) for node in tail):
            _move_into_arms(branch, tail)
            changed += 1
    return changed


def _branches(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if node.op_type == "If" and not node.domain]


def _has_known_sizes(value: ir.Value) -> bool:
    if value.shape is None:
        return False
    names = [size.value for size in value.shape if not isinstance(size, int)]
    return all(name and not name.startswith(UNKNOWN_SIZE) for name in names)


def _tail_of(branch: ir.Node) -> list[ir.Node]:
    """The nodes that depend on which arm's sizes a result has. None if one of the graph's own results does."""
    assert branch.graph is not None
    uneven = set()
    for value, first, second in zip(branch.outputs, *(arm.outputs for arm in subgraphs(branch)), strict=True):
        if not _has_known_sizes(first) or first.shape != second.shape:
            uneven.add(value)
    later = {branch}
    readers = []
    for node in branch.graph:
        operands = reads(node)
        if any(value.producer() in later for value in operands):
            later.add(node)
        if not uneven.isdisjoint(operands):
            readers.append(node)
            uneven.update(value for value in node.outputs if _holds_sizes(value) or not _has_known_sizes(value))
    if any(value.is_graph_output() for value in uneven):
        return []
    between = later & with_ancestors(readers)
    return [node for node in branch.graph if node in between and node is not branch]


def _holds_sizes(value: ir.Value) -> bool:
    return value.dtype in SIZE_TYPES and len(value.shape or ()) < 2 and not value.is_graph_output()


def _can_move(node: ir.Node, branch: ir.Node) -> bool:
    """A runtime computes in integers only where it finds the nodes that round beside the layer."""
    return region(node) == region(branch) and node.op_type != "QuantizeLinear"


def _move_into_arms(branch: ir.Node, tail: list[ir.Node]) -> None:
    graph = branch.graph
    assert graph is not None
    moved = {branch, *tail}
    needed = {value for node in graph if node not in moved for value in reads(node)} | set(graph.outputs)
    results = [value for node in (branch, *tail) for value in node.outputs if value in needed]
    for arm in subgraphs(branch):
        copies = _append_copies(arm, branch, tail)
        arm.outputs[:] = [copies[value] for value in results]
    longer = ir.Node("", "If", branch.inputs, branch.attributes.values(), num_outputs=len(results), name=branch.name)
    longer.meta.update(branch.meta)
    graph.insert_after(tail[-1], longer)
    for old, new in zip(results, longer.outputs, strict=True):
        new.name = old.name
        new.type = old.type
        new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    branch.attributes.clear()
    for node in [*reversed(tail), branch]:
        _detach(node)
        graph.remove(node)
    graph.sort()


def _append_copies(arm: ir.Graph, branch: ir.Node, tail: list[ir.Node]) -> dict[ir.Value, ir.Value]:
    """Returns what stands for each of their values in this arm."""

    def outer_value(node: ir.Node, position: int) -> ir.Value:
        value = node.inputs[position]
        assert value is not None
        return value

    copier = Copier(outer_value)
    copier.values.update(zip(branch.outputs, arm.outputs, strict=True))
    for node in tail:
        arm.append(copier.node(node))
    for original, copy in copier.values.items():
        if copy.shape is None:
            copy.shape = original.shape
        source, target = original.producer(), copy.producer()
        if source is not None and target is not None and source is not branch:
            target.meta.update(source.meta)
    return copier.values


def _detach(node: ir.Node) -> None:
    for inner in [node, *(inner for body in subgraphs(node) for inner in body.all_nodes())]:
        for position in range(len(inner.inputs)):
            inner.replace_input_with(position, None)


def _may_be_lost(value: ir.Value) -> bool:
    """OpenVINO may take a tensor's sizes as free where we know them, though not those of a number or of a shape."""
    if not isinstance(value.type, ir.TensorType) or value.dtype is ir.DataType.BFLOAT16:
        return False  # onnxruntime expands neither sequences nor bfloat16
    if value.shape is not None and value.shape.is_static() and (not value.shape.rank() or _holds_sizes(value)):
        return False
    readers = {reader.op_type for reader in value.consumers()}
    return bool(readers) and readers != {"Shape", "Expand"}


def _copy_for_readers(edit: Edit, value: ir.Value) -> None:
    """An `Identity` or a `Reshape` would be optimized away."""
    uses = list(value.uses())
    copy = edit.add("Expand", value, edit.add("Shape", value, dtype=ir.DataType.INT64))
    copy.shape = value.shape
    for reader, position in uses:
        reader.replace_input_with(position, copy)
