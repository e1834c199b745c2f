"""The table of checks, in the order in which they run.

A row names its code by module, so that a job imports only what it needs. The module has a function `check_NAME`,
which takes the `Staged` file and returns a `Finding`, or None if the model gives it nothing to judge.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from freezecli.base.file_formats import Format
from freezecli.jobs.job import Job


class Subject(enum.Enum):
    """Which of a job's files a check is for."""

    UNQUANTIZED = enum.auto()
    QUANTIZED = enum.auto()
    FINAL = enum.auto()  # whichever of them is published


@dataclass(frozen=True)
class Check:
    name: str
    module: str
    subject: Subject
    # For progress and messages.
    label: str
    applies: Callable[[Job], bool] = lambda _: True
    # --no-verify keeps such a check from running.
    is_verification: bool = False
    needs_draft: bool = False


def _knows_its_cache(job: Job) -> bool:
    decoder = job.source.decoder
    return decoder is not None and decoder.cache_error is not None


def _has_further_runtimes(job: Job) -> bool:
    return job.output_format is Format.ONNX and bool(job.recipe.further_runtimes)


def _is_timed(job: Job) -> bool:
    return job.recipe.bench or job.recipe.gates.max_slowdown is not None


CHECKS = (
    Check(
        "operators",
        "operators",
        Subject.UNQUANTIZED,
        "verifying each operator",
        lambda job: job.translates,
        is_verification=True,
        needs_draft=True,
    ),
    Check("cache", "cache", Subject.UNQUANTIZED, "verifying the cache", _knows_its_cache),
    Check("equivalence", "equivalence", Subject.UNQUANTIZED, "verifying", is_verification=True),
    Check(
        "gradients",
        "gradients",
        Subject.UNQUANTIZED,
        "verifying the gradients",
        lambda job: job.recipe.verify and job.runtime.engine.has_torch_kernels,
    ),
    Check(
        "half_precision",
        "lossy_metrics",
        Subject.UNQUANTIZED,
        "measuring the loss",
        lambda job: job.narrows,
        is_verification=True,
    ),
    Check(
        "runtimes",
        "runtimes",
        Subject.UNQUANTIZED,
        "verifying in each runtime",
        _has_further_runtimes,
        needs_draft=True,
    ),
    Check("lossy_probes", "lossy_probes", Subject.QUANTIZED, "probing the quantized file", is_verification=True),
    Check("lossy_metrics", "lossy_metrics", Subject.QUANTIZED, "measuring the quantized file"),
    Check("lossy_speed", "lossy_speed", Subject.QUANTIZED, "timing the quantized file"),
    Check(
        "quantized_in_runtimes",
        "derived_files",
        Subject.QUANTIZED,
        "measuring the quantized file in each runtime",
        _has_further_runtimes,
    ),
    Check(
        "preprocessing",
        "preprocessing",
        Subject.FINAL,
        "verifying the preprocessing",
        lambda job: bool(job.recipe.preprocess),
        is_verification=True,
    ),
    Check(
        "preprocessing_in_runtimes",
        "derived_files",
        Subject.FINAL,
        "verifying the preprocessing in each runtime",
        lambda job: bool(job.recipe.preprocess) and _has_further_runtimes(job),
    ),
    Check(
        "placement",
        "placement",
        Subject.FINAL,
        "looking for nodes that run on the CPU",
        lambda job: job.output_format is Format.ONNX and job.source.device.type == "cuda",
    ),
    Check("own_metric", "own_metric", Subject.FINAL, "running the metric", lambda job: bool(job.recipe.metric)),
    Check("max_size", "gates", Subject.FINAL, "checking the size", lambda job: job.recipe.gates.max_size is not None),
    Check(
        "forbid_operators",
        "gates",
        Subject.FINAL,
        "looking for forbidden operators",
        lambda job: bool(job.recipe.gates.forbid_operators),
    ),
    Check("baseline", "baseline", Subject.FINAL, "comparing with the baseline", lambda job: bool(job.recipe.baseline)),
    Check("speed", "speed", Subject.FINAL, "timing", _is_timed),
    Check(
        "runtime_speed",
        "runtime_speed",
        Subject.FINAL,
        "timing each runtime",
        lambda job: job.recipe.bench and _has_further_runtimes(job),
    ),
    Check(
        "require_verification",
        "gates",
        Subject.FINAL,
        "checking the verdict",
        lambda job: job.recipe.gates.require_verification,
    ),
)
