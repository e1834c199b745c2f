"""After a failed verification, replay the job to find the step and the module that first went wrong."""

from collections.abc import Callable

from freezecli.model import Draft, Observation
from freezecli.pipeline import run_pass
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Blame
from freezecli.verify.check import Reference, all_pass, differences, repeatable
from freezecli.verify.compare import Tolerance, compare


def blame_pipeline(
    new_draft: Callable[[], Draft], first_step: str, recipe: Recipe, reference: Reference, tolerance: Tolerance
) -> Blame | None:
    """None if the draft still matches the source after the last pass."""
    draft = new_draft()
    if not _matches(draft, reference, tolerance):
        return Blame(first_step)
    for step in recipe.passes:
        before = observe(draft, reference)
        run_pass(draft, step, recipe.folder)
        if not _matches(draft, reference, tolerance):
            return Blame(f"pass '{step.name}'", first_difference(before, observe(draft, reference), tolerance))
    return None


def observe(draft: Draft, reference: Reference) -> Observation:
    with repeatable(0):
        return draft.observe([(call.method, call.sample) for call in reference.calls], outputs=True)


def first_difference(before: Observation, after: Observation, tolerance: Tolerance) -> str | None:
    """The first module whose output differs. Its key is the module's path, then `@` and which call it was."""
    for key, expected in before.module_outputs.items():
        actual = after.module_outputs.get(key)
        if actual is not None and compare(key, expected, actual, tolerance, "").severity > 1:
            return key.rpartition("@")[0]
    return None


def _matches(draft: Draft, reference: Reference, tolerance: Tolerance) -> bool:
    return all_pass(differences(draft.runner(), reference, tolerance))
