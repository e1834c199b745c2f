"""Build each stale target. One that fails does not stop the others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from freezecli.base.destination import refuse_overwriting
from freezecli.base.errors import FreezeError, UsageError, VerificationError
from freezecli.base.names import counted
from freezecli.base.origins import settings_in
from freezecli.base.user_modules import reads_of_recipe_code
from freezecli.commands.build.branches import head_of
from freezecli.commands.build.cache import Cache
from freezecli.commands.build.plan import Target, chosen, targets_of
from freezecli.jobs.runs import Progress, Run, paths_in
from freezecli.recipe.locate import DEFAULT_RECIPE
from freezecli.recipe.reading import read_recipe
from freezecli.report.data import Report

# From the outcome that matters most.
STATUSES = ("failed", "stale", "written", "up_to_date")


def build_recipe(
    recipe_path: Path | None,
    options: Mapping[str, Any],
    *,
    force: bool = False,
    check: bool = False,
    only: Sequence[str] = (),
    progress: Progress = lambda _: None,
    finished: Callable[[Report], None] = lambda _: None,
) -> Report:
    run = Run(progress)
    report = Report("build")
    flags = {key: value for key, value in options.items() if key != "report"}
    with run.reporting(report, paths_in(options.get("report"))) as report_to:
        if force and check:
            raise UsageError("--force and --check contradict each other", "Leave one out.")
        if recipe_path is None and not DEFAULT_RECIPE.is_file():
            raise UsageError(f"there is no {DEFAULT_RECIPE} here", "Name a recipe, or write one with `freezecli init`.")
        recipe_path = recipe_path or DEFAULT_RECIPE
        recipe = read_recipe(recipe_path)
        paths = paths_in(options.get("report")) or recipe.report
        report_to(paths)
        targets = targets_of(recipe, recipe_path, flags)
        report_to([])
        models = []
        reports = list(paths)
        outputs = []
        for target in targets:
            models += [target.model, *settings_in(target.model)]
            reports += target.recipe.report
            outputs += target.files
        refuse_overwriting(reports, [recipe_path, *models])
        # Targets that share a load of a model must be recorded with one commit.
        head_at_start = functools.cache(head_of)
        report_to(paths)
        failures: list[tuple[Target, FreezeError]] = []
        for target in chosen(targets, only):
            own = Report("build", target=str(target.output))
            report.targets.append(own)
            try:
                with run.reporting(own, [] if check else target.recipe.report):
                    run.enter(f"checking {target.output}")
                    head = head_at_start(target.model)
                    cache = Cache(target, [*outputs, *reports, *recipe.report], head.commit)
                    _update(target, cache, own, run, force=force, check=check)
                    if head.warning:
                        own.warn(head.warning)
            except FreezeError as error:
                failures.append((target, error))
            finished(own)
        _summarize(report)
        _raise_for(failures, [own for own in report.targets if own.status == "stale"])
    return report


def _update(target: Target, cache: Cache, report: Report, run: Run, *, force: bool, check: bool) -> None:
    report.stale_reason = "--force" if force else cache.why_stale()
    if report.stale_reason is None:
        vars(report).update(vars(cache.report()), status="up_to_date", target=report.target, stale_reason=None)
    elif check:
        report.status = "stale"
    else:
        report.command = target.command()
        if report.command == "convert" and ".frozen." in target.output.name:
            report.warn("this is converted, not frozen: to freeze it too, make it the `model` of a further target")
        inputs = cache.inputs_now()
        with reads_of_recipe_code() as reads:
            run.job(target.recipe, target.model, report)
        reads.update(run.reads)
        try:
            cache.record(inputs, reads, report)
        except UsageError as error:
            report.warn(f"this target will be built again next time: {error.message}")


def _summarize(report: Report) -> None:
    """Fill in the report's top-level keys: from the target if there is one, and else for the build as a whole."""
    targets = report.targets
    if len(targets) == 1:
        vars(report).update(vars(targets[0]), command="build", targets=targets)
        return
    report.status = min((target.status for target in targets), key=STATUSES.index)
    sources = [target.source for target in targets if target.source]
    if len({source.sha256 for source in sources}) == 1:
        report.source = sources[0]
    for target in targets:
        report.warnings += [f"{target.target}: {warning}" for warning in target.warnings]


def _raise_for(failures: Sequence[tuple[Target, FreezeError]], stale: Sequence[Report]) -> None:
    """Raise one error for all targets that failed or are stale. The first failure decides the exit code."""
    if failures:
        (target, first), *others = failures
        more = [f"{other.output}: {error}" for other, error in others]
        kind = next(base for base in type(first).__mro__ if FreezeError in base.__bases__)
        for_all = kind(f"{target.output}: {first.message}", "\n".join([first.hint, *more]), place=first.place)
        for_all.step = first.step
        raise for_all from first
    if stale:
        names = ", ".join(str(own.target) for own in stale)
        raise VerificationError(
            f"{counted(len(stale), 'stale target')}: {names}", "Run `freezecli build` without --check."
        )
