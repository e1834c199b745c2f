"""The recipe's `metric`: the user's own score of the source and of the file, and the gate max_metric_drop."""

import importlib
import math
import re
from collections.abc import Callable
from typing import Any

import numpy
import torch

from freezecli.base.errors import FreezeError, UsageError, VerificationError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean
from freezecli.base.user_modules import running_recipe_code
from freezecli.core.findings import Finding
from freezecli.core.model import Runner, Sample
from freezecli.jobs.checks.staged import Staged
from freezecli.recipe.schema import Recipe
from freezecli.report.data import OwnMetric, Report
from freezecli.verify.calling import repeatable

Metric = Callable[[Callable[..., Any]], Any]
HINT = "Name it as package.module:function, with the module beside the recipe. It takes a model and returns a score."


def load_metric(recipe: Recipe) -> Metric:
    module_name, _, name = str(recipe.metric).partition(":")
    try:
        with running_recipe_code(recipe.folder):
            module = importlib.import_module(module_name.removesuffix(".py"))
    except Exception as error:  # whatever the user's module raises
        raise UsageError(f"cannot import '{module_name}' for the metric: {cause_of(error)}", HINT) from error
    function: Metric | None = getattr(module, name, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value)]
        raise UsageError(f"'{module_name}' has no function '{name}'", did_you_mean(name, known) + HINT)
    return function


def check_own_metric(staged: Staged) -> Finding | None:
    job = staged.job
    method = job.methods[0]
    names = [argument.name for argument in job.source.signature(method) or []]
    complete = job.source.hints(method).complete or dict

    def open_source() -> Scored:
        return Scored(job.source.reference(), method, names, lambda given: staged.for_source(complete(given)))

    def open_file() -> Scored:
        job.reclaim_memory()
        return Scored(staged.open(), method, names, complete)

    return judge_by_metric(job.recipe, staged.report, open_source, open_file)


def judge_by_metric(
    recipe: Recipe, report: Report, open_source: Callable[[], "Scored"], open_file: Callable[[], "Scored"]
) -> Finding | None:
    """Only the gate makes a finding of it."""
    metric = load_metric(recipe)
    source = _score(metric, open_source(), recipe, "the source")
    output = _score(metric, open_file(), recipe, "the file")
    if not math.isfinite(source):
        raise UsageError(f"the metric {recipe.metric} gives {source} for the source", "It must return a number.")
    if not math.isfinite(output):
        return _failure(f"the metric {recipe.metric} gives {output} for the file")
    report.metric = OwnMetric(str(recipe.metric), source, output)
    limit = recipe.gates.max_metric_drop
    if limit is None:
        return None
    drop = source - output
    if drop <= limit or math.isclose(drop, limit):
        return Finding.passed()
    scores = f"{recipe.metric} falls from {source:.6g} to {output:.6g}"
    return _failure(f"gate max_metric_drop failed: {scores}, and the limit is {limit:g}")


def _failure(message: str) -> Finding:
    return Finding.failed(VerificationError(message, "Tighten max_error or max_kl, so that more layers stay wide."))


def _score(metric: Metric, model: "Scored", recipe: Recipe, whose: str) -> float:
    """Seeded, so that a metric which draws its examples draws the same for both."""
    try:
        with running_recipe_code(recipe.folder), repeatable(0):
            return float(metric(model))
    except Exception as error:  # whatever the user's function raises
        if is_out_of_memory(error) or isinstance(error, FreezeError):
            raise
        message = f"the metric {recipe.metric} fails on {whose}: {type(error).__name__}: {cause_of(error)}"
        raise UsageError(message, HINT) from error


class _Outputs(dict[str, Any]):
    """Results by name, also as attributes, as transformers has them."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the model has no output '{name}', but {', '.join(self)}")
        return self[name]


class Scored:
    """The source or the file, called in one way: with tensors or arrays, by position or by name."""

    def __init__(self, runner: Runner, method: str, names: list[str], prepare: Callable[[Sample], Sample]) -> None:
        """`names` are those of the inputs, in order."""
        self._method = method
        self._names = names
        self._runner = runner
        self._prepare = prepare

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) > len(self._names):
            raise TypeError(f"the model takes {len(self._names)} inputs, and was given {len(args)}")
        sample = {}
        for name, value in (dict(zip(self._names, args, strict=False)) | kwargs).items():
            sample[name] = torch.tensor(value) if isinstance(value, numpy.ndarray) else value
        values = self._runner.call(self._method, self._prepare(sample)).values
        if list(values) == ["output"]:
            return values["output"]
        if all(re.fullmatch(r"output_\d+", name) for name in values):
            return tuple(values.values())
        return _Outputs(values)

    def eval(self) -> "Scored":
        """Evaluation code tends to call this."""
        return self
