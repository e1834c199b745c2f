"""Find which of the guards that torch took while recording a graph the graph really needs.

Most only chose a memory layout or a kernel, or restate what an operator checks anyway. Each guard is therefore broken
on purpose, and the graph replayed at those sizes. The guard is needed if

1. a shape or a number of results then differs from the recorded one; or
2. the graph still runs, and the guard may have settled a value: it is an equation, tests a remainder, or is a
   comparison that a translation made; or
3. an operator raises whose ONNX form would not.
"""

from collections.abc import Iterable, Iterator, Sequence

import sympy
import torch
from torch import fx

from freezecli.base._torch import pytree
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions import formulas
from freezecli.formats.exported.conditions.formulas import Formula, Operation, Point, apply
from freezecli.formats.exported.conditions.replay import Replay
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.graph.nodes import all_calls

TRIALS = 6
# Their ONNX forms cut what does not fit.
LENIENT_IN_ONNX = {"aten::narrow", "aten::narrow_copy", "aten::unfold", "aten::im2col", "aten::split_with_sizes"}


def needed_guards(
    module: fx.GraphModule,
    variables: Variables,
    guards: Sequence[_torch.Guard],
    given: Sequence[Formula],
    *,
    for_onnx: bool,
) -> list[Formula]:
    """Those that the conditions in `given` do not already cover."""
    found = [(variables.formula(guard.relation), guard.is_from_translation) for guard in guards]
    candidates = {formula: is_translated for formula, is_translated in found if isinstance(formula, Operation)}
    if not candidates:
        return []
    replay, needed = Replay(module, variables), list[Formula]()
    strides = _strides_alone(module) if any(guard.name == "eq" for guard in candidates) else set()
    on_layout = {variables.formula(guard.relation) for guard in guards if strides.intersection(guard.relation.args)}
    settling = {guard for guard in candidates if _settles_a_value(guard)} - on_layout
    for guard in sorted(candidates, key=lambda guard: guard not in settling):
        points = _trials(new_counterexamples(guard, [*given, *needed], variables, candidates), list(candidates))
        outcomes = [replay.at(point) for point in points]
        paths = {outcome.path for outcome in outcomes if outcome.kind == "differs"}
        running = [point for point, outcome in zip(points, outcomes, strict=True) if outcome.kind == "agrees"]
        if paths:
            needed.append(_only_on(paths.pop(), guard) if len(paths) == 1 else guard)
        elif (
            (running and guard in settling)
            or (candidates[guard] and guard.name != "ne" and any(1 not in point.values() for point in running))
            or (for_onnx and any(each.operator in LENIENT_IN_ONNX and not each.path for each in outcomes))
        ):
            needed.append(guard)
    return needed


def new_counterexamples(
    formula: Formula, given: Sequence[Formula], variables: Variables, guards: Iterable[Formula] = ()
) -> list[Point]:
    """Sizes that break a formula, and that the given conditions let through. Some also keep `guards`."""
    if formula in given:
        return []
    points = variables.counterexamples(formula)
    points += variables.with_links_kept(points, formula, [*given, *guards])
    allowed = _allowed(points, given) or _allowed(_with_others_moved(points, formula, given, variables), given)
    # The search moves few axes at once, so it may find nothing on an equation between several.
    equations = [formulas.variables(each) for each in given if isinstance(each, Operation) and each.name == "eq"]
    tied = {
        label for labels in equations if len(labels) > 1 and not variables.ties().keys() & labels for label in labels
    }
    return points if not allowed and tied.intersection(formulas.variables(formula)) else allowed


def _allowed(points: Iterable[Point], conditions: Sequence[Formula]) -> list[Point]:
    return [point for point in points if all(formulas.holds(each, point) for each in conditions)]


def _with_others_moved(
    points: list[Point], formula: Formula, given: Sequence[Formula], variables: Variables
) -> Iterator[Point]:
    """A condition such as `a <= b` lets `b` be 1 only if `a` moves too."""
    if not points:
        return
    own, ties = set(formulas.variables(formula)), variables.ties()
    linked = [set(labels) for labels in map(formulas.variables, given) if own.intersection(labels)]
    others = set().union(*linked) - own - ties.keys()
    for point in points if others else ():
        sizes = sorted({max(point[label], 1) for label in own})
        for size in dict.fromkeys([*sizes, 1, 2 * sizes[-1]]):
            moved = {**point, **dict.fromkeys(others, size)}
            yield moved | {label: formulas.value_at(tie, moved) for label, tie in ties.items()}


def _settles_a_value(guard: Operation) -> bool:
    """Unlike `height % (height * width) != 0`, which compares strides."""
    remainders = [part for part in formulas.parts(guard) if isinstance(part, Operation) and part.name == "mod"]
    return guard.name == "eq" or any(isinstance(each.operands[1], int) for each in remainders)


def _strides_alone(module: fx.GraphModule) -> set[sympy.Expr]:
    """The strides in a graph that are no size or number in it. A guard on one only asks whether memory is dense."""
    strides, others = set[sympy.Expr](), set[sympy.Expr]()
    for node in all_calls(module):
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor) and value.layout is torch.strided:
                strides.update(map(_torch.expression_of, value.stride()))
                others.update(map(_torch.expression_of, value.shape))
            elif isinstance(value, torch.SymInt):
                others.add(_torch.expression_of(value))
    return {each for each in strides - others if not isinstance(each, int) and not each.is_Symbol}


def _trials(points: list[Point], guards: list[Operation]) -> list[Point]:
    """A spread of those that break the fewest guards, so that one guard is not blamed for another."""
    broken = [sum(not formulas.holds(guard, point) for guard in guards) for point in points]
    fewest = min(broken, default=0)
    best = [point for point, count in zip(points, broken, strict=True) if count == fewest]
    return [*best[:2], *best[2 :: len(best) // TRIALS + 1], *points[:1], *points[-1:]]


def _only_on(path: tuple[Formula, ...], guard: Formula) -> Formula:
    for test in reversed(path):
        guard = apply("or", apply("not", test), guard)
    return guard
