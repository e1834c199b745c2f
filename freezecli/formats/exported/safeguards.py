"""Add to a program the safeguards that verification has asked for, or take all checks out of it."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from freezecli.core.model import FreeAxes
from freezecli.core.safeguards import NoNanInInput, NotEmpty, Safeguard
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas, guard_text
from freezecli.formats.exported.conditions.emptiness import not_empty
from freezecli.formats.exported.graph.nodes import all_calls, insert_call
from freezecli.formats.exported.program import Program

aten = torch.ops.aten


def add_safeguards(program: Program, safeguards: Collection[Safeguard], free_axes: FreeAxes) -> None:
    inputs = dict(zip(program.input_names, program.placeholders, strict=True))
    for safeguard in safeguards:
        if isinstance(safeguard, NotEmpty):
            test = not_empty(safeguard, free_axes)
            paths = guard_text.input_paths(program)
            sizes = {label: f"{paths[inputs[at.input]]}.size()[{at.axis}]" for label, at in test.places.items()}
            program.guards = [*program.guards, formulas.as_text(test.formula, sizes)]
        elif isinstance(safeguard, NoNanInInput):
            first = next(node for node in program.module.graph.nodes if node.op != "placeholder")
            assertions = Assertions(program.fake_mode, first)
            assertions.require_false(assertions.has_nan(inputs[safeguard.name]), safeguard.text)


class Assertions:
    """Builds an assertion on a tensor's values in front of a node."""

    def __init__(self, mode: _torch.FakeMode, before: fx.Node) -> None:
        self._mode = mode
        self._before = before

    def has_nan(self, tensor: fx.Node) -> fx.Node:
        return self._call(aten.any.default, self._call(aten.isnan.default, tensor))

    def is_not_finite(self, tensor: fx.Node) -> fx.Node:
        """In one pass over it: a sum is finite only if all its terms are."""
        total = self._call(aten.sum.default, tensor, dtype=torch.float32)
        return self._call(aten.isnan.default, self._call(aten.sub.Tensor, total, total))

    def require_false(self, truth: fx.Node, text: str) -> None:
        """On the host: after an assertion on a GPU fails, no kernel runs in that process."""
        on_host = self._call(aten.to.device, truth, torch.device("cpu"), torch.bool)
        holds = self._call(aten.logical_not.default, on_host)
        with self._before.graph.inserting_before(self._before):
            assertion = insert_call(self._before, _torch.ASSERT_TENSOR, (holds, f"the file requires that {text}"), None)
        assertion.meta["custom"] = {"condition": text, "is_safeguard": True}

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        fakes = fx.node.map_arg(args, lambda node: node.meta["val"])
        value, _ = _torch.fake_call(self._mode, target, fakes, kwargs)
        with self._before.graph.inserting_before(self._before):
            node = insert_call(self._before, target, args, value)
        node.kwargs = kwargs
        return node


def remove_assertions(program: Program) -> None:
    """What only they read is then dead code."""
    program.guards = []
    for node in list(all_calls(program.module)):
        if node.target in _torch.ASSERTIONS:
            node.graph.erase_node(node)
