"""`as_strided` reads memory, not elements. ONNX has no strides, so it is handed the memory as a flat tensor."""

from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import lineage_of
from freezecli.formats.exported.graph.nodes import graph_modules, insert_call
from freezecli.formats.exported.graph.shortcuts import is_row_major, on_example

aten = torch.ops.aten


def flatten_strided_operands(module: fx.GraphModule, mode: _torch.FakeMode) -> None:
    for each in graph_modules(module):
        for node in each.graph.find_nodes(op="call_function", target=aten.as_strided.default):
            _flatten_operand(node, mode)


def _flatten_operand(node: fx.Node, mode: _torch.FakeMode) -> None:
    """Memory with gaps, or an offset that varies, is left as it is for verification to judge."""
    operand = node.all_input_nodes[0]
    owner, *views = lineage_of(operand) or [operand]
    memory = owner.meta["val"]
    if not isinstance(memory, torch.Tensor) or (owner is operand and is_row_major(memory)):
        return
    strides = [on_example(stride) for stride in memory.stride()]
    offset = _torch.expression_of(_viewed_again([*views, node], mode).storage_offset() - memory.storage_offset())
    if None in strides or not isinstance(offset, int) or memory.dtype is not node.meta["val"].dtype:
        return
    order = sorted(range(memory.dim()), key=lambda axis: -strides[axis])

    def call(target: Any, source: fx.Node, setting: list[int]) -> fx.Node:
        value, _ = _torch.fake_call(mode, target, (source.meta["val"], setting), {})
        with node.graph.inserting_before(node):
            return insert_call(node, target, (source, setting), value)

    in_order = call(aten.permute.default, owner, order)
    if is_row_major(in_order.meta["val"]):
        node.args, node.kwargs = (call(aten.reshape.default, in_order, [-1]), *node.args[1:3], offset), {}


def _viewed_again(views: list[fx.Node], mode: _torch.FakeMode) -> Any:
    """The last view's fake value. A .pt2 does not record where in its memory a view starts."""
    values: dict[fx.Node, Any] = {}
    for view in views:
        args, kwargs = fx.node.map_arg((view.args, view.kwargs), lambda each: values.get(each, each.meta.get("val")))
        values[view], _ = _torch.fake_call(mode, view.target, args, kwargs)  # type: ignore[arg-type]
    return values[views[-1]]
