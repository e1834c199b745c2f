"""Run two files on the same inputs. Their arguments are paired by name, and else by position."""

import functools
from collections.abc import Sequence

import torch

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.core.model import Argument, Inputs, Results, Runner, Sample, Source
from freezecli.recipe.schema import Recipe
from freezecli.report.data import CheckRecord, Difference, Verification
from freezecli.report.verdict import conclude_comparison
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, why_no_inputs
from freezecli.verify.inputs.samples import Trial, belongs_to, describe
from freezecli.verify.plan import plan_calls
from freezecli.verify.probes.explore import Scope
from freezecli.verify.scouting import can_scout
from freezecli.verify.verifier import EQUIVALENCE, Verifier

# The formats that say most about their inputs come first.
BEST_INFORMED = (Format.EXPORTED, Format.ONNX, Format.TORCHSCRIPT)


def compare_outputs(a: Source, b: Source, recipe: Recipe, difference: Difference, inputs: Inputs | None = None) -> None:
    """Verify `b` against `a`, or the other way if only `b` is a torch file, which can tell whether it is random."""
    sides = [difference.a, difference.b]
    if b.engine.has_torch_kernels and not a.engine.has_torch_kernels:
        a, b = b, a
        sides.reverse()
    for source in (a, b):
        if source.signature("forward") is None:
            difference.outputs = not_compared(f"{source.path} has no `forward` method")
            return
    if inputs is None or not (_accepts(a, inputs) and _accepts(b, inputs)):
        inputs = _inputs_for_both(a, b, recipe)
    if inputs is None:
        reason = why_no_inputs(a, Trial.of(a, ["forward"]))
        difference.outputs = not_compared(f"{reason}. {flags_to_add(a.signature('forward') or [])}")
        return
    plan = plan_calls(inputs, {"forward": []}, ())
    scope = Scope(
        accepts_size=Trial(_Paired(b), {"forward": []}).accepts,
        is_for_half_precision=recipe.dtype not in (None, "float32"),
        tries_empty_axes=can_scout(),
    )
    verifier = Verifier(lambda: _Paired(a, is_reference=True), plan, (a.engine, b.engine), scope, same_form=False)
    del scope  # it holds a load of `b`
    precision = getattr(torch, recipe.dtype) if recipe.dtype else None
    tolerance = Tolerance(recipe.rtol, recipe.atol, precision)
    evidence = verifier.check(lambda: _Paired(b), tolerance)
    sides[0].results = describe(verifier.first_results.values, {})
    if evidence.first_results:
        sides[1].results = describe(evidence.first_results.values, {})
    difference.outputs = verifier.conclude(evidence, recipe.dtype)
    difference.warnings += [*evidence.warnings, *verifier.limits(evidence)]
    if recipe.further_runtimes and evidence.passed:
        from freezecli.jobs.comparing.runtimes import InRuntimes  # only ONNX files need its libraries

        renamed = functools.partial(with_own_names, arguments=b.signature("forward") or [])
        InRuntimes(b, recipe, verifier, tolerance, renamed).compare(difference, evidence.rejected)


def not_compared(reason: str) -> Verification:
    verification = Verification(checks=[CheckRecord(EQUIVALENCE, "not_run", reason)])
    conclude_comparison(verification)
    return verification


def _accepts(source: Source, inputs: Inputs) -> bool:
    return all(map(Trial(_Paired(source), {"forward": []}).accepts, inputs.samples))


def _inputs_for_both(a: Source, b: Source, recipe: Recipe) -> Inputs | None:
    """The first that both accept, or else the first that one does: that the other rejects them is a difference."""
    found: list[Inputs] = []
    errors: list[UsageError] = []
    for source, other in sorted([(a, b), (b, a)], key=lambda pair: BEST_INFORMED.index(pair[0].format)):
        try:
            inputs = resolve_inputs(source, recipe, Trial.of(source, ["forward"]))
        except UsageError as error:
            errors.append(error)
            continue
        if inputs and _accepts(other, inputs):
            return inputs
        if inputs and source is a:
            found.append(inputs)
    if errors and not found:
        raise errors[0]
    return found[0] if found else None


class _Paired(Runner):
    """Runs a file on samples that may have the other file's names."""

    def __init__(self, source: Source, *, is_reference: bool = False) -> None:
        self._runner = source.reference() if is_reference else source.runner()
        self._arguments = source.signature("forward") or []

    def call(self, method: str, sample: Sample) -> Results:
        return self._runner.call(method, with_own_names(sample, self._arguments))


def with_own_names(sample: Sample, arguments: Sequence[Argument]) -> Sample:
    """An input that no argument is named like goes to the next argument that nothing else feeds."""
    own_names = {name: _own_name(name, arguments) for name in sample}
    matched = [name for name in own_names.values() if name]
    unfed = [argument.name for argument in arguments if not any(belongs_to(name, argument) for name in matched)]
    renamed = {}
    for name, value in sample.items():
        own_name = own_names[name]
        if own_name is None and unfed:
            own_name = unfed.pop(0)
        renamed[own_name or name] = value
    return renamed


def _own_name(name: str, arguments: Sequence[Argument]) -> str | None:
    """TorchScript's `state.0` is `state_0` in an exported program."""
    for argument in arguments:
        if belongs_to(name, argument):
            return name
        if name.replace(".", "_") == argument.name.replace(".", "_"):
            return argument.name
        if argument.kind == "nested" and name.startswith(argument.name + "_"):
            return f"{argument.name}.{name[len(argument.name) + 1 :]}"
    return None
