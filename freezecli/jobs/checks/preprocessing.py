"""Hold a file that takes raw pictures to the checked one that it was made from, which is given them normalized."""

from collections.abc import Iterator

import torch

from freezecli.base.errors import VerificationError, cause_of
from freezecli.core.findings import Finding
from freezecli.core.model import Sample
from freezecli.core.raw_pictures import WHITE
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.verifying import tolerance_for
from freezecli.verify.calling import try_call
from freezecli.verify.compare import compare
from freezecli.verify.inputs.samples import at_sizes, generator_for, symbol_sizes
from freezecli.verify.plan import Call
from freezecli.verify.rejection import Rejection

HINT = "Leave out --preprocess, and normalize pictures before the call."


def check_preprocessing(staged: Staged) -> Finding:
    assert staged.normalized is not None
    method = staged.job.methods[0]
    tolerance = tolerance_for(staged.job)
    random_outputs = staged.report.verification.random_outputs
    reference = staged.normalized.open()
    runner = staged.open()
    compared = 0
    for label, sample in _raw_samples(staged):
        try:
            expected = try_call(reference, Call(method, staged.for_source(sample), label)).results
        except Rejection:
            continue
        try:
            found = try_call(runner, Call(method, sample, label)).results
        except Rejection as rejection:
            return _failure(f"the file rejects {label}: {cause_of(rejection.error)}")
        for name, value in expected.values.items():
            if name not in random_outputs and compare(name, value, found.values[name], tolerance, label).severity > 1:
                return _failure(f"with --preprocess, '{name}' differs on {label}")
        compared += 1
    if not compared:
        return Finding.not_run("the model rejects every raw picture that was tried")
    return Finding.passed()


def _raw_samples(staged: Staged) -> Iterator[tuple[str, Sample]]:
    inputs = staged.context.inputs
    assert inputs is not None
    first = inputs.samples[0]
    yield "a raw picture", inputs.samples[-1]
    yield "raw noise", _with_noise(first, staged)
    sizes = symbol_sizes(first, inputs.free_axes)
    # One axis at a time, so that no two can be mistaken for each other.
    for symbol, size in sizes.items():
        larger = at_sizes(first, inputs.free_axes, sizes | {symbol: 2 * size})
        yield f"raw noise at {symbol}={2 * size}", _with_noise(larger, staged)


def _with_noise(sample: Sample, staged: Staged) -> Sample:
    noisy = dict(sample)
    for picture in staged.raw_pictures:
        shape = sample[picture.name].shape
        noise = torch.randint(int(WHITE) + 1, shape, generator=generator_for(picture.name))
        noisy[picture.name] = noise.to(picture.raw_dtype)
    return noisy


def _failure(message: str) -> Finding:
    return Finding.failed(VerificationError(message, HINT))
