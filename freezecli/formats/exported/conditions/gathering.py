"""What a program asks of its inputs, and the sizes at which it changes course."""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import sympy
import torch
from torch import fx

from freezecli.core.model import FreeAxes
from freezecli.core.steps import Condition
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas, guard_text
from freezecli.formats.exported.conditions.assumptions import new_counterexamples
from freezecli.formats.exported.conditions.formulas import Formula, Inexpressible, Operation, apply
from freezecli.formats.exported.conditions.input_types import checks_of
from freezecli.formats.exported.conditions.replay import size_test
from freezecli.formats.exported.conditions.settled import reads_data
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.conditions.wording import worded
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    bodies_of,
    graph_modules,
    operator_name,
    place_of,
)
from freezecli.formats.exported.program import Program
from freezecli.verify.inputs.samples import dtype_name

# torch records as if no size were below this, and then accepts 0 and 1. A lower bound that only says so is not checked.
LEAST_RECORDED_SIZE = 2
# The search for counterexamples is trusted to be complete only for formulas with constants up to this.
LARGEST_SEARCHED = 64
# A slice that ends here or later is open.
OPEN_END = 2**31 - 1
BOUNDS: dict[Any, str] = {
    operator.eq: "",
    operator.ne: "not ",
    operator.ge: "at least ",
    operator.le: "at most ",
    operator.gt: "above ",
    operator.lt: "below ",
}


def variables_of(program: Program, free_axes: FreeAxes) -> Variables:
    return Variables(dict(zip(program.input_names, program.placeholders, strict=True)), free_axes)


def listed(program: Program, free_axes: FreeAxes) -> list[Condition]:
    """The conditions that a program checks once it is saved."""
    variables, unread = variables_of(program, free_axes), list[str]()
    on_sizes = [as_condition(each, variables) for each in on_sizes_of(program, variables, unread.append)]
    texts = [*_types(program), *fixed_values(program).values(), *unread, *on_data(program, variables).values()]
    # Those of tuned kernels may lie in a branch.
    texts += [_text_of(node) for node in all_calls(program.module) if node.meta.get("custom", {}).get("is_safeguard")]
    return [*on_sizes, *map(Condition, dict.fromkeys(texts))]


def as_condition(formula: Formula, variables: Variables) -> Condition:
    is_on_axes = all(variables.by_name[label].axis is not None for label in formulas.variables(formula))
    return Condition(worded(formula, is_on_axes=is_on_axes), variables.relation(formula))


def on_sizes_of(program: Program, variables: Variables, unread: Callable[[str], None]) -> list[Formula]:
    """Shared and derived axes, ranges, guards, and assertions on sizes. `unread` is told of guards that are not."""
    ties = [apply("eq", label, formula) for label, formula in variables.ties().items()]
    stated = [*_ranges(program, variables), *_guards(program, variables, unread), *asserted(program.module, variables)]
    # Of axes that must agree, the first has the name that users know.
    first_names = {label: tie for label, tie in variables.ties().items() if isinstance(tie, str)}
    return [*ties, *without_implied([formulas.substituted(each, first_names) for each in stated], variables)]


def without_implied(
    conditions: Iterable[Formula], variables: Variables, given: Iterable[Formula] = ()
) -> list[Formula]:
    """Those that reject something new. Equations go first, since they imply the most."""
    known, kept = list(given), list[Formula]()
    operations = [each for each in conditions if isinstance(each, Operation)]
    for condition in sorted(operations, key=lambda each: each.name != "eq"):
        if condition not in known and _may_reject_more(condition, known, variables):
            known.append(condition)
            kept.append(condition)
    return kept


def _may_reject_more(condition: Operation, known: list[Formula], variables: Variables) -> bool:
    if _rejects_empty_axes(condition):
        return True
    if all(abs(part) <= LARGEST_SEARCHED for part in formulas.parts(condition) if isinstance(part, int)):
        return bool(new_counterexamples(condition, known, variables))
    return not variables.proves(condition)


