"""After a failed verification, replay the job to find the step and the module that first went wrong."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from freezecli.core.steps import Context, Draft, Observation, Step
from freezecli.report.data import Blame, LayerError
from freezecli.verify.calling import repeatable
from freezecli.verify.compare import Tolerance, compare
from freezecli.verify.plan import Call
from freezecli.verify.verifier import Verifier


def find_blame(
    steps: Sequence[Step], context: Context, verifier: Verifier, failed: Call, tolerance: Tolerance
) -> tuple[Blame, list[LayerError]]:
    """Run the steps one by one, and verify the draft after each. `failed` is the call that the file got wrong."""
    draft: Draft | None = None
    for step in steps:
        before = _observe(draft, failed) if draft else Observation()
        draft = step.run(draft or context.source, context)
        if verifier.check(draft.runner, tolerance, up_to=failed).passed:
            continue
        pairs = list(_module_outputs(before, _observe(draft, failed)))
        overflowing = [path for path, old, new in pairs if _overflows(old, new)]
        differing = [path for path, old, new in pairs if compare(path, old, new, tolerance, "").severity > 1]
        module = next(iter(overflowing or differing), None)
        return Blame(step.label, module, bool(overflowing), step.name, step.is_pass), _errors(pairs)
    return Blame("writing the file", name="write"), []


def errors_in_step(name: str, steps: Sequence[Step], context: Context, call: Call) -> list[LayerError]:
    """How far a lossy step moves each module's result."""
    draft: Draft | None = None
    for step in steps:
        before = _observe(draft, call) if draft and step.name == name else None
        draft = step.run(draft or context.source, context)
        if before is not None:
            return _errors(list(_module_outputs(before, _observe(draft, call))))
    return []


def _errors(pairs: Sequence[tuple[str, Tensor, Tensor]]) -> list[LayerError]:
    """The worst of each module's calls. A result that is no longer finite counts as wholly wrong."""
    worst: dict[str, float] = {}
    for path, old, new in pairs:
        if old.shape == new.shape and old.is_floating_point():
            wanted = old.double().nan_to_num(0, 0, 0)
            error = (new.double() - wanted)[old.isfinite()].norm() / wanted.norm().clamp_min(1e-300)
            worst[path] = max(worst.get(path, 0.0), float(error.nan_to_num(1, 1)))
    errors = []
    largest_so_far = 0.0
    for path, error in worst.items():  # in the order in which they finished
        errors.append(LayerError(path, error, own_error=max(error - largest_so_far, 0.0)))
        largest_so_far = max(largest_so_far, error)
    return errors


def _observe(draft: Draft, call: Call) -> Observation:
    with repeatable(0):
        return draft.observe([(call.method, call.sample)], outputs=True)


def _overflows(old: Tensor, new: Tensor) -> bool:
    return old.shape == new.shape and bool((old.isfinite() & ~new.isfinite()).any())


def _module_outputs(before: Observation, after: Observation) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The path of each module call that both have, with its old and its new result."""
    for key, old in before.module_outputs.items():
        if (new := after.module_outputs.get(key)) is not None:
            is_recast = old.is_floating_point() and new.is_floating_point()
            yield key.rpartition("@")[0], old, new.to(old.dtype) if is_recast else new
