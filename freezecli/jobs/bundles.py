"""A captured model may become several files, with others beside them. They are published all or none."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.base import ownership
from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.digests import stamp_of
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, matching
from freezecli.base.staging import is_same_file, publish, staged
from freezecli.formats.python.source import CapturedSource
from freezecli.jobs.choose import new_job
from freezecli.jobs.produce import produce
from freezecli.recipe.schema import Recipe
from freezecli.report.data import FileRecord, Report


def produce_bundle(
    sources: Sequence[CapturedSource], recipe: Recipe, output: Path, report: Report, progress: Callable[[str], None]
) -> None:
    """`report` describes the last part, and holds the others' reports."""
    main = sources[-1]
    assert report.source is not None
    if len(sources) == 1 and main.blueprint.write_sidecars is None:
        _produce_part(main, recipe, output, report, progress)
        return
    parts = [_part_path(output, source.blueprint.part) for source in sources]
    written = [path for part in parts for path in (part, *companions(part, Format.ONNX))]
    refuse_overwriting(written, [*main.files, *recipe.input_files])
    with staged(output) as stage:
        sidecars = _stage_sidecars(main, recipe, stage, output)
        report.parts = [
            Report(report.command, versions=report.versions, source=dataclasses.replace(report.source))
            for _ in sources[:-1]
        ]
        reports, possible = [*report.parts, report], list[Path]()
        try:
            for source, part, own in zip(sources, parts, reports, strict=True):
                settings = _settings_for(source, sources, recipe)
                _produce_part(source, settings, stage.with_name(part.name), own, _without_folder(stage, progress))
                assert own.output is not None
                possible += [part, *companions(part, own.output.format)]
            files = _publish(
                stage, part, output, [*possible, *(output.with_name(each.name) for each in sidecars)], sidecars
            )
        except BaseException:
            for own in reports:
                own.output, own.status = None, "failed"
            raise
    for record in (each for own in reports if own.output for each in [own.output, *own.output.companions]):
        record.path = str(output.with_name(Path(record.path).name))
    assert report.output is not None
    report.output.companions = files
    if weakest := next((own for own in report.parts if own.verification.status != "passed"), None):
        report.verification.status, report.verification.reason = "skipped", weakest.verification.reason


def _produce_part(
    source: CapturedSource, recipe: Recipe, output: Path, report: Report, progress: Callable[[str], None]
) -> None:
    if fixed := [name for name in source.fixed_axes() if name in ("batch", "past")]:
        report.warn(f"the model allows only one size of {listing(fixed)}")
    produce(new_job(report.command, source, recipe), stamp_of(source.files[0]), output, report, progress)


def _settings_for(source: CapturedSource, sources: Sequence[CapturedSource], recipe: Recipe) -> Recipe:
    """The recipe without what names something of another part only. A name that no part has stays, and is refused."""

    def is_for_it(name: str, has: Callable[[CapturedSource, str], bool]) -> bool:
        return has(source, name) or not any(has(each, name) for each in sources)

    own: dict[str, object] = {
        "rename": {old: new for old, new in recipe.rename.items() if is_for_it(old, _has_input_or_output)},
        "functions": [rule for rule in recipe.functions if is_for_it(rule.module, _calls_module)],
    }
    if recipe.baseline:
        own["baseline"] = _part_path(recipe.baseline, source.blueprint.part)
    if source is not sources[0]:
        own |= {"inputs": [], "input_files": []}  # they are the encoder's
    return recipe.model_copy(update=own)


def _has_input_or_output(source: CapturedSource, name: str) -> bool:
    return name in source.interface()


def _calls_module(source: CapturedSource, selector: str) -> bool:
    used = {path: cls for path, cls in source.module_classes().items() if cls}
    return bool(matching(selector, list(used))) or any(f".{cls}".endswith(f".{selector}") for cls in used.values())


def _without_folder(stage: Path, progress: Callable[[str], None]) -> Callable[[str], None]:
    return lambda text: progress(text.replace(f"{stage.parent}{os.sep}", ""))


def _part_path(output: Path, part: str) -> Path:
    return output.with_name(f"{output.stem}.{part}{output.suffix}") if part else output


def _stage_sidecars(source: CapturedSource, recipe: Recipe, stage: Path, output: Path) -> list[Path]:
    """First, so that a file which is in the way is known before anybody waits."""
    if source.blueprint.write_sidecars:
        source.blueprint.write_sidecars(stage.parent, output.name, recipe.rename)
    for path in list(stage.parent.iterdir()):
        if any(is_same_file(output.with_name(path.name), own) for own in source.files):
            path.unlink()  # the output goes into the model's own folder
    sidecars = sorted(stage.parent.iterdir())
    ownership.refuse_replacing_others(output, sidecars)
    return sidecars


def _publish(stage: Path, main: Path, output: Path, possible: list[Path], sidecars: list[Path]) -> list[FileRecord]:
    """Returns the records of all files but the main one. A sidecar that was there already stays its owner's."""
    ownership.refuse_replacing_others(output, sidecars)
    ours, record = ownership.still_ours(output), ownership.record_path(output)
    others = [path for path in dict.fromkeys(possible) if path != main]
    staged_files = {path: stage.with_name(path.name) for path in others if stage.with_name(path.name).exists()}
    records = [
        dataclasses.replace(FileRecord.of(new, path.suffix[1:]), path=str(path)) for path, new in staged_files.items()
    ]
    foreign = [path for path, new in staged_files.items() if new in sidecars and path.exists() and path not in ours]
    stage.with_name(record.name).write_text(
        ownership.record_of(new for new in sidecars if output.with_name(new.name) not in foreign)
    )
    models = [path for path in possible if path.suffix == output.suffix]

    def is_ours(path: Path) -> bool:
        return path in (*ours, record, *models) or any(ownership.is_part_of(path, model) for model in models)

    beside = [path for path in dict.fromkeys([*others, *ours, record]) if path not in foreign]
    publish(stage.with_name(main.name), main, beside, is_ours)
    return records