def _rejects_empty_axes(condition: Formula) -> bool:
    """Such as `length > 0`. The search would find nothing against it where recording took the axis to be positive."""
    if not isinstance(condition, Operation):
        return False
    if condition.name == "or":
        return all(map(_rejects_empty_axes, condition.operands))
    return condition.name == "gt" and isinstance(condition.operands[0], str) and condition.operands[1] == 0


def _ranges(program: Program, variables: Variables) -> Iterator[Formula]:
    spans = {str(expression): span for expression, span in program.range_constraints.items()}
    ties = variables.ties()
    for label, variable in variables.by_name.items():
        if (span := spans.pop(str(_torch.recorded_expression(variable.size)), None)) is None:
            continue
        least, most = _torch.bounds_of(span)
        size = ties.get(label, label)
        smallest_sizes = dict.fromkeys(formulas.variables(size), LEAST_RECORDED_SIZE)
        if least is not None and least > formulas.value_at(size, smallest_sizes):
            yield apply("ge", label, least)
        if most is not None:
            yield apply("le", label, most)


def _guards(program: Program, variables: Variables, unread: Callable[[str], None]) -> Iterator[Formula]:
    meanings = guard_text.meanings(program, variables) if program.guards else {}
    for guard in program.guards:
        try:
            yield formulas.parse(guard, meanings.get)
        except Inexpressible:
            if not guard_text.is_about_layout(guard):
                unread(guard)


def _assertions(module: fx.GraphModule) -> list[fx.Node]:
    nodes = (node for node in module.graph.nodes if node.target in _torch.TESTS)
    return [node for node in nodes if isinstance(node.args[0], fx.Node)]


def _test_of(assertion: fx.Node, variables: Variables) -> Formula | None:
    test = assertion.all_input_nodes[0]
    if test.target is torch.ops.aten.scalar_tensor.default and test.all_input_nodes:
        test = test.all_input_nodes[0]  # as a body asserts a number
    value = test.meta["val"]
    if isinstance(value, torch.Tensor) or reads_data(test):
        return None
    return value if isinstance(value, bool) else variables.formula(_torch.recorded_expression(value))


def asserted(module: fx.GraphModule, variables: Variables, *, is_sure_to_run: bool = True) -> list[Formula]:
    """What the graph's assertions say of the inputs' sizes.

    Where data decides whether an assertion runs, it counts only if recording made it and relies on it.
    """
    nodes = [node for node in _assertions(module) if is_sure_to_run or node.meta.get("custom", {}).get("is_assumed")]
    found = [test for node in nodes if (test := _test_of(node, variables)) is not None]
    for kind in (_torch.COND, _torch.WHILE_LOOP):
        for node in module.graph.find_nodes(op="call_function", target=kind):
            test = size_test(node, variables)
            for position, body in enumerate(bodies_of(node)):
                inner = asserted(body, variables, is_sure_to_run=is_sure_to_run and test is not None)
                if test is not None:
                    skipped = test if position else apply("not", test)
                    inner = [apply("or", skipped, each) for each in inner]
                found += inner
    return found


def on_data(program: Program, variables: Variables) -> dict[fx.Node, str]:
    """The assertions that depend on the values in a tensor, each with its text."""
    nodes = [node for node in _assertions(program.module) if _test_of(node, variables) is None]
    counts = _counts(program.module) if nodes else {}
    return {node: _text_of(node) for node in nodes if not (_restates_a_count(node, counts) or _bounds_a_boolean(node))}


def _text_of(assertion: fx.Node) -> str:
    if text := assertion.meta.get("custom", {}).get("condition"):
        return str(text)
    if bound := _bound_in(assertion):
        return f"a number that the data decides in {place_of(assertion)} is {bound}"
    return f"the assertion `{assertion.args[0]}` in {place_of(assertion)} holds"


def _bound_in(assertion: fx.Node) -> str:
    """Such as `at least 1`. torch asserts what it has taken for granted of such a number."""
    test = assertion.all_input_nodes[0]
    if test.target in BOUNDS and type(test.args[1]) is int:
        return f"{BOUNDS[test.target]}{test.args[1]}"
    return ""


