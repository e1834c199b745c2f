"""Run two files on the same inputs. Their arguments are paired by name, and else by position."""

from collections.abc import Mapping, Sequence

import torch

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.core.model import Argument, Inputs, Results, Sample, Source
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Difference
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs, why_no_inputs
from freezecli.verify.inputs.samples import Trial, belongs_to, describe
from freezecli.verify.plan import plan_calls
from freezecli.verify.probes.explore import Scope
from freezecli.verify.scouting import can_scout
from freezecli.verify.verifier import Verifier

# The formats that say most about their inputs come first.
BEST_INFORMED = (Format.EXPORTED, Format.ONNX, Format.TORCHSCRIPT)


def compare_outputs(a: Source, b: Source, recipe: Recipe, difference: Difference, inputs: Inputs | None = None) -> None:
    """Verify `b` against `a`, or the other way if only `b` is a torch file, which can tell whether it is random."""
    outcome, sides = difference.outputs, [difference.a, difference.b]
    if a.format is Format.ONNX and b.format is not Format.ONNX:
        a, b, sides = b, a, sides[::-1]
    if lacking := [str(each.path) for each in (a, b) if each.signature("forward") is None]:
        outcome.reason = f"{lacking[0]} has no `forward` method"
        return
    if inputs is None or not all(_accepts(each, inputs) for each in (a, b)):
        inputs = _inputs_for_both(a, b, recipe)
    if inputs is None:
        outcome.reason = f"{why_no_inputs(a, Trial.of(a, ['forward']))}. {flags_to_add(a.signature('forward') or [])}"
        return
    plan = plan_calls(inputs, {"forward": []}, ())
    scope = Scope(
        accepts_size=Trial(_Paired(b), {"forward": []}).accepts,
        is_for_half_precision=recipe.dtype not in (None, "float32"),
        tries_empty_axes=can_scout(),
    )
    verifier = Verifier(lambda: _Paired(a, is_reference=True), plan, (a.format, b.format), scope, same_form=False)
    del scope  # it holds a load of `b`
    precision = getattr(torch, recipe.dtype) if recipe.dtype else None
    evidence = verifier.check(lambda: _Paired(b), Tolerance(recipe.rtol, recipe.atol, precision))
    sides[0].results = describe(verifier.first_results.values, {})
    sides[1].results = describe(evidence.first_results.values if evidence.first_results else {}, {})
    difference.outputs = verifier.conclude(evidence, recipe.dtype)
    difference.warnings += [*evidence.warnings, *verifier.limits(evidence)]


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


class _Paired:
    """Runs a file on samples that may have the other file's names."""

    def __init__(self, source: Source, *, is_reference: bool = False) -> None:
        self._runner = source.reference() if is_reference else source.runner()
        self._arguments = source.signature("forward") or []

    def call(self, method: str, sample: Sample) -> Results:
        return self._runner.call(method, with_own_names(sample, self._arguments))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {}


def with_own_names(sample: Sample, arguments: Sequence[Argument]) -> Sample:
    names = {name: _own_name(name, arguments) for name in sample}
    unfed = (each.name for each in arguments if not any(belongs_to(own or "", each) for own in names.values()))
    return {names[name] or next(unfed, name): value for name, value in sample.items()}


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
