"""A quantized file, and one that preprocesses, has nodes that the verified one lacks. So each runtime gets it too."""

import functools
from collections.abc import Callable

from freezecli.base.errors import VerificationError
from freezecli.core.findings import Finding
from freezecli.jobs.checks.porting import Port
from freezecli.jobs.checks.staged import Staged
from freezecli.jobs.porting.files import feeds_for, graph_in
from freezecli.jobs.porting.mending import Mender
from freezecli.jobs.porting.trials import trials_in
from freezecli.jobs.verifying import tolerance_for
from freezecli.verify.compare import Tolerance


def check_quantized_in_runtimes(staged: Staged) -> Finding:
    return _in_each_runtime(staged, _check_quantized)


def check_preprocessing_in_runtimes(staged: Staged) -> Finding:
    # Two runtimes may round a quantized value to different steps, and then differ by far more than a tolerance.
    is_compared = not (staged.job.quantizes or staged.report.verification.random_outputs)
    tolerance = tolerance_for(staged.job) if is_compared else None
    return _in_each_runtime(staged, functools.partial(_check_first_input, tolerance=tolerance))


def _in_each_runtime(staged: Staged, check: Callable[[Port], VerificationError | None]) -> Finding:
    with trials_in(staged.job.recipe.further_runtimes, staged.context.scratch) as all_trials:
        mender = Mender(all_trials, staged.context.safeguards)
        ports = [Port(staged, trials, mender) for trials in all_trials]
        errors = [port.settled(functools.partial(check, port)) for port in ports]
    if mender.needs:
        return Finding.needs(mender.needs)
    error = next(filter(None, errors), None)
    return Finding.failed(error) if error else Finding.passed()


def _check_quantized(port: Port) -> VerificationError | None:
    error = _check_first_input(port, None)
    split = port.staged.split
    if error or not _is_run(port) or split is None or not split.held_out:
        return error
    return port.hold_to_gates(split.held_out)


def _check_first_input(port: Port, tolerance: Tolerance | None) -> VerificationError | None:
    """Against the same file in onnxruntime. Without a tolerance, it only has to run."""
    if error := port.hold_to_objections():
        return error
    if not _is_run(port):
        return None
    staged = port.staged
    assert staged.context.inputs is not None
    sample = staged.context.inputs.samples[0]
    written = staged.written
    feeds = feeds_for(port.trials, written.path, written.renames, sample)
    failure = port.trials.failure(graph_in(written.path), feeds, tolerance)
    if failure is None:
        return None
    if fault := port.mend(sample, tolerance):
        return port.blame(fault)
    message = f"{port.trials.name} {failure.symptom} the file: {failure.detail}"
    return VerificationError(message, "It runs the file without --quantize and --preprocess. Choose other settings.")


def _is_run(port: Port) -> bool:
    return port.trials.can_run and port.staged.job.recipe.verify