def _counts(module: fx.GraphModule) -> dict[Any, Any]:
    """The sizes that count elements, as that of `nonzero` does, each with the number of elements counted."""
    counts: dict[Any, Any] = {}
    for node in module.graph.nodes:
        tensors = [each.meta["val"] for each in node.all_input_nodes if isinstance(each.meta.get("val"), torch.Tensor)]
        results = node.meta.get("val")
        for result in results if isinstance(results, list | tuple) else [results]:
            for size in map(_torch.expression_of, result.shape if isinstance(result, torch.Tensor) else ()):
                if isinstance(size, sympy.Symbol) and size not in counts:
                    counts[size] = _torch.expression_of(tensors[-1].numel()) if tensors else None
    return counts


def _restates_a_count(assertion: fx.Node, counts: dict[Any, Any]) -> bool:
    """torch asserts that a count lies between 0 and the number of elements."""
    value = assertion.all_input_nodes[0].meta["val"]
    test = _torch.recorded_expression(value) if isinstance(value, torch.SymBool) else None
    if not isinstance(test, sympy.Le | sympy.Ge):
        return False
    if test.gts in counts and test.lts == 0:
        return True
    most = counts.get(test.lts)
    return most is not None and bool((test.gts - most).is_nonnegative)


def _bounds_a_boolean(assertion: fx.Node) -> bool:
    """torch also asserts that a boolean which was read from a tensor lies between 0 and 1."""
    test = assertion.all_input_nodes[0]
    if (test.target, test.args[1:]) not in ((operator.ge, (0,)), (operator.le, (1,))):
        return False
    number = test.all_input_nodes[0]
    return number.target is torch.sym_ite and number.args[1:] == (1, 0)


def fixed_values(program: Program) -> dict[fx.Node, str]:
    """The inputs that may have only one value, each with its text."""
    inputs = zip(program.input_names, program.placeholders, strict=True)
    values = ((name, node, node.meta["val"]) for name, node in inputs)
    return {node: f"{name} == {value!r}" for name, node, value in values if isinstance(value, int | float | str)}


def _types(program: Program) -> Iterator[str]:
    paths = guard_text.input_paths(program) if program.guards else {}
    for name, node in zip(program.input_names, program.placeholders, strict=True):
        if not isinstance(value := node.meta["val"], torch.Tensor):
            continue
        if checks_of(node, "dtype"):
            yield f"{name}.dtype == {dtype_name(value.dtype)}"
        if checks_of(node, "size") or f"{paths.get(node)}.dim() == {value.dim()}" in program.guards:
            yield f"{name}.dim() == {value.dim()}"
    inputs = set(program.placeholders)
    for owner in graph_modules(program.module):
        for node in owner.graph.nodes:
            if node not in inputs and (checks := checks_of(node, "dtype")):
                dtype = dtype_name(node.meta["val"].dtype)
                yield f"the inputs' dtypes make `{node.name}` in {place_of(checks[0])} {dtype}"


def turning_points(module: fx.GraphModule, variables: Variables) -> list[sympy.Basic]:
    if not variables.by_name:
        return []
    tests = dict.fromkeys(test for node in all_calls(module) for test in _tests_in(node, variables))
    relations = (variables.relation(test) for test in tests if _goes_both_ways(test, variables))
    return list(dict.fromkeys(relation for relation in relations if relation is not None))


def _goes_both_ways(test: Formula, variables: Variables) -> bool:
    return isinstance(test, Operation) and all(map(variables.counterexamples, (test, apply("not", test))))


def _tests_in(node: fx.Node, variables: Variables) -> Iterator[Formula]:
    if (test := size_test(node, variables)) is not None:
        yield test
    if isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat):
        for part in formulas.parts(variables.formula_of(node.meta["val"]) or 0):
            if isinstance(part, Operation) and part.name in ("min", "max"):
                yield apply("gt", *part.operands)
    if operator_name(node) == "aten::slice":
        arguments = arguments_of(node)
        size = variables.formula_of(arguments["self"].meta["val"].shape[arguments["dim"]])
        for bound in (arguments["start"], arguments["end"]):
            if size is not None and isinstance(bound, int) and 0 < abs(bound) < OPEN_END:
                yield apply("gt", size, abs(bound))
