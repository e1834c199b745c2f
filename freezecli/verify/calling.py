"""Make planned calls on a model, repeatably."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from freezecli.base._torch import Interceptor, unoptimized
from freezecli.core.model import Runner
from freezecli.core.results import Results
from freezecli.passes.memory import storage_key
from freezecli.verify.full_precision import full_precision
from freezecli.verify.plan import Call, Kind

# Large enough to show at any sensible tolerance, small enough to keep a deep network in its working range.
EDIT_FACTOR = 1.03125


@dataclass(frozen=True)
class Answer:
    results: Results
    drew_random_numbers: bool


def make_call(runner: Runner, call: Call, mode: Interceptor | None = None) -> Answer:
    """Each call has a seed of its own, so that leaving one out does not change what the others draw."""
    is_as_users_run_it = call.kind is Kind.GIVEN and mode is None
    with repeatable(zlib.crc32(call.label.encode())), contextlib.nullcontext() if is_as_users_run_it else unoptimized():
        _edit(runner, call.edits)
        before = _generator_state()
        with mode or contextlib.nullcontext():
            results = runner.call(call.method, call.sample)
        return Answer(results, bool(results.random) or not _generator_state().equal(before))


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeded and in full precision: TF32 alone moves a network's output by more than the tolerance."""
    with full_precision(), torch.random.fork_rng(_gpus_in_use()), torch.no_grad():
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
