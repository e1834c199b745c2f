"""After a failed verification, replay the job to find the step and the module that first went wrong."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from freezecli.core.model import Draft, Observation
from freezecli.passes.runner import run_pass
from freezecli.recipe.schema import PassStep
from freezecli.report.data import Blame
from freezecli.verify.check import Reference, differences, repeatable
from freezecli.verify.compare import Tolerance, compare
from freezecli.verify.plan import Call


def blame_pipeline(
    draft: Draft, first_step: str, steps: Sequence[PassStep], folder: Path, reference: Reference, tolerance: Tolerance
) -> Blame | None:
    """Run the passes on a new draft. None if it still matches the source after the last."""
    if _failing_call(draft, reference, tolerance):
        return Blame(first_step)
    for step in steps:
        before = {call.label: observe(draft, call) for call in _distinct(reference.calls)}
        run_pass(draft, step, folder)
        if call := _failing_call(draft, reference, tolerance):
            call = next(each for each in reference.calls if each.sample is call.sample and each.method == call.method)
            old, new = before[call.label], observe(draft, call)
            overflow = first_overflow(old, new)
            module = first_difference(old, new, tolerance) if overflow is None else overflow
            return Blame(f"pass '{step.name}'", module, overflow=overflow is not None)
    return None


def _distinct(calls: Sequence[Call]) -> list[Call]:
    return list({(call.method, id(call.sample)): call for call in reversed(calls)}.values())


def observe(draft: Draft, call: Call) -> Observation:
    with repeatable(0):
        return draft.observe([(call.method, call.sample)], outputs=True)


def first_difference(before: Observation, after: Observation, tolerance: Tolerance) -> str | None:
    pairs = _module_outputs(before, after)
    return next((path for path, old, new in pairs if compare(path, old, new, tolerance, "").severity > 1), None)


def first_overflow(before: Observation, after: Observation) -> str | None:
    pairs = ((path, old, new) for path, old, new in _module_outputs(before, after) if old.shape == new.shape)
    return next((path for path, old, new in pairs if (old.isfinite() & ~new.isfinite()).any()), None)


def _module_outputs(before: Observation, after: Observation) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A key is the module's path, then `@` and which call it was."""
    for key, old in before.module_outputs.items():
        if (new := after.module_outputs.get(key)) is not None:
            is_recast = old.is_floating_point() and new.is_floating_point()
            yield key.rpartition("@")[0], old, new.to(old.dtype) if is_recast else new


def _failing_call(draft: Draft, reference: Reference, tolerance: Tolerance) -> Call | None:
    labels = {record.call for record in differences(draft.runner(), reference, tolerance) if record.severity > 1}
    return next((call for call in reference.calls if call.label in labels), None)
