"""Give a captured program the conditions that it needs, in place of all the guards that torch took."""

from collections.abc import Collection

from torch.export import ExportedProgram

from freezecli.base.installed import is_installed
from freezecli.formats.exported import _torch as fakes
from freezecli.formats.exported.conditions import formulas, gathering, guard_text
from freezecli.formats.exported.conditions.assumptions import needed_guards
from freezecli.formats.exported.conditions.formulas import Formula, Operation, apply
from freezecli.formats.exported.conditions.variables import Variables
from freezecli.formats.exported.program import Program, unlift
from freezecli.formats.python.recording import _torch
from freezecli.formats.python.recording.decisions import Asker, Decision


def branches_on_sizes(exported: ExportedProgram, decisions: Collection[Decision]) -> bool:
    """Whether the model has a way for other sizes that the program lacks.

    Libraries often have a shortcut for a size of 1, with the same results, so that does not count.
    """
    branches = [decision for decision in decisions if decision.asker is Asker.BRANCH]
    if not branches:
        return False
    variables = gathering.variables_of(_as_program(exported), {})
    for decision in branches:
        formula = variables.formula(decision.relation)
        if formula is None or _can_be_false(formula, variables):
            return True
        if not is_installed(decision.file) and variables.counterexamples(formula):
            return True
    return False


def settle_conditions(exported: ExportedProgram, decisions: Collection[Decision], *, for_onnx: bool) -> None:
    """What the model's own code decided always holds. What torch did is put to the test."""
    if not fakes.has_free_sizes(exported.graph):
        return
    mode = fakes.fake_mode_of(exported.graph)
    if not fakes.has_guards(mode):
        return
    program = _as_program(exported)
    variables = gathering.variables_of(program, {})
    models_own: list[Formula] = []
    guards = [fakes.Guard(relation, is_from_translation=False) for relation in _torch.guards_in(mode)]
    for decision in decisions:
        formula = variables.formula(decision.relation)
        if formula is None and decision.asker is not Asker.TORCH:
            return  # only torch's own guards can say it
        if formula is None or not _can_be_false(formula, variables):
            continue
        if decision.asker is Asker.TORCH:
            guards.append(fakes.Guard(decision.relation, is_from_translation=True))
        else:
            models_own.append(formula)
    ties = [apply("eq", label, size) for label, size in variables.ties().items() if not isinstance(size, int)]
    found = gathering.without_implied(models_own, variables)
    found += needed_guards(program.module, variables, guards, found, for_onnx=for_onnx)
    sizes = [fakes.expression_of(variable.size) for variable in variables.by_name.values()]
    _torch.set_conditions(exported, guard_text.write_guards([*ties, *found], program, variables), sizes)


def _can_be_false(formula: Formula, variables: Variables) -> bool:
    """But for a size of 1, which torch records as any other, and which verification therefore always tries."""
    if not isinstance(formula, Operation):
        return False
    if any(isinstance(part, int) and abs(part) > gathering.LARGEST_SEARCHED for part in formulas.parts(formula)):
        return True
    labels = formulas.variables(formula)
    for point in variables.counterexamples(formula):
        if all(point[label] >= gathering.LEAST_RECORDED_SIZE for label in labels):
            return True
    return False


def _as_program(exported: ExportedProgram) -> Program:
    """As much of one as finding conditions needs."""
    signature = exported.module_call_graph[0].signature
    assert signature is not None
    module = unlift(exported)
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    return Program(module, names, [], signature.in_spec, signature.out_spec, signature.forward_arg_names, None, {})
