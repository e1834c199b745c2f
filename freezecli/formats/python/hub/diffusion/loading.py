"""Load a diffusers pipeline or component in float32, with all of its weights accounted for."""

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import nn

from freezecli.base import room
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.names import listing
from freezecli.base.origins import PIPELINE_INDEX
from freezecli.formats.python.eager import copy_of
from freezecli.formats.python.hub.accounting import COMPUTED
from freezecli.formats.python.hub.checkpoint import CONFIG, SMALL_FILES, WEIGHT_FILES, Checkpoint
from freezecli.formats.python.hub.local_paths import without_local_paths
from freezecli.formats.python.weight_file import ALIGNMENT, WeightFile

LIBRARIES = {"diffusers": diffusers, "transformers": transformers}
CLASS_KEY = "_class_name"


@dataclass(frozen=True)
class Networks:
    """The networks of a folder, by name. A single component is named ""."""

    checkpoint: Checkpoint
    modules: Mapping[str, nn.Module]
    weight_file: WeightFile
    # The settings and vocabularies that go beside the output, by their names there.
    small_files: Mapping[str, Path]

    def copies(self) -> dict[str, nn.Module]:
        """At no cost in memory for their weights."""
        return {name: copy_of(module, self.weight_file.twins(module)) for name, module in self.modules.items()}

    @property
    def files(self) -> list[Path]:
        files = list(self.small_files.values())
        for subfolder in dict.fromkeys(["", *self.modules]):
            files += self.checkpoint.within(subfolder).present(*WEIGHT_FILES)
        return files

    def write_sidecars(self, folder: Path, _output_name: str, _renames: Mapping[str, str]) -> None:
        for name, path in self.small_files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name == PIPELINE_INDEX or name.endswith(CONFIG):
                settings = without_local_paths(json.loads(path.read_bytes()))
                (folder / name).write_text(json.dumps(settings, indent=2) + "\n")
            else:
                shutil.copyfile(path, folder / name)


def load_component(checkpoint: Checkpoint, output: Path | None) -> Networks:
    _be_quiet()
    cls = _class_named(checkpoint, "diffusers", checkpoint.settings(CONFIG)[CLASS_KEY])
    if cls is None or not issubclass(cls, nn.Module):
        raise UsageError(
            f"{checkpoint.name} holds no network of diffusers", "Name a folder such as a pipeline's `unet`."
        )
    modules = {"": _load_network(checkpoint, cls)}
    return Networks(checkpoint, modules, _mapped(checkpoint, modules, output), {CONFIG: checkpoint.folder / CONFIG})


def load_pipeline(checkpoint: Checkpoint, output: Path | None) -> tuple[Any, Networks]:
    _be_quiet()
    index = checkpoint.settings(PIPELINE_INDEX)
    if not isinstance(index.get(CLASS_KEY), str):
        _need_trust(checkpoint)
        checkpoint.fetch("*.py")
    small_files = {PIPELINE_INDEX: checkpoint.folder / PIPELINE_INDEX}
    modules = {}
    for name, entry in index.items():
        if name.startswith("_") or not (isinstance(entry, list) and len(entry) == 2 and entry[0]):
            continue
        if not name.isidentifier():
            raise UsageError(f"{PIPELINE_INDEX} of {checkpoint.name} has a component named '{name}'", "Mend that file.")
        component = checkpoint.within(name)
        paths = component.fetch(*SMALL_FILES)
        if not paths:  # the first pipelines were published without subfolders
            component = checkpoint
            paths = checkpoint.fetch(f"*{CONFIG}")
        for path in paths:
            if path.suffix != ".py" and ".index." not in path.name:
                small_files[path.relative_to(checkpoint.folder).as_posix()] = path
        cls = _class_named(component, *map(str, entry))
        if cls is None:
            component.fetch(*WEIGHT_FILES)  # diffusers loads it
        elif issubclass(cls, nn.Module):
            modules[name] = _load_network(component, cls)
    with checkpoint.explaining_failures():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(
            str(checkpoint.folder), torch_dtype=torch.float32, trust_remote_code=checkpoint.trust, **modules
        )
    pipeline.set_progress_bar_config(disable=True)
    modules = {name: part.eval() for name, part in pipeline.components.items() if isinstance(part, nn.Module)}
    return pipeline, Networks(checkpoint, modules, _mapped(checkpoint, modules, output), small_files)


def pipeline_with(pipeline: Any, networks: Mapping[str, nn.Module]) -> Any:
    """A copy that has these networks. A scheduler has state, so it gets one of its own."""
    twin = copy.copy(pipeline)
    vars(twin).update(networks)
    for name, component in pipeline.components.items():
        if isinstance(component, diffusers.SchedulerMixin):
            vars(twin)[name] = copy.deepcopy(component)
    return twin


def _be_quiet() -> None:
    diffusers.logging.set_verbosity_error()
    diffusers.logging.disable_progress_bar()


def _need_trust(checkpoint: Checkpoint) -> None:
    if not checkpoint.trust:
        raise UsageError(f"{checkpoint.name} needs its own code", "If you trust it, add --trust.")


def _class_named(checkpoint: Checkpoint, library: str, name: str) -> type | None:
    """None for one that only diffusers can find. It would import any module that the folder names."""
    with checkpoint.explaining_failures():
        holder = LIBRARIES.get(library) or getattr(diffusers.pipelines, library, None)
        if holder is None or (checkpoint.folder / f"{library}.py").exists():
            _need_trust(checkpoint)
            return None
        cls = getattr(holder, name, None)
    return cls if isinstance(cls, type) else None


def _load_network(checkpoint: Checkpoint, cls: Any) -> nn.Module:
    part = f"{checkpoint.subfolder} of " if checkpoint.subfolder else ""
    with checkpoint.explaining_failures(part):
        module, report = checkpoint.load(cls, torch_dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        hint = "They would be random. Check that config.json belongs to these weights."
        raise UsageError(f"{part}{checkpoint.name} lacks {listing(missing)}", hint)
    if dropped := sorted(key for key in report["unexpected_keys"] if not COMPUTED.search(key)):
        hint = "Check that config.json belongs to these weights. If they hold an adapter, merge it first."
        raise UnsupportedError(f"{cls.__name__} has no place for {listing(dropped)} of {part}{checkpoint.name}", hint)
    return module.eval()  # type: ignore[no-any-return]


def _mapped(checkpoint: Checkpoint, modules: Mapping[str, nn.Module], output: Path | None) -> WeightFile:
    parameters = [parameter for module in modules.values() for parameter in module.parameters()]
    capacity = sum(parameter.nbytes + ALIGNMENT for parameter in parameters)
    weight_file = WeightFile(room.scratch_folder(checkpoint.name, capacity, output), capacity)
    for parameter in parameters:
        weight_file.take(parameter)
    return weight_file
