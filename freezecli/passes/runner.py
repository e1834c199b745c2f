"""Run a recipe's passes over a draft, check the graph between them, and record what each changed."""

import contextlib
import importlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from freezecli.base.errors import FreezeError, UsageError, VerificationError, cause_of
from freezecli.base.names import did_you_mean
from freezecli.core.model import Draft
from freezecli.recipe.schema import PassStep, Recipe
from freezecli.report.data import PassRecord, Report

NOT_FOR_TORCHSCRIPT = "takes an FX graph, so it does not apply to a TorchScript output"


def run_passes(
    draft: Draft, steps: Sequence[PassStep], recipe: Recipe, report: Report, progress: Callable[[str], None]
) -> None:
    for step in steps:
        progress(f"running pass '{step.name}'")
        record = run_pass(draft, step, recipe.folder)
        report.passes.append(record)
        if record.skipped:
            report.warn(f"pass '{step.name}' was not run: it {record.skipped}; `freezecli convert` the model first")
        elif recipe.checks.when == "each":
            _check(draft, f"after pass '{step.name}'", recipe, report)
    if recipe.checks.when == "end":
        _check(draft, "after the last pass", recipe, report)


def run_pass(draft: Draft, step: PassStep, folder: Path) -> PassRecord:
    with _importable(folder) if ":" in step.name else contextlib.nullcontext():
        custom = _load_custom_pass(step) if ":" in step.name else None
        started = time.perf_counter()
        try:
            changed = draft.apply(step, custom)
        except FreezeError:
            raise
        except Exception as error:
            raise (UsageError if custom else VerificationError)(
                f"pass '{step.name}' raised {type(error).__name__}: {cause_of(error)}",
                "Leave it out of the recipe's `passes`, or run again with --debug to see where.",
            ) from error
    seconds = round(time.perf_counter() - started, 4)
    return PassRecord(step.name, changed or 0, seconds, NOT_FOR_TORCHSCRIPT if changed is None else None)


def check_options(step: PassStep, function: Callable[..., Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(None, **step.options)
    except TypeError as error:
        known = list(signature.parameters)[1:]
        nearest = "".join(did_you_mean(option, known) for option in step.options if option not in known)
        hint = f"{nearest}Its options: {', '.join(known) or 'none'}."
        raise UsageError(f"pass '{step.name}' cannot take these options: {error}", hint) from error


def _check(draft: Draft, moment: str, recipe: Recipe, report: Report) -> None:
    for problem in draft.problems():
        if recipe.checks.on_failure == "error":
            hint = "Mend the pass, or set `checks: {on_failure: warn}` to leave the judgement to verification."
            raise VerificationError(f"a check failed {moment}: {problem}", hint)
        report.warn(f"a check failed {moment}: {problem}")


@contextlib.contextmanager
def _importable(folder: Path) -> Iterator[None]:
    entry = str(folder.resolve())
    sys.path.insert(0, entry)
    # Python takes bytecode as current if the source's size and second agree, which would hide a quick edit.
    wrote_bytecode, sys.dont_write_bytecode = not sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = not wrote_bytecode
        sys.path.remove(entry)


def _load_custom_pass(step: PassStep) -> Callable[..., Any]:
    module_name, _, function_name = step.name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UsageError(
            f"cannot import '{module_name}' for pass '{step.name}': {cause_of(error)}",
            "Put the module beside the recipe, or install its package.",
        ) from error
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        public = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        hint = did_you_mean(function_name, public) + "Name a pass as package.module:function."
        raise UsageError(f"'{module_name}' has no function '{function_name}'", hint)
    return function
