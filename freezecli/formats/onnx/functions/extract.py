"""Replace the calls of selected modules by calls of functions, the innermost first."""

import collections
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from freezecli.base import limits
from freezecli.base.errors import UnsupportedError, VerificationError
from freezecli.base.names import listing, unused
from freezecli.formats.onnx.copying import with_nested
from freezecli.formats.onnx.functions.bodies import Body, difference
from freezecli.formats.onnx.functions.definition import Definition
from freezecli.formats.onnx.functions.scopes import Call, assign_scopes, innermost_calls
from freezecli.formats.onnx.functions.selection import Family, Selection
from freezecli.formats.onnx.functions.unify import variants
from freezecli.report.data import FunctionRecord


def extract_functions(
    model: ir.Model, selection: Selection, own_values: Mapping[str, Mapping[str, ir.Attr]], warn: Callable[[str], None]
) -> list[FunctionRecord]:
    """Turn the selected modules' calls into functions. `own_values` has the attributes to attach, by module path."""
    extractor = _Extractor(model, own_values)
    assign_scopes(model.graph, selection)
    if max((len(node.meta["calls"]) for node in model.graph), default=0) > limits.FUNCTION_NESTING:
        message = f"the selected modules are nested more than {limits.FUNCTION_NESTING} deep, which ONNX does not allow"
        raise UnsupportedError(message, "Select fewer of them, by path.")
    while calls := innermost_calls(model.graph):
        families: dict[Family, list[Call]] = collections.defaultdict(list)
        for call in calls:
            families[selection.families[call.module.path]].append(call)
        extractor.run_round(families)
    _report_omissions(extractor.records, selection, warn)
    _check_limits(extractor.records, selection)
    return extractor.records


class _Extractor:
    def __init__(self, model: ir.Model, own_values: Mapping[str, Mapping[str, ir.Attr]]) -> None:
        self.records: list[FunctionRecord] = []
        self._model = model
        self._own_values = own_values
        self._first: dict[Family, Body] = {}

    def run_round(self, families: Mapping[Family, Sequence[Call]]) -> None:
        # All calls are compared before any is replaced, since one call's inputs are another's results.
        definitions = [
            (family, Definition(group, self._own_values))
            for family, calls in families.items()
            for group in variants(calls)
        ]
        functions = {definition: self._define(family, definition) for family, definition in definitions}
        replacements: dict[ir.Value, ir.Value] = {}
        for definition, function in functions.items():
            for row in range(len(definition.bodies)):
                replacements |= definition.call_node(row, function)
        for old, new in replacements.items():
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        for body in (body for definition in functions for body in definition.bodies):
            for node in with_nested(body.nodes):
                for index in range(len(node.inputs)):
                    node.replace_input_with(index, None)
            body.call.graph.remove(body.nodes)
        self._model.graph.sort()

    def _define(self, family: Family, definition: Definition) -> ir.Function:
        bodies = definition.bodies
        name = unused(family.name, [function.name for function in self._model.functions.values()])
        self._model.opset_imports.setdefault(family.domain, 1)
        function = definition.function(family.domain, name, self._model.opset_imports)
        self._model.functions[function.identifier()] = function
        first = self._first.setdefault(family, bodies[0])
        reason = None if first is bodies[0] else difference(first, bodies[0])
        modules = list(dict.fromkeys(body.call.module.path for body in bodies))
        self.records.append(FunctionRecord(name, family.domain, len(bodies), modules, reason))
        return function


def _report_omissions(records: Sequence[FunctionRecord], selection: Selection, warn: Callable[[str], None]) -> None:
    called = {path for record in records for path in record.modules}
    idle: dict[str, list[str]] = collections.defaultdict(list)
    for path, family in selection.families.items():
        if path not in called:
            idle[family.name].append(path)
    for name, paths in idle.items():
        warn(f"no call of {name} for {listing(paths, 3)}: nothing computed there reaches an output")
    for selector in selection.unknown:
        warn(f"no call of {selector}: the file records no operator inside such a module")
    for record in records:
        if onnx.defs.has(record.name):
            warn(f"{record.name} is also a standard operator; if a consumer confuses them, set `name` in a recipe")


def _check_limits(records: Sequence[FunctionRecord], selection: Selection) -> None:
    for rule in {id(rule): rule for rules in selection.rules.values() for rule in rules}.values():
        own = [record for record in records if any(rule in selection.rules[path] for path in record.modules)]
        if rule.max_definitions is not None and len(own) > rule.max_definitions:
            varying = [record for record in own if record.variant_reason]
            reasons = [f"{each.name} ({listing(each.modules, 2)}): {each.variant_reason}" for each in varying]
            raise VerificationError(
                f"'{rule.module}' needs {len(own)} definitions, and max_definitions is {rule.max_definitions}",
                "\n".join([*reasons, "Select only the modules that are alike, or raise the limit."]),
            )
