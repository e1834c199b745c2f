"""Remember what each target was built from, in one file per target under `.freezecli/` beside the recipe.

Paths are stored relative to the recipe, so that the cache holds in a copy of the folder. An entry that cannot be read
makes its target stale.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from freezecli.base.destination import relative_path
from freezecli.base.digests import LARGE_FILE_BYTES, sha256_of
from freezecli.base.file_formats import CAPTURED, Format, state_path
from freezecli.base.installed import is_installed
from freezecli.base.origins import code_name, hub_name, is_a_place
from freezecli.base.reads import Reads
from freezecli.base.staging import is_same_file, write_text
from freezecli.base.versions import library_versions
from freezecli.commands.build.plan import Target
from freezecli.recipe.keys import PATH_KEYS
from freezecli.recipe.values import RANDOM_WEIGHTS
from freezecli.report.data import Report

FOLDER = ".freezecli"
PACKAGE = Path(__file__).parents[2]


class FileState(BaseModel):
    sha256: str | None  # None: there must be no such file
    # For a large file: its size, inode and times. While they stay, it is not hashed again.
    status: list[int] = []


class Entry(BaseModel):
    settings: dict[str, Any]
    versions: dict[str, str]
    commit: str | None  # of a hub model
    inputs: dict[str, FileState]
    # The names in each folder that was listed.
    folders: dict[str, list[str]]
    outputs: dict[str, FileState]
    report: Report


class Cache:
    def __init__(self, target: Target, products: Collection[Path], commit: str | None) -> None:
        """`products` are the files that the whole build may write. `commit` is where a hub model's branch is now."""
        self._target = target
        self._commit = commit
        self._folder = target.recipe.folder
        self._products = {path.resolve() for path in products}
        key = hashlib.sha256(os.fsencode(self._name(target.output))).hexdigest()[:12]
        self._path = self._folder / FOLDER / f"{target.output.name[:50]}.{key}.json"
        self._entry: Entry | None = None
        with contextlib.suppress(OSError, ValueError, RecursionError):
            self._entry = Entry.model_validate(json.loads(self._path.read_bytes()))

    def why_stale(self) -> str | None:
        entry = self._entry
        if entry is None or not (entry.report.output and entry.report.source):
            return "no record of a build" if self._target.output.exists() else "not built yet"
        if keys := _differing(self._settings(), entry.settings):
            return f"the recipe changed: {keys}"
        if tools := _differing(versions(), entry.versions):
            return f"another version of {tools}"
        if self._commit and not (entry.commit or "").startswith(self._commit):
            commits = "+".join(commit[:12] for commit in self._commit.split("+"))
            return f"{self._target.model} has moved to commit {commits}"
        for name, state in (entry.outputs | entry.inputs).items():
            if not _is_unchanged(self._folder / name, state):
                return f"{name} {'changed' if (self._folder / name).exists() else 'is missing'}"
        for folder, earlier in entry.folders.items():
            now = self._listing(self._folder / folder)
            for name in sorted(set(now) ^ set(earlier)):
                return f"{Path(folder, name).as_posix()} {'is new' if name in now else 'is missing'}"
        return None

    def report(self) -> Report:
        """The report of the build that is up to date, with its paths as seen from here."""
        assert self._entry is not None
        report = self._entry.report
        assert report.source and report.output
        model = self._target.model
        output = self._target.output
        report.source.path = str(model)
        if report.source.format not in CAPTURED:
            for companion in report.source.companions:
                companion.path = str(model.with_name(Path(companion.path).name))
        written_to = Path(report.output.path).parent
        for record in (report.output, *report.output.companions):
            record.path = str(output.parent / os.path.relpath(record.path, written_to))
        return report

    def inputs_now(self) -> dict[str, FileState]:
        """The inputs' states. Take them before the job, so that a file which changes meanwhile makes it stale."""
        model = self._target.model
        recipe = self._target.recipe
        files: list[Path | None] = list(recipe.input_files)
        for place in recipe.data:
            files += [path for path in (place, *self._inside(place)) if path.is_file()]
        if code := code_name(model):
            files += [code.file, recipe.weights_file]
        elif model.is_dir():
            files += [path for path in self._inside(model) if path.is_file()]
        elif not hub_name(model):
            files.append(model)
        if recipe.baseline and not is_same_file(recipe.baseline, self._target.output):
            files.append(recipe.baseline)
        return self._states(filter(None, files))

    def record(self, inputs: dict[str, FileState], reads: Reads, report: Report) -> None:
        assert report.source and report.output
        model = self._target.model
        written = {self._name(Path(file.path)): file.sha256 for file in [report.output, *report.output.companions]}
        outputs = self._states(self._folder / name for name in written)
        if any(state.sha256 != written[name] for name, state in outputs.items()):
            return  # another run has published since, and the record is that run's to write
        if not report.parts:
            outputs |= self._states(path for path in self._target.files if not path.exists())
        found = [*_code_files(self._target), *reads.files]
        # A commit says all about a hub model, and its files need not be in this machine's cache.
        if not (hub_name(model) and self._commit):
            found += [Path(companion.path) for companion in report.source.companions]
        if report.source.format == Format.ONNX:
            found.append(state_path(model))
        inputs = self._states(found) | inputs
        if not reads.are_current():
            return  # the output may have come from what a file held before
        folders = list(reads.folders)
        for place in filter(Path.is_dir, [model, *self._target.recipe.data]):
            folders += [place, *filter(Path.is_dir, self._inside(place))]
        entry = Entry(
            settings=self._settings(),
            versions=versions(),
            commit=self._commit,
            inputs={name: state for name, state in inputs.items() if name not in outputs},
            folders={self._name(folder.resolve()): self._listing(folder) for folder in sorted(folders)},
            outputs=outputs,
            report=report,
        )
        write_text(self._path, json.dumps(entry.model_dump(), indent=1) + "\n")

    def _settings(self) -> dict[str, Any]:
        recipe = self._target.recipe
        model = self._target.model
        settings = recipe.model_dump(mode="json", exclude_defaults=True, exclude={*PATH_KEYS, "targets"})
        settings["model"] = self._name(model) if is_a_place(model) else model.as_posix()
        settings["input_files"] = list(map(self._name, recipe.input_files))
        if recipe.data:
            settings["data"] = list(map(self._name, recipe.data))
        if recipe.weights_file:
            settings["weights"] = f"./{self._name(recipe.weights_file)}"
        elif recipe.weights:
            settings["weights"] = RANDOM_WEIGHTS
        if recipe.baseline:
            settings["baseline"] = self._name(recipe.baseline)
        if hub_name(model) or model.is_dir():
            with contextlib.suppress(metadata.PackageNotFoundError):
                settings["transformers"] = metadata.version("transformers")
        return settings

    def _name(self, path: Path) -> str:
        """A file of the machine, which shares no folder with the recipe, does not move along with it."""
        if path.is_absolute() and path.resolve().parts[:2] != self._folder.resolve().parts[:2]:
            return path.as_posix()
        return relative_path(path, self._folder)

    def _states(self, paths: Iterable[Path]) -> dict[str, FileState]:
        return {self._name(path): _state(path) for path in paths}

    def _listing(self, folder: Path) -> list[str]:
        """Without what is hidden, and what the build itself puts there."""
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            return []
        names = []
        for path in paths:
            real = path.resolve()
            is_ours = any(product.is_relative_to(real) for product in self._products)
            if not (is_ours or path.name.startswith(".") or path.name == "__pycache__"):
                names.append(path.name)
        return names

    def _inside(self, folder: Path) -> Iterator[Path]:
        for name in self._listing(folder):
            path = folder / name
            yield path
            if path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
                yield from self._inside(path)


def _differing(now: Mapping[str, Any], earlier: Mapping[str, Any]) -> str:
    return ", ".join(sorted(key for key in {*now, *earlier} if now.get(key) != earlier.get(key)))


def _status(path: Path) -> list[int]:
    status = path.stat()
    if status.st_size < LARGE_FILE_BYTES:
        return []
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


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
    if recipe.metric:
        modules.append(recipe.metric.partition(":")[0])
    if code := code_name(target.model):
        modules.append(code.file.stem if code.file else code.where)
    packages = {module.partition(".")[0] for module in modules}
    if not packages:
        return []
    files = {str(recipe.folder / name) for name in recipe.imports}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.startswith("__"):
            continue
        if name.partition(".")[0] in packages or not is_installed(file):
            files.add(file)
    return [path for path in map(Path, sorted(files)) if path.is_file()]
