"""Fix free axes of a program at given sizes, and fold away the arithmetic and the branches that those decide."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.base._torch import pytree, schema_of
from freezecli.core.model import FreeAxes, Sample
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.settled import reads_data
from freezecli.formats.exported.graph.nesting import OPERANDS_AT, drop_unread_operands
from freezecli.formats.exported.graph.nodes import bodies_of, is_scalar
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.wrappers import inline_call
from freezecli.verify.inputs.samples import resized, solved


def fix_axes(program: Program, sample: Sample, still_free: FreeAxes) -> None:
    """Each free axis that is not in `still_free` gets the size that it has in the sample."""
    sizes = _sizes_to_fix(program, sample, still_free)
    if not sizes:
        return
    substitution = _torch.Substitution(program.fake_mode, sizes)
    _fold(program.module, substitution, program.fake_mode)
    ranges = {expression.xreplace(substitution.sizes): span for expression, span in program.range_constraints.items()}
    program.range_constraints = {expression: span for expression, span in ranges.items() if expression.free_symbols}
    if program.example_inputs:
        _resize_example(program, sample)


def _sizes_to_fix(program: Program, sample: Sample, still_free: FreeAxes) -> dict[sympy.Symbol, sympy.Integer]:
    axes = []
    for name, node in zip(program.input_names, program.placeholders, strict=True):
        for axis, size in enumerate(map(_torch.expression_of, getattr(node.meta["val"], "shape", ()))):
            if not isinstance(size, int) and axis not in still_free.get(name, {}):
                axes.append((size, sample[name].shape[axis]))
    return {symbol: sympy.Integer(size) for symbol, size in solved(axes).items()}


def _fold(module: fx.GraphModule, substitution: _torch.Substitution, mode: _torch.FakeMode) -> None:
    for node in list(module.graph.nodes):
        if node.target is _torch.COND and isinstance(node.args[0], bool):
            body = bodies_of(node)[0 if node.args[0] else 1]
            _fold(body, substitution, mode)
            results = fx.node.map_arg(body.graph.output_node().args[0], lambda result: result.meta["val"])
            substitution.learn(node.meta["val"], results)
            inline_call(module, node, body, node.args[3])
            continue
        if "val" in node.meta:
            node.meta["val"] = substitution.applied_to(node.meta["val"])
        if node.target in OPERANDS_AT:
            for body in bodies_of(node):
                _fold(body, substitution, mode)
            drop_unread_operands(node)
        elif node.target is _torch.ASSERT_SCALAR and node.args[0] is True:
            module.graph.erase_node(node)
        elif _is_constant(node):
            _put_constant_for(node)
        elif _has_a_symbol_for_a_known_size(node):
            operands: Any = fx.node.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
            substitution.learn(node.meta["val"], _torch.fake_call(mode, node.target, *operands)[0])
            node.meta["val"] = substitution.applied_to(node.meta["val"])


def _has_a_symbol_for_a_known_size(node: fx.Node) -> bool:
    """The lifter gives a size that has grown too long a symbol of its own."""
    if not schema_of(node.target) or torch.Tag.dynamic_output_shape in getattr(node.target, "tags", ()):
        return False
    operands = [operand.meta.get("val") for operand in node.all_input_nodes]
    return isinstance(node.meta.get("val"), torch.Tensor) and not _is_fixed(node.meta["val"]) and _is_fixed(operands)


def _is_fixed(values: Any) -> bool:
    for value in pytree.tree_leaves(values):
        numbers = value.shape if isinstance(value, torch.Tensor) else [value]
        if not all(isinstance(number, bool | int | float) for number in numbers):
            return False
    return True


def _is_constant(node: fx.Node) -> bool:
    """A number that was read from a tensor only looks constant if an assertion says what it is."""
    return is_scalar(node) and isinstance(node.meta["val"], bool | int | float) and not reads_data(node)


def _put_constant_for(node: fx.Node) -> None:
    def constant(operand: fx.Node) -> Any:
        return node.meta["val"] if operand is node else operand

    for user in list(node.users):
        if user.op != "output":
            user.args = fx.node.map_arg(user.args, constant)
            user.kwargs = fx.node.map_arg(user.kwargs, constant)
    if node.op == "call_function" and not node.users:
        node.graph.erase_node(node)


def _resize_example(program: Program, sample: Mapping[str, Any]) -> None:
    """The program's own example, since the sample may hold the user's values."""
    values = program.in_spec.flatten_up_to(program.example_inputs)
    for position, name in enumerate(program.input_names):
        if isinstance(values[position], torch.Tensor):
            values[position] = resized(name, values[position], dict(enumerate(sample[name].shape)))
    program.example_inputs = pytree.tree_unflatten(values, program.in_spec)
