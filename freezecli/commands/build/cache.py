"""Remember what each target was built from, in one file per target under `.freezecli/` beside the recipe.

Paths are stored relative to the recipe, so that the cache holds in a copy of the folder. An entry that cannot be read
makes its target stale.
"""

import contextlib
import functools
import hashlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from freezecli.base.destination import relative_path
from freezecli.base.digests import LARGE_FILE_BYTES, sha256_of
from freezecli.base.file_formats import CAPTURED, Format, state_path
from freezecli.base.origins import code_name, hub_name, is_a_place
from freezecli.base.staging import is_same_file, write_text
from freezecli.base.versions import library_versions
from freezecli.commands.build.plan import Target
from freezecli.recipe.schema import PATH_KEYS, RANDOM_WEIGHTS
from freezecli.report.data import Report

FORMAT_VERSION = 1
FOLDER = ".freezecli"
PACKAGE = Path(__file__).parents[2]


class FileState(BaseModel):
    sha256: str | None  # None: there must be no such file
    # For a large file: its size, inode and times. While they stay, it is not hashed again.
    status: list[int] = []


class Entry(BaseModel):
    format: int
    # Only what differs from the defaults, so that a key which a later release adds changes nothing.
    settings: dict[str, Any]
    versions: dict[str, str]
    inputs: dict[str, FileState]
    outputs: dict[str, FileState]
    report: Report


class Cache:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._folder = target.recipe.folder
        key = hashlib.sha256(os.fsencode(relative_path(target.output, self._folder))).hexdigest()[:12]
        self._path = self._folder / FOLDER / f"{target.output.name[:50]}.{key}.json"
        try:
            self._entry: Entry | None = Entry.model_validate(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, RecursionError, ValidationError):
            self._entry = None

    def why_stale(self) -> str | None:
        entry = self._entry
        if entry is None or entry.format != FORMAT_VERSION or not (entry.report.output and entry.report.source):
            return "no record of a build" if self._target.output.exists() else "not built yet"
        settings = self._settings()
        if keys := sorted(key for key in settings | entry.settings if settings.get(key) != entry.settings.get(key)):
            return f"the recipe changed: {', '.join(keys)}"
        if tools := [name for name in versions() | entry.versions if versions().get(name) != entry.versions.get(name)]:
            return f"another version of {', '.join(tools)}"
        for name, state in (entry.outputs | entry.inputs).items():
            if not _is_unchanged(self._folder / name, state):
                return f"{name} {'changed' if (self._folder / name).exists() else 'is missing'}"
        return None

    def report(self) -> Report:
        """The report of the build that is up to date, with its paths as seen from here."""
        assert self._entry is not None
        report = self._entry.report
        for record, path in ((report.source, self._target.model), (report.output, self._target.output)):
            assert record is not None
            folder_then = Path(record.path).parent
            is_part = record is report.output and Path(record.path).name != path.name
            record.path = str(path.with_name(Path(record.path).name) if is_part else path)
            for companion in record.companions if record.format not in CAPTURED else ():
                companion.path = str(path.parent / os.path.relpath(companion.path, folder_then))
        return report

    def inputs_now(self) -> dict[str, FileState]:
        """The inputs' states. Take them before the job, so that a file which changes meanwhile makes it stale."""
        model, recipe = self._target.model, self._target.recipe
        if code := code_name(model):
            own = [code.file, recipe.weights_file]
        else:
            own = [None if hub_name(model) else model / "config.json" if model.is_dir() else model]
        if recipe.baseline and not is_same_file(recipe.baseline, self._target.output):
            own.append(recipe.baseline)
        return self._states([*filter(None, own), *recipe.input_files])

    def record(self, inputs: dict[str, FileState], report: Report) -> None:
        assert report.source and report.output
        found = _code_files(self._target) + [Path(each.path) for each in report.source.companions]
        if report.source.format == Format.ONNX:
            found.append(state_path(self._target.model))
        files = [report.output, *report.output.companions]
        own = [] if report.parts else [path for path in self._target.files if not path.exists()]
        outputs = self._states([*own, *(Path(each.path) for each in files)])
        written = {relative_path(Path(each.path), self._folder): each.sha256 for each in files}
        if any(state.sha256 != written.get(name) for name, state in outputs.items()):
            return  # another run has published since, and the record is that run's to write
        entry = Entry(
            format=FORMAT_VERSION,
            settings=self._settings(),
            versions=versions(),
            inputs=self._states(found) | inputs,
            outputs=outputs,
            report=report,
        )
        write_text(self._path, json.dumps(entry.model_dump(), indent=1) + "\n")

    def _settings(self) -> dict[str, Any]:
        recipe = self._target.recipe
        settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude={*PATH_KEYS, "targets"})
        model = self._target.model
        settings["model"] = relative_path(model, self._folder) if is_a_place(model) else model.as_posix()
        for key, path in {"weights": recipe.weights_file, "baseline": recipe.baseline}.items():
            if path:
                settings[key] = relative_path(path, self._folder)
        settings["weights: random"] = recipe.weights == RANDOM_WEIGHTS
        if hub_name(model) or model.is_dir():
            with contextlib.suppress(metadata.PackageNotFoundError):
                settings["transformers"] = metadata.version("transformers")
        settings["input_files"] = [relative_path(path, self._folder) for path in recipe.input_files]
        return settings

    def _states(self, paths: Iterable[Path]) -> dict[str, FileState]:
        return {relative_path(path, self._folder): _state(path) for path in paths}


def _status(path: Path) -> list[int]:
    status = path.stat()
    is_large = status.st_size >= LARGE_FILE_BYTES
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns] if is_large else []


def _state(path: Path) -> FileState:
    try:
        return FileState(status=_status(path), sha256=sha256_of(path))
    except OSError:
        return FileState(sha256=None)


def _is_unchanged(path: Path, state: FileState) -> bool:
    if state.status and path.exists() and _status(path) == state.status:
        return True
    return _state(path).sha256 == state.sha256


@functools.cache
def versions() -> dict[str, str]:
    """What a build depends on. freezecli is known by its code: from git, it has one version for many commits."""
    code = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))))
    return library_versions() | {"freezecli": code.hexdigest()[:16]}


def _code_files(target: Target) -> list[Path]:
    """The packages of the model, passes and operators, and the loaded modules that are not installed."""
    recipe = target.recipe
    modules = [*(step.name.partition(":")[0] for step in recipe.passes if step.is_custom), *recipe.imports]
    if code := code_name(target.model):
        modules.append(code.file.stem if code.file else code.where)
    packages = {module.partition(".")[0] for module in modules}
    if not packages:
        return []
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), str(PACKAGE)]
    prefixes = tuple(os.path.realpath(folder) + os.sep for folder in installed)
    files = {str(recipe.folder / name) for name in recipe.imports}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("__"):
            continue
        if name.partition(".")[0] in packages or not os.path.realpath(file).startswith(prefixes):
            files.add(file)
    return [path for path in map(Path, sorted(files)) if path.is_file()]
