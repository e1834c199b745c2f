"""Make planned calls on a model, repeatably."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from freezecli.base._torch import Interceptor, unoptimized
from freezecli.core.model import Runner
from freezecli.core.results import Results
from freezecli.passes.memory import storage_key
from freezecli.verify.full_precision import full_precision
from freezecli.verify.plan import Call, Kind
from freezecli.verify.rejection import as_rejection

# Large enough to show at any sensible tolerance, small enough to keep a deep network in its working range.
EDIT_FACTOR = 1.03125


@dataclass(frozen=True)
class Answer:
    results: Results
    drew_random_numbers: bool


def make_call(runner: Runner, call: Call, mode: Interceptor | None = None) -> Answer:
    """Make a call, and let through whatever the model raises."""
    return _make_call(runner, call, mode, around_model=contextlib.nullcontext())


def try_call(runner: Runner, call: Call, mode: Interceptor | None = None) -> Answer:
    """Make a call, and raise Rejection if the model does not take it. Any other error is a fault of ours."""
    return _make_call(runner, call, mode, around_model=as_rejection())


def _make_call(
    runner: Runner, call: Call, mode: Interceptor | None, around_model: AbstractContextManager[None]
) -> Answer:
    # Each call has a seed of its own, so that leaving one out does not change what the others draw.
    seed = zlib.crc32(call.label.encode())
    with repeatable(seed), contextlib.ExitStack() as settings:
        is_as_users_run_it = call.kind is Kind.GIVEN and mode is None
        if not is_as_users_run_it:
            settings.enter_context(unoptimized())
        _edit(runner, call.edits)
        state_before = _generator_state()
        with mode or contextlib.nullcontext(), around_model:
            results = runner.call(call.method, call.sample)
        drew_random_numbers = bool(results.random) or not _generator_state().equal(state_before)
        return Answer(results, drew_random_numbers)


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeded and in full precision: TF32 alone moves a network's output by more than the tolerance."""
    with full_precision(), torch.random.fork_rng(_gpus_in_use()), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        if _gpus_in_use():
            torch.cuda.manual_seed_all(seed)
        yield


def _gpus_in_use() -> range:
    if not torch.cuda.is_initialized():
        return range(0)
    return range(torch.cuda.device_count())


def _generator_state() -> torch.Tensor:
    gpu_states = [torch.cuda.get_rng_state(gpu) for gpu in _gpus_in_use()]
    return torch.cat([torch.get_rng_state(), *gpu_states])


def _edit(runner: Runner, names: Sequence[str]) -> None:
    """Scale the named tensors in place. Those that share memory are scaled once."""
    if not names:
        return
    tensors = runner.tensors()
    by_storage = {storage_key(tensors[name]): tensors[name] for name in names}
    for tensor in by_storage.values():
        if tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.mul_(EDIT_FACTOR)
