"""A captured model may become several files, with others beside them. They are published all or none."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.base import ownership
from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.digests import stamp_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import listing, matching
from freezecli.base.staging import is_same_file, publish, staged
from freezecli.core.results import is_chosen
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
    if recipe.metric and len(sources) > 1:
        hint = "Leave it out, and hold each file to max_error or max_kl."
        raise UsageError(f"`metric` is given one model, and {main.path} becomes several files", hint)
    parts = [_part_path(output, source.blueprint.part) for source in sources]
    for part in parts:
        refuse_overwriting([part, *companions(part, Format.ONNX)], [*main.files, *recipe.input_files])
    with staged(output) as stage:
        sidecars = _stage_sidecars(main, recipe, stage, output)
        report.parts = [
            Report(report.command, versions=report.versions, source=dataclasses.replace(report.source))
            for _ in sources[:-1]
        ]
        reports = [*report.parts, report]
        try:
            for source, part, own in zip(sources, parts, reports, strict=True):
                settings = _settings_for(source, sources, recipe)
                _produce_part(source, settings, stage.with_name(part.name), own, _without_folder(stage, progress))
            assert report.output is not None
            files = _publish(stage.parent, output, parts, report.output.format, sidecars, main.files)
        except BaseException:
            for own in reports:
                own.output = None
                own.status = "failed"
            raise
    for own in reports:
        assert own.output is not None
        for record in (own.output, *own.output.companions):
            record.path = str(output.with_name(Path(record.path).name))
    report.output.companions = files


def _produce_part(
    source: CapturedSource, recipe: Recipe, output: Path, report: Report, progress: Callable[[str], None]
) -> None:
    if fixed := [name for name in source.fixed_axes() if name in ("batch", "past")]:
        report.warn(f"the model allows only one size of {listing(fixed)}")
    produce(new_job(report.command, source, recipe), stamp_of(source.files[0]), output, report, progress)


def _settings_for(source: CapturedSource, sources: Sequence[CapturedSource], recipe: Recipe) -> Recipe:
    """The recipe without what names something of another part only. A name that no part has stays, and is refused."""

    def is_for_it(name: str, has: Callable[[CapturedSource, str], bool]) -> bool:
        return has(source, name) or not any(has(other, name) for other in sources)

    own: dict[str, object] = {
        "rename": {old: new for old, new in recipe.rename.items() if is_for_it(old, _has_input_or_output)},
        "keep_outputs": [name for name in recipe.keep_outputs if is_for_it(name, _has_output)],
        "functions": [rule for rule in recipe.functions if is_for_it(rule.module, _calls_module)],
    }
    if recipe.baseline:
        own["baseline"] = _part_path(recipe.baseline, source.blueprint.part)
    if source is not sources[0]:
        # Inputs are the encoder's. A later part has its real examples made from them.
        own |= {"inputs": [], "input_files": [], "preprocess": []}
        if recipe.quantize or recipe.dtype:
            own["data"] = recipe.data or recipe.input_files
    return recipe.model_copy(update=own)


def _has_input_or_output(source: CapturedSource, name: str) -> bool:
    return name in source.interface()


def _has_output(source: CapturedSource, pattern: str) -> bool:
    return any(is_chosen(name, [pattern]) for name in source.output_names())


def _calls_module(source: CapturedSource, selector: str) -> bool:
    used = {path: cls for path, cls in source.module_classes().items() if cls}
    return bool(matching(selector, list(used))) or any(f".{cls}".endswith(f".{selector}") for cls in used.values())


def _without_folder(stage: Path, progress: Callable[[str], None]) -> Callable[[str], None]:
    return lambda text: progress(text.replace(f"{stage.parent}{os.sep}", ""))


def _part_path(output: Path, part: str) -> Path:
    return output.with_name(f"{output.stem}.{part}{output.suffix}") if part else output


def _stage_sidecars(source: CapturedSource, recipe: Recipe, stage: Path, output: Path) -> list[str]:
    """Returns their names. They come first, so that a file which is in the way is known before anybody waits."""
    folder = stage.parent
    if source.blueprint.write_sidecars:
        source.blueprint.write_sidecars(folder, output.name, recipe.rename)
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    # The output may go into the model's own folder.
    sidecars = [name for name in names if not _is_among(output.parent / name, source.files)]
    ownership.refuse_replacing_others(output, folder, sidecars)
    return sidecars


def _is_among(path: Path, files: Sequence[Path]) -> bool:
    return any(is_same_file(path, file) for file in files)


def _publish(
    stage_folder: Path, output: Path, parts: list[Path], file_format: str, sidecars: list[str], read: Sequence[Path]
) -> list[FileRecord]:
    """Returns the records of all files but the last part. A sidecar that the user had put there stays the user's."""
    ownership.refuse_replacing_others(output, stage_folder, sidecars)
    folder = output.parent
    ours = ownership.still_ours(output)
    shared = ownership.written_for_others(output)
    owned = [name for name in sidecars if name in ours or name in shared or not (folder / name).exists()]
    outdated = [name for name in ours if name not in {*sidecars, *shared} and not _is_among(folder / name, read)]
    record = ownership.record_path(output)
    (stage_folder / record.name).write_text(ownership.record_of(stage_folder, owned))

    model_files = []
    for part in parts:
        model_files += [path.name for path in (part, *companions(part, file_format))]
    main = parts[-1]
    model_files.remove(main.name)
    records = []
    for name in [*model_files, *sidecars]:
        new = stage_folder / name
        if new.exists():
            records.append(dataclasses.replace(FileRecord.of(new, new.suffix[1:]), path=str(folder / name)))

    replaced = [folder / name for name in [*owned, *outdated, record.name]]

    def is_ours(path: Path) -> bool:
        return path in (*replaced, *parts) or any(ownership.is_part_of(path, part) for part in parts)

    publish(stage_folder / main.name, main, [*(folder / name for name in model_files), *replaced], is_ours)
    return records
