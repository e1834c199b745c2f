"""A captured model may become several files, with others beside them. They are published all or none."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.base import ownership
from freezecli.base.destination import companions, refuse_overwriting
from freezecli.base.file_formats import Format
from freezecli.base.staging import is_same_file, publish, staged
from freezecli.formats.python.source import CapturedSource
from freezecli.jobs.parts.producing import Production, produce_part
from freezecli.jobs.parts.settings import part_path
from freezecli.jobs.runs import no_parts_to_quantize
from freezecli.recipe.schema import Recipe
from freezecli.report.data import FileRecord, Report


def produce_bundle(
    sources: Sequence[CapturedSource], recipe: Recipe, output: Path, report: Report, progress: Callable[[str], None]
) -> None:
    """`report` describes the last part, and holds the others' reports."""
    main = sources[-1]
    pipeline = main.blueprint.pipeline
    if pipeline is None and isinstance(recipe.quantize, dict):
        raise no_parts_to_quantize(main.path)
    if pipeline is None and main.blueprint.write_sidecars is None:
        produce_part(main, recipe, output, report, progress)
        return
    by_name = {source.blueprint.part: source for source in sources}
    parts = [part_path(output, name) for name in by_name]
    read = [path for source in sources for path in source.files]
    for part in parts:
        refuse_overwriting([part, *companions(part, Format.ONNX)], [*read, *recipe.input_files])
    with staged(output) as stage:
        sidecars = _stage_sidecars(main, recipe, stage, output)
        try:
            if pipeline is None:
                produce_part(main, recipe, stage, report, _without_folder(stage, progress))
            else:
                Production(pipeline, by_name, recipe, stage, _without_folder(stage, progress)).run(report)
            assert report.output is not None
            files = _publish(stage.parent, output, parts, report.output.format, sidecars, read)
        except BaseException:
            for own in (*report.parts, report):
                own.output = None
                own.status = "failed"
            raise
    for own in (*report.parts, report):
        assert own.output is not None
        for record in (own.output, *own.output.companions):
            record.path = str(output.with_name(Path(record.path).name))
    report.output.companions = files


def _without_folder(stage: Path, progress: Callable[[str], None]) -> Callable[[str], None]:
    return lambda text: progress(text.replace(f"{stage.parent}{os.sep}", ""))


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
