"""Record operators with the rules for shapes that the lifter uses too.

torch would unroll a recurrent layer, which fixes its length, and takes the commonest layers apart, which is slow.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import schema_of
from freezecli.formats.exported import _torch as fakes
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph import shapes, shortcuts
from freezecli.formats.exported.graph.plain_sizes import PlainSizes
from freezecli.formats.python.recording import _torch
from freezecli.formats.python.recording.truncations import with_bound_inside

# Not those that write, nor `unbind`, whose results are views. torch keeps track of both.
OWN_RULES = {
    operator: rule
    for operator, rule in shapes.BLANK_RESULTS.items()
    if not any(argument.alias_info for argument in schema_of(operator).arguments)  # type: ignore[union-attr]
}


class Operators:
    def __init__(self, *, frees_truncations: bool) -> None:
        self._frees_truncations = frees_truncations
        self._depth = 0
        self._plain_sizes: dict[fx.Graph, tuple[PlainSizes, Variables]] = {}

    @property
    def is_inside_one(self) -> bool:
        """Whether the code that runs now is working out an operator's result."""
        return self._depth > 0

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        with _torch.handling_calls(self._handle):
            yield

    def _handle(self, call: _torch.Call) -> Any:
        self._depth += 1
        try:
            return self._record(call)
        finally:
            self._depth -= 1

    def _record(self, call: _torch.Call) -> Any:
        mode = call.fake_mode
        if mode is None or call.operator in _torch.PUBLIC_OPERATORS:
            return call.record(_torch.PUBLIC_OPERATORS.get(call.operator, call.operator), call.args)
        result = _by_our_rules(call, mode)
        if result is None:
            result = call.record(call.operator, with_bound_inside(call) if self._frees_truncations else call.args)
        else:
            call.record_with(result)
        plain = self._with_plain_sizes(call, mode, result)
        if plain is not result:
            call.replace_result(result, plain)
        return plain

    def _with_plain_sizes(self, call: _torch.Call, mode: fakes.FakeMode, result: Any) -> Any:
        schema = schema_of(call.operator)
        if schema is None or schema.is_mutable or not isinstance(result, torch.Tensor) or result is call.args[0]:
            return result
        if result.layout is not torch.strided or all(isinstance(size, int) for size in result.shape):
            return result
        with _torch.unrecorded():
            if call.graph not in self._plain_sizes:
                inputs = {node.name: node for node in call.graph.find_nodes(op="placeholder") if "val" in node.meta}
                self._plain_sizes[call.graph] = PlainSizes(mode, makes_symbols=False), Variables(inputs, {})
            plain_sizes, variables = self._plain_sizes[call.graph]
            is_view = any(returned.alias_info for returned in schema.returns)
            return plain_sizes.of_result(result, variables, is_view=is_view)


def _by_our_rules(call: _torch.Call, mode: fakes.FakeMode) -> Any:
    """The fake result, or None if torch has to work it out."""
    rule = OWN_RULES.get(call.operator) or shapes.rule_for(call.operator, call.args)
    if call.operator not in shortcuts.RULES and rule is call.operator:
        return None
    with _torch.unrecorded():
        shape = shortcuts.quick_shape(call.operator, call.args, call.kwargs)
        if shape is not None:
            first = call.args[0]
            if call.operator in shortcuts.IN_PLACE:
                return first
            return fakes.new_fake(mode, shape, first.dtype, first.device)
        if rule is not call.operator:
            return rule(*call.args, **call.kwargs)
    return None
