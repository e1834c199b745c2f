"""Write into a lifted program what its recording assumed of the inputs, so that it checks them."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import gathering, guard_text
from freezecli.formats.exported.conditions.assumptions import needed_guards
from freezecli.formats.exported.conditions.formulas import apply
from freezecli.formats.exported.conditions.input_types import LOOK_UPS
from freezecli.formats.exported.conditions.squeezes import RESHAPES, guard_squeezes
from freezecli.formats.exported.graph.nodes import all_calls, bodies_of, insert_call, is_scalar, operator_name
from freezecli.formats.exported.program import Program
from freezecli.formats.torchscript.lift.builder import Builder, aten


def add_conditions(program: Program, builder: Builder, *, for_onnx: bool) -> None:
    """Call this before dead code is removed: an unread operator may have given a size that was read."""
    module, variables = program.module, builder.variables
    decided = [variables.formula(_torch.recorded_expression(test)) for test in builder.decided]
    found = [formula for formula in decided if formula is not None]
    # A squeeze in a .pt2 looks at the sizes when it runs. It is only what was read off its result that is fixed.
    shaping = _behind(builder, builder.asked.shape, _keeps_rank)
    found += guard_squeezes(module, variables, shaping.__contains__)
    asserted = gathering.asserted(module, variables)
    found = gathering.without_implied(found, variables, asserted)
    guards = _torch.take_guards(program.fake_mode)
    found += needed_guards(module, variables, guards, [*asserted, *found], for_onnx=for_onnx)
    ties = [apply("eq", label, formula) for label, formula in variables.ties().items()]
    program.guards = guard_text.write_guards([*ties, *found], program, variables)
    if not for_onnx:  # whose signature has dtypes and ranks, and which has no strides
        program.guards[:0] = _check_types(program, builder)


def _check_types(program: Program, builder: Builder) -> Iterator[str]:
    """Assert dtypes in the graph, and give the guards on ranks and strides."""
    in_bodies = [each for node in all_calls(program.module) if bodies_of(node) for each in node.all_input_nodes]
    typed = _behind(builder, [*builder.asked.dtype, *in_bodies], _passes_dtype_on)
    ranked = _behind(builder, [*builder.asked.shape, *in_bodies], lambda node: node.all_input_nodes)
    strided = _behind(builder, builder.asked.layout, lambda node: node.all_input_nodes)
    for node, path in guard_text.input_paths(program).items():
        if not isinstance(fake := node.meta["val"], torch.Tensor):
            continue
        if node in typed:
            _assert_dtype(node)
        if node in ranked or node in strided:
            yield f"{path}.dim() == {fake.dim()}"
        for axis in range(fake.dim()) if node in strided else ():
            later = [f"{path}.size()[{each}]" for each in range(axis + 1, fake.dim())]
            yield f"{path}.size()[{axis}] == 1 or {path}.stride()[{axis}] == {' * '.join(later) or 1}"


def _assert_dtype(placeholder: fx.Node) -> None:
    graph = placeholder.graph
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        insert_call(placeholder, _torch.ASSERT_METADATA, (placeholder, None, None, placeholder.meta["val"].dtype), None)


def _behind(builder: Builder, nodes: Iterable[fx.Node], step: Callable[[fx.Node], list[fx.Node]]) -> set[fx.Node]:
    """The nodes, and all that `step` leads to from them, also out of the bodies of branches and loops."""
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += [builder.captured[node]] if node in builder.captured else step(node)
    return found


def _keeps_rank(node: fx.Node) -> list[fx.Node]:
    """The operands on whose rank the result's shape may depend."""
    return [] if operator_name(node) in RESHAPES else node.all_input_nodes


def _passes_dtype_on(node: fx.Node) -> list[fx.Node]:
    """The operands on whose dtype the result's may depend."""
    if node.op != "call_function" or is_scalar(node) or node.target is aten.to.dtype:
        return []
    return node.all_input_nodes[:1] if operator_name(node) in LOOK_UPS else node.all_input_nodes
