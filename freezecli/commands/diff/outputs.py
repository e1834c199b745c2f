"""Run two files on the same inputs. Their arguments are paired by name, and else by position."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import torch

from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing
from freezecli.commands.diff.data import Difference
from freezecli.core.model import Argument, Inputs, Results, Runner, Sample, Source
from freezecli.recipe.schema import Recipe
from freezecli.verify.check import all_pass, differences, record_reference
from freezecli.verify.compare import Tolerance
from freezecli.verify.inputs.resolve import flags_to_add, resolve_inputs
from freezecli.verify.inputs.samples import Trial, belongs_to, describe
from freezecli.verify.plan import plan_calls

# The formats that say most about their inputs come first.
BEST_INFORMED = (Format.EXPORTED, Format.ONNX, Format.TORCHSCRIPT)


def compare_outputs(a: Source, b: Source, recipe: Recipe, difference: Difference) -> None:
    """Errors are measured against `a`, unless only `b` is a torch file: then it can be told whether it is random."""
    outcome, sides = difference.outputs, [difference.a, difference.b]
    if a.format is Format.ONNX and b.format is not Format.ONNX:
        a, b, sides = b, a, sides[::-1]
    if lacking := [str(each.path) for each in (a, b) if each.signature("forward") is None]:
        outcome.reason = f"{lacking[0]} has no `forward` method"
        return
    inputs = _inputs_for_both(a, b, recipe)
    if inputs is None:
        outcome.reason = f"there are no inputs. {flags_to_add(a.signature('forward') or [])}"
        return
    first, second = _paired(a), _paired(b)
    trial = Trial(_Both(first.runner(), second.runner()), {"forward": []})
    plan = plan_calls(inputs, trial, ())
    del trial
    shares_generator = Format.ONNX not in (a.format, b.format)
    reference = record_reference(first, plan.calls, shares_generator=shares_generator)  # type: ignore[arg-type]
    candidate = _Watched(second.runner(), list(reference.results[0]))
    precision = getattr(torch, recipe.dtype) if recipe.dtype else None
    outcome.outputs = differences(candidate, reference, Tolerance(recipe.rtol, recipe.atol, precision))
    sides[0].results, sides[1].results = describe(reference.results[0], {}), describe(candidate.first or {}, {})
    outcome.inputs_from, outcome.inputs = inputs.origin, describe(inputs.samples[0], inputs.free_axes)
    outcome.calls, outcome.second_sizes, outcome.dtype = len(plan.calls), plan.second_sizes, recipe.dtype
    if worst := outcome.worst:
        outcome.status = "passed" if all_pass(outcome.outputs) else "failed"
        outcome.tolerance = {"rtol": worst.rtol, "atol": worst.atol}
    else:
        outcome.reason = "the model is random by design" if reference.unchecked else "the model returns nothing"
    if plan.rigid_axes and outcome.status == "passed":
        difference.warnings.append(f"compared at one size only of {listing(plan.rigid_axes)}: a file takes no other")
    if reference.unchecked:
        difference.warnings.append(
            f"random, so compared in shape and dtype only: {listing(sorted(reference.unchecked))}"
        )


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
        if inputs and all(map(Trial(_paired(other).runner(), {"forward": []}).accepts, inputs.samples)):
            return inputs
        found += [inputs] if inputs and source is a else []
    if errors and not found:
        raise errors[0]
    return found[0] if found else None


@dataclasses.dataclass
class _Paired:
    """A source whose runners take samples under the other file's names too."""

    path: object
    runner: Callable[[], Runner]


def _paired(source: Source) -> _Paired:
    return _Paired(source.path, lambda: _Renaming(source.runner(), source.signature("forward") or []))


class _Renaming:
    def __init__(self, runner: Runner, arguments: Sequence[Argument]) -> None:
        self._runner = runner
        self._arguments = arguments

    def call(self, method: str, sample: Sample) -> Results:
        names = {name: self._own_name(name) for name in sample}
        unfed = (
            each.name for each in self._arguments if not any(belongs_to(own or "", each) for own in names.values())
        )
        return self._runner.call(method, {names[name] or next(unfed, name): value for name, value in sample.items()})

    def _own_name(self, name: str) -> str | None:
        """TorchScript's `state.0` is `state_0` in an exported program."""
        for argument in self._arguments:
            if belongs_to(name, argument):
                return name
            if name.replace(".", "_") == argument.name.replace(".", "_"):
                return argument.name
            if argument.kind == "nested" and name.startswith(argument.name + "_"):
                return f"{argument.name}.{name[len(argument.name) + 1 :]}"
        return None

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {}


class _Both:
    """Accepts what both accept."""

    def __init__(self, *runners: Runner) -> None:
        self._runners = runners

    def call(self, method: str, sample: Sample) -> Results:
        return [runner.call(method, sample) for runner in self._runners][-1]

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {}


class _Watched(_Both):
    """Keeps its first results. Results that have the expected names are put in the expected order."""

    def __init__(self, runner: Runner, names: list[str]) -> None:
        super().__init__(runner)
        self.first: Results | None = None
        self._names = names

    def call(self, method: str, sample: Sample) -> Results:
        results = super().call(method, sample)
        self.first = self.first or results
        return {name: results[name] for name in self._names} if set(results) == set(self._names) else results
