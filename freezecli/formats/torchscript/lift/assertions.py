"""Make the assertions inside branches and loops hold only where they are reached, in both output formats.

torch's loader takes the test of an `_assert_scalar` for a fact about the whole program, so a body asserts a tensor
instead. A body also returns that tensor, and the graph around it asserts it again:

    cond(p, [assert t; return y], [return z])    ->    y, ok = cond(p, [assert t; return y, t], [return z, True])
                                                       assert ok

The main graph then has every assertion on data, which is where conditions are listed and ONNX files check them.
"""

import operator
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.replay import size_test
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.nodes import all_calls, bodies_of, insert_call

aten = torch.ops.aten
# The position, among the results of a lifted loop's body, of the flag that says whether to go on.
GOES_ON = 1


def has_assertions(module: fx.GraphModule) -> bool:
    return any(node.target in _torch.TESTS for node in all_calls(module))


class NestedAssertions:
    def __init__(self, mode: _torch.FakeMode, variables: Variables) -> None:
        self._mode = mode
        self._variables = variables

    def settle(self, module: fx.GraphModule, *, sizes_lead_here: bool = True) -> None:
        """`sizes_lead_here` says that the inputs' sizes alone decide whether this graph runs."""
        for call in list(module.graph.nodes):
            if call.target is not _torch.COND and call.target is not _torch.WHILE_LOOP:
                continue
            sizes_lead_in = sizes_lead_here and size_test(call, self._variables) is not None
            for body in bodies_of(call):
                self.settle(body, sizes_lead_here=sizes_lead_in)
                for assertion in [node for node in body.graph.nodes if node.target in _torch.TESTS]:
                    # Such an assertion is a formula of the inputs' sizes, which files list and check as one.
                    is_on_sizes = sizes_lead_in and self._is_on_sizes(assertion)
                    self._assert_a_tensor(assertion)
                    if not is_on_sizes:
                        self._repeat_outside(call, assertion)

    def _is_on_sizes(self, assertion: fx.Node) -> bool:
        test = assertion.all_input_nodes[0].meta["val"]
        return isinstance(test, torch.SymBool) and self._variables.formula_of(test) is not None

    def _assert_a_tensor(self, assertion: fx.Node) -> None:
        if assertion.target is not _torch.ASSERT_SCALAR:
            return
        test, message = assertion.args
        assertion.target = _torch.ASSERT_TENSOR
        assertion.args = (self._as_tensor(assertion, test), message)

    def _repeat_outside(self, call: fx.Node, assertion: fx.Node) -> None:
        if call.target is _torch.COND:
            self._return_from_branch(call, assertion)
        else:
            self._return_from_loop(call, assertion)
        position = len(call.meta["val"])
        call.meta["val"] = (*call.meta["val"], self._fake_flag())
        with call.graph.inserting_after(call):
            passed = insert_call(call, operator.getitem, (call, position), call.meta["val"][position])
        with call.graph.inserting_after(passed):
            repeated = insert_call(call, _torch.ASSERT_TENSOR, (passed, assertion.args[1]), None)
        repeated.meta["custom"] = assertion.meta["custom"]

    def _return_from_branch(self, call: fx.Node, assertion: fx.Node) -> None:
        for body in bodies_of(call):
            output = body.graph.output_node()
            if body.graph is assertion.graph:
                passed = self._flag(output, aten.clone.default, assertion.args[0])
            else:
                passed = self._as_tensor(output, True)
            output.args = ((*_results(output), passed),)

    def _return_from_loop(self, call: fx.Node, assertion: fx.Node) -> None:
        """The loop ends after a turn in which the assertion fails, so the last turn's test says it all."""
        carried: Any = call.args[2]
        for body in bodies_of(call):
            last_carried = list(body.graph.find_nodes(op="placeholder"))[len(carried) - 1]
            with body.graph.inserting_after(last_carried):
                placeholder = body.graph.placeholder("passed")
            placeholder.target = placeholder.name
            placeholder.meta["val"] = self._fake_flag()
        call.update_arg(2, (*carried, self._as_tensor(call, True)))
        output = assertion.graph.output_node()
        results = _results(output)
        results[GOES_ON] = self._flag(output, aten.logical_and.default, results[GOES_ON], assertion.args[0])
        output.args = ((*results, self._flag(output, aten.clone.default, assertion.args[0])),)

    def _as_tensor(self, before: fx.Node, truth: Any) -> fx.Node:
        tensor = self._flag(before, aten.scalar_tensor.default, truth)
        tensor.kwargs = {"dtype": torch.bool}
        return tensor

    def _flag(self, before: fx.Node, target: Any, *args: Any) -> fx.Node:
        """A new call that gives one boolean."""
        with before.graph.inserting_before(before):
            return insert_call(before, target, args, self._fake_flag())

    def _fake_flag(self) -> torch.Tensor:
        return _torch.new_fake(self._mode, [], torch.bool, torch.device("cpu"))


def _results(output: fx.Node) -> list[Any]:
    results: Any = output.args[0]
    return list(results)
