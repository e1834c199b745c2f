"""Rid a program of in-place operators, but for one `copy_` at the end for each weight or input that it writes.

Most are plain, such as `relu_` on a fresh tensor, and are replaced on the spot. For the rest torch traces the whole
program again, which is slow.
"""

import dataclasses
from collections.abc import Hashable

import torch
from torch import fx

from freezecli.base.errors import UnsupportedError, cause_of
from freezecli.formats.exported import _torch
from freezecli.formats.exported.functional.writes import has_type_of, replace_plain_writes
from freezecli.formats.exported.graph import stand_ins
from freezecli.formats.exported.graph.aliasing import Aliases, written_by
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    fetch,
    graph_modules,
    is_getitem,
    operator_name,
    place_of,
)
from freezecli.formats.exported.graph.weights import weight_nodes, weights_of
from freezecli.formats.exported.program import Program, to_exported, unlift
from freezecli.formats.exported.wrappers import uses_autocast
from freezecli.passes.memory import overlap, view_key

aten = torch.ops.aten
# How the lifter stores state that changes its size.
REPLACE = aten.set_.source_Tensor


def make_functional(program: Program) -> Program:
    module = program.module
    _refuse_overlapping_state(module)
    for each in graph_modules(module):
        _spell_out_diagonal_fills(each.graph, program.fake_mode)
        replace_plain_writes(each.graph, program.fake_mode)
    final = final_writes(module)
    remaining = [node for node in all_calls(module) if written_by(node) and node not in final.values()]
    if not remaining and not uses_autocast(module):
        return program
    try:
        return dataclasses.replace(program, module=_traced_again(program))
    except Exception as error:  # whatever an operator raises while torch traces it
        culprit = f"`{operator_name(remaining[0])}` in {place_of(remaining[0])}" if remaining else "`autocast`"
        hint = "Rewrite that step without changing a tensor in place."
        raise UnsupportedError(f"cannot express {culprit} in ONNX: {cause_of(error)}", hint) from error


def _traced_again(program: Program) -> fx.GraphModule:
    for each in graph_modules(program.module):
        _select_instead_of_unbinding(each.graph)
    exported = to_exported(program)
    if not uses_autocast(program.module):  # which would not know to cast a stand-in's operands
        stand_ins.hide(exported.graph_module)
    module = unlift(_torch.functionalized(exported))
    stand_ins.restore(module)
    _keep_frozen(program.module, module)
    return module


def _keep_frozen(earlier: fx.GraphModule, traced: fx.GraphModule) -> None:
    """A new trace's weights are all live, and so would be neither folded nor quantized."""
    live: set[Hashable] = set()
    frozen: set[Hashable] = set()
    for target, weight in weights_of(earlier).items():
        (live if weight.live else frozen).add(view_key(fetch(earlier, target)))
    frozen -= live
    for target, weight in weights_of(traced).items():
        weight.live = view_key(fetch(traced, target)) not in frozen


def _select_instead_of_unbinding(graph: fx.Graph) -> None:
    """torch fixes all free sizes of a tensor when it traces a write to a piece that `unbind` gave."""
    for node in graph.find_nodes(op="call_function", target=aten.unbind.int):
        whole, axis = arguments_of(node).values()
        is_count_fixed = isinstance(_torch.expression_of(whole.meta["val"].shape[axis]), int)
        if is_count_fixed and all(map(is_getitem, node.users)):
            for piece in list(node.users):
                piece.target, piece.args = aten.select.int, (whole, axis, piece.args[1])
            graph.erase_node(node)


def _spell_out_diagonal_fills(graph: fx.Graph, mode: _torch.FakeMode) -> None:
    """torch would fill a matrix's diagonal through its strides, which ONNX lacks."""
    for node in graph.find_nodes(op="call_function", target=aten.fill_diagonal_.default):
        matrix, value, wraps = arguments_of(node).values()
        if matrix.meta["val"].dim() == 2 and not wraps:
            with graph.inserting_before(node):
                diagonal = graph.call_function(aten.diagonal.default, (matrix,))
            diagonal.meta = node.meta | {
                "val": _torch.fake_call(mode, aten.diagonal.default, (matrix.meta["val"],), {})[0]
            }
            node.replace_all_uses_with(matrix)
            node.target, node.args, node.kwargs = aten.fill_.Scalar, (diagonal, value), {}
            node.meta["val"] = diagonal.meta["val"]


def final_writes(module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """For each weight or input that is overwritten whole at the very end, the `copy_` that does it."""
    writes: dict[fx.Node, fx.Node] = {}
    for node in reversed(list(module.graph.nodes)[:-1]):
        if node.target not in (aten.copy_.default, REPLACE) or node.users:
            break
        target, value = node.args[:2]
        fits = node.target is REPLACE or has_type_of(target, value.meta["val"])
        if target.op == "call_function" or target in writes or not fits:
            break
        writes[target] = node
    aliases = Aliases(module.graph)
    read_later = [copy.args[1] for copy in writes.values()]
    if any(aliases.escapes(target) or set(aliases.group(target)).intersection(read_later) for target in writes):
        return {}
    return dict(reversed(writes.items()))


def _refuse_overlapping_state(module: fx.GraphModule) -> None:
    aliases = Aliases(module.graph)
    nodes = [node for node in weight_nodes(module) if node.users]
    for written in filter(aliases.writers, nodes):
        for other in nodes:
            if other is not written and overlap(fetch(module, written.target), fetch(module, other.target)):
                first, second = (weights_of(module)[str(node.target)].name for node in (written, other))
                hint = "ONNX state cannot overlap. Give each its own memory with .clone()."
                raise UnsupportedError(f"the model writes to '{first}', which shares memory with '{second}'", hint)
