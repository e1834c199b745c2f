"""Make a step of a pass: find its function, run it, and record what it changed."""

import contextlib
import functools
import importlib
import inspect
import time
from collections.abc import Callable
from typing import Any

from freezecli.base.errors import FreezeError, UsageError, VerificationError, cause_of
from freezecli.base.names import did_you_mean
from freezecli.base.user_modules import running_recipe_code
from freezecli.core.steps import Context, Draft, LoadedPass, Step
from freezecli.passes.spilling import spilling_to
from freezecli.recipe.pass_table import PASSES, Level
from freezecli.recipe.schema import PassStep
from freezecli.report.data import PassRecord

GRAPHS = {Level.TORCHSCRIPT: "a TorchScript graph", Level.PROGRAM: "an FX graph", Level.ONNX: "an ONNX graph"}
WHERE_THEY_RUN = {
    Level.TORCHSCRIPT: "only `freeze` of a TorchScript file has one",
    Level.PROGRAM: "`freezecli convert` gives a TorchScript file one",
    Level.ONNX: "only `export-onnx` has one",
}


def pass_step(wanted: PassStep) -> Step:
    return Step(wanted.name, f"pass '{wanted.name}'", functools.partial(_run, wanted), is_pass=True)


def _run(wanted: PassStep, draft: Draft, context: Context) -> Draft:
    if draft.level not in wanted.levels:
        [level] = wanted.levels
        reason = f"takes {GRAPHS[level]}, which this job does not have"
        context.report.passes.append(PassRecord(wanted.name, 0, 0.0, skipped=reason))
        context.report.warn(f"pass '{wanted.name}' was not run: it {reason}; {WHERE_THEY_RUN[level]}")
        return draft
    with running_recipe_code(context.recipe.folder) if wanted.is_custom else contextlib.nullcontext():
        loaded = _load_custom(wanted) if wanted.is_custom else _load_built_in(wanted, draft.level)
        started = time.perf_counter()
        with spilling_to(context.scratch):
            changed = _apply(loaded, draft)
    context.report.passes.append(PassRecord(wanted.name, changed, round(time.perf_counter() - started, 4)))
    return draft


def _apply(loaded: LoadedPass, draft: Draft) -> int:
    try:
        return draft.apply(loaded)
    except FreezeError:
        raise
    except Exception as error:  # whatever a pass raises, which may be the user's own
        failure = UsageError if loaded.is_custom else VerificationError
        raise failure(
            f"pass '{loaded.name}' raised {type(error).__name__}: {cause_of(error)}",
            "Leave it out of the recipe's `passes`, or run again with --debug to see where.",
        ) from error


def _load_built_in(wanted: PassStep, level: Level) -> LoadedPass:
    row = PASSES[wanted.name]
    function = getattr(importlib.import_module(f"freezecli.{row.modules[level]}"), row.name)
    options = dict(row.options.model_validate(wanted.options))
    return LoadedPass(row.name, functools.partial(function, **options), takes_editor=row.takes_editor)


def _load_custom(wanted: PassStep) -> LoadedPass:
    module_name, _, function_name = wanted.name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:  # whatever the user's module raises
        raise UsageError(
            f"cannot import '{module_name}' for pass '{wanted.name}': {cause_of(error)}",
            "Put the module beside the recipe, or install its package.",
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        public = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        hint = did_you_mean(function_name, public) + "Name a pass as package.module:function."
        raise UsageError(f"'{module_name}' has no function '{function_name}'", hint)
    _check_options(wanted, function)
    return LoadedPass(wanted.name, functools.partial(function, **wanted.options), is_custom=True)


def _check_options(wanted: PassStep, function: Callable[..., Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(None, **wanted.options)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        nearest = "".join(did_you_mean(option, known) for option in wanted.options if option not in known)
        hint = f"{nearest}Its options: {', '.join(known) or 'none'}."
        raise UsageError(f"pass '{wanted.name}' cannot take these options: {error}", hint) from error
