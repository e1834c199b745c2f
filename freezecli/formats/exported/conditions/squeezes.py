"""`squeeze` removes an axis only if it is 1. Recording takes a free size not to be 1, and leaves no guard."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.formulas import Formula, apply
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.nodes import all_calls, insert_call, operator_name, place_of

SQUEEZES = {"aten::squeeze", "aten::squeeze_", "aten::squeeze_copy"}
RESHAPES = {"aten::view", "aten::reshape", "aten::_unsafe_view"}
REDUCTIONS = {"aten::sum", "aten::mean", "aten::flatten", "aten::max", "aten::min", "aten::any", "aten::all"}


def guard_squeezes(module: fx.GraphModule, variables: Variables, matters: Callable[[fx.Node], bool]) -> list[Formula]:
    """The conditions under which squeezes keep their recorded rank. Where data decides, an assertion is inserted."""
    conditions = []
    for node in all_calls(module):
        if operator_name(node) not in SQUEEZES or not (axes := _undecided_axes(node)) or not matters(node):
            continue
        for axis in axes:
            size = variables.formula_of(node.all_input_nodes[0].meta["val"].shape[axis])
            if size is not None:
                conditions.append(apply("ne", size, 1))
            elif node.graph is module.graph:
                _assert_not_one(node, axis)
    return conditions


def matters_in_onnx(squeeze: fx.Node) -> bool:
    """Without axes, ONNX's Squeeze also looks at the sizes when it runs. Only what follows may need the rank."""
    return _rank_shows(squeeze, in_results=len(squeeze.args) > 1)


def _rank_shows(node: fx.Node, *, in_results: bool) -> bool:
    for user in node.users:
        if user.op == "output":
            shows = in_results
        elif torch.Tag.pointwise in getattr(user.target, "tags", ()) and user.all_input_nodes == [node]:
            shows = _rank_shows(user, in_results=in_results)
        else:
            shows = not _ignores_rank(user)
        if shows:
            return True
    return False


def _ignores_rank(node: fx.Node) -> bool:
    name = operator_name(node)
    takes_all_axes = node.args[1:] in ((), (0, -1), (None,)) and not node.kwargs
    return name in RESHAPES or node.target is _torch.ASSERT_METADATA or (name in REDUCTIONS and takes_all_axes)


def _undecided_axes(node: fx.Node) -> list[int]:
    shape = node.all_input_nodes[0].meta["val"].shape
    named: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
    axes = [named] if isinstance(named, int) else named
    sizes = {axis % len(shape): shape[axis] for axis in axes if shape}
    return [axis for axis, size in sizes.items() if _is_free(size) and not _torch.is_known(size == 1)]


def _is_free(size: int | torch.SymInt) -> bool:
    return not isinstance(_torch.expression_of(size), int)


def _assert_not_one(squeeze: fx.Node, axis: int) -> None:
    tensor = squeeze.all_input_nodes[0]
    fake = tensor.meta["val"].shape[axis]
    message = f"axis {axis} is not 1 before the squeeze in {place_of(squeeze)}"
    with squeeze.graph.inserting_before(squeeze):
        size = insert_call(squeeze, torch.ops.aten.sym_size.int, (tensor, axis), fake)
        test = insert_call(squeeze, operator.ne, (size, 1), fake != 1)
        insert_call(squeeze, _torch.ASSERT_SCALAR, (test, message), None).meta["custom"] = {"condition": message}
