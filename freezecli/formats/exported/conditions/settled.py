"""Assertions on data that torch has settled: once it is told that `x.item() == 3`, it saves that test as True.

A .pt2 still computes the test when it runs. A translation would take the constant, and so check nothing.
"""

from typing import Any

from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import insert_call, is_scalar


def reads_data(number: fx.Node) -> bool:
    """Whether it is worked out from a number that was taken out of a tensor."""
    if number.target in _torch.ITEMS:
        return True
    return any(reads_data(operand) for operand in number.all_input_nodes if is_scalar(operand))


def reopen_assertions(module: fx.GraphModule) -> None:
    """Give each such assertion a computation of its own, of which nothing is known."""
    for assertion in module.graph.find_nodes(op="call_function", target=_torch.ASSERT_SCALAR):
        for test in assertion.all_input_nodes:
            value = test.meta["val"]
            is_settled = isinstance(value, bool) or not _torch.recorded_expression(value).free_symbols
            if is_settled and reads_data(test):
                with module.graph.inserting_before(assertion):
                    assertion.replace_input_with(test, _computed_again(test, module.meta["fake_mode"]))


def _computed_again(node: fx.Node, mode: _torch.FakeMode) -> fx.Node:
    if not (is_scalar(node) and reads_data(node)):
        return node
    args: Any = fx.node.map_arg(node.args, lambda operand: _computed_again(operand, mode))
    if node.target in _torch.ITEMS:
        # A new tensor, since torch remembers the number that each one gave.
        tensor = args[0].meta["val"]
        fakes: Any = [_torch.new_fake(mode, [], tensor.dtype, tensor.device)]
    else:
        fakes = fx.node.map_arg(args, lambda operand: operand.meta["val"])
    value, _ = _torch.fake_call(mode, node.target, fakes, {})  # type: ignore[arg-type]
    return insert_call(node, node.target, args, value)
