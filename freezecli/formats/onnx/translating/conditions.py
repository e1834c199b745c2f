"""Gather the conditions of a program and of its translation, and have the ONNX model check them."""

import collections
import math
from collections.abc import Callable, Mapping

import onnx_ir as ir
import sympy
from onnx_ir.passes import common

from freezecli.core.model import FreeAxes
from freezecli.core.steps import Condition
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas, gathering
from freezecli.formats.exported.conditions.assumptions import needed_guards
from freezecli.formats.exported.conditions.formulas import Formula, apply
from freezecli.formats.exported.conditions.squeezes import guard_squeezes, matters_in_onnx
from freezecli.formats.exported.program import Program
from freezecli.formats.onnx.translating.guards import Checks
from freezecli.formats.onnx.translating.translator import Values

MOST_CHECKED_APART = 8


class Conditions:
    """Made before translation, since it may add assertions to the program."""

    def __init__(self, program: Program, free_axes: FreeAxes, warn: Callable[[str], None]) -> None:
        self._program = program
        self._warn = warn
        self._variables = gathering.variables_of(program, free_axes)
        self._squeezes = guard_squeezes(program.module, self._variables, matters_in_onnx)
        _torch.begin_translation(program.fake_mode)

    def enforce(self, model: ir.Model, values: Values) -> list[Condition]:
        """Add the checks to the translated model, drop the nodes that nothing reads, and list the conditions."""
        on_data = self._check_data(model.graph, values)
        # The checks of the inputs must hang on nodes that stay.
        common.RemoveUnusedNodesPass()(model)
        return list(dict.fromkeys([*self._check_inputs(model.graph, values), *on_data]))

    def turning_points(self) -> list[sympy.Basic]:
        return gathering.turning_points(self._program.module, self._variables)

    def _on_sizes(self) -> list[Formula]:
        program, variables = self._program, self._variables
        found = gathering.on_sizes_of(
            program, variables, lambda guard: self._warn(f"the file cannot check the source's guard `{guard}`")
        )
        found += gathering.without_implied(self._squeezes, variables, found)
        guards = _torch.take_guards(program.fake_mode)
        return found + needed_guards(program.module, variables, guards, found, for_onnx=True)

    def _check_inputs(self, graph: ir.Graph, values: Values) -> list[Condition]:
        places = {label: (values[each.input], each.axis) for label, each in self._variables.by_name.items()}
        fixed = gathering.fixed_values(self._program)
        checks, listed = Checks(places | {text: (values[node], None) for node, text in fixed.items()}), []
        for node, text in fixed.items():
            value = node.meta["val"]
            if not isinstance(value, str):  # which is no input of the file
                checks.require(_is_nan(text) if math.isnan(value) else apply("eq", text, value), text)
            listed.append(Condition(text))
        on_sizes = {formula: gathering.as_condition(formula, self._variables) for formula in self._on_sizes()}
        listed += on_sizes.values()
        alike = self._many_alike(places)
        for size, labels in alike.items():
            first, *_ = [on_sizes.pop(apply("eq", label, size)) for label in labels]
            checks.require_equal(labels, size, f"{first.text}, and {len(labels) - 1} more like it")
        for formula, condition in on_sizes.items():
            checks.require(formula, condition.text)
        inputs = [values[node] for node in self._program.placeholders]
        tensors = [value for value in inputs if isinstance(value, ir.Value)]
        # The checks run as long as one input waits for them. A node for each of a cache's would slow every token.
        many = {places[label][0] for labels in alike.values() for label in labels}
        others = [value for value in tensors if value not in many]
        checks.put_before(graph, others if any(checks.is_read(value) for value in others) else tensors)
        return listed

    def _many_alike(self, places: Mapping[str, tuple[ir.Value, int | None]]) -> dict[Formula, list[str]]:
        """The sizes that many axes are tied to, each with those axes."""
        tied = collections.defaultdict(list)
        for label, size in self._variables.ties().items():
            if places[label][1] is not None:
                tied[size].append(label)
        return {size: labels for size, labels in tied.items() if len(labels) > MOST_CHECKED_APART}

    def _check_data(self, graph: ir.Graph, values: Values) -> list[Condition]:
        checks = Checks({})
        texts = gathering.on_data(self._program, self._variables)
        for node, text in texts.items():
            checks.require_value(values[node.all_input_nodes[0]], text)
        checks.put_last(graph)
        return [Condition(text) for text in texts.values()]


def _is_nan(variable: str) -> Formula:
    return formulas.Operation("ne", (variable, variable))
