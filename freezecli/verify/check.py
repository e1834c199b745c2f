"""Make the planned calls on the source and on a candidate, and judge the difference."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.core.model import Results, Runner, Source
from freezecli.passes.memory import storage_key
from freezecli.report.data import OutputRecord
from freezecli.verify.compare import Tolerance, compare, mismatch_in_kind
from freezecli.verify.plan import Call

# Large enough to show at any sensible tolerance, small enough to keep a deep network in its working range.
EDIT_FACTOR = 1.03125
OTHER_SEEDS = (1000, 2000)


@dataclass(frozen=True)
class Reference:
    """What the source returned for each call."""

    calls: Sequence[Call]
    results: Sequence[Results]
    is_random: bool
    # Outputs that depend on the seed. Only their shapes and dtypes are compared.
    unchecked: frozenset[str] = frozenset()


def record_reference(source: Source, calls: Sequence[Call], *, shares_generator: bool) -> Reference:
    """`shares_generator`: the candidate draws torch's random numbers, so that one seed gives both the same."""
    try:
        results, draws = zip(*make_calls(source.runner(), calls), strict=True)
        reference = Reference(calls, results, any(draws))
        if shares_generator or not reference.is_random:
            return reference
        unchecked = {
            name
            for seed in OTHER_SEEDS
            for first, (second, _) in zip(results, make_calls(source.runner(), calls, seed), strict=True)
            for name in first
            if compare(name, first[name], second.get(name), Tolerance(0, 0), "").severity
        }
    except Exception as error:
        hint = "The model must accept its inputs several times in a row. Check them, or use --no-verify."
        raise UsageError(f"{source.path} fails during the calls that verify it: {cause_of(error)}", hint) from error
    return dataclasses.replace(reference, unchecked=frozenset(unchecked))


def differences(
    candidate: Runner, reference: Reference, tolerance: Tolerance, warn: Callable[[str], None] = lambda _: None
) -> list[OutputRecord]:
    """The worst difference in each output, up to the first call that fails."""
    worst: dict[str, OutputRecord] = {}
    answers = make_calls(candidate, reference.calls)
    for call, expected in zip(reference.calls, reference.results, strict=True):
        try:
            actual, _ = next(answers)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if call.may_be_refused:
                warn(f"the file rejects {call.label}, which the source accepts: {cause_of(error)}")
                break
            records = [_fault(call.method, f"it raises: {cause_of(error)}", call, tolerance)]
        else:
            records = list(_judge(call, expected, actual, reference, tolerance))
        for record in records:
            known = worst.get(record.name)
            if known is None or record.severity > known.severity:
                worst[record.name] = record
        if not all_pass(list(worst.values())):
            break
    return list(worst.values())


def all_pass(records: Sequence[OutputRecord]) -> bool:
    return all(record.severity <= 1 for record in records)


def _fault(name: str, mismatch: str, call: Call, tolerance: Tolerance) -> OutputRecord:
    return OutputRecord(name, 0.0, 0.0, *tolerance.for_dtype(torch.float32), call.label, mismatch)


def _judge(
    call: Call, expected: Results, actual: Results, reference: Reference, tolerance: Tolerance
) -> Iterator[OutputRecord]:
    if len(actual) != len(expected):
        yield _fault(call.method, f"it has {len(actual)} results, not {len(expected)}", call, tolerance)
        return
    for (name, wanted), found in zip(expected.items(), actual.values(), strict=True):
        label = name if call.method == "forward" else f"{call.method}: {name}"
        if name not in reference.unchecked:
            yield compare(label, wanted, found, tolerance, call.label)
        elif isinstance(wanted, torch.Tensor) and (mismatch := mismatch_in_kind(wanted, found)):
            yield _fault(label, mismatch, call, tolerance)


def make_calls(runner: Runner, calls: Sequence[Call], seed: int = 0) -> Iterator[tuple[Results, bool]]:
    """Each call's results, and whether it drew random numbers."""
    for index, call in enumerate(calls):
        with repeatable(seed + index):
            _edit(runner, call.edits)
            before = _generator_state()
            answer = runner.call(call.method, call.sample), not _generator_state().equal(before)
        yield answer


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeded and in full precision: TF32 alone moves a network's output by more than the tolerance."""
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as restore, torch.random.fork_rng(_gpus_in_use()), torch.no_grad():
        for backend in backends:
            restore.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
            setattr(backend, "allow_tf32", False)  # noqa: B010 (typed as read-only)
        torch.default_generator.manual_seed(seed)
        if _gpus_in_use():
            torch.cuda.manual_seed_all(seed)
        yield


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)


def _generator_state() -> torch.Tensor:
    return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state(gpu) for gpu in _gpus_in_use())])


def _edit(runner: Runner, names: Sequence[str]) -> None:
    tensors = runner.tensors() if names else {}
    for tensor in {storage_key(tensors[name]): tensors[name] for name in names}.values():
        if tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.mul_(EDIT_FACTOR)
