"""Load a source and pick its job. Each format's code is imported only when a file needs it."""

import importlib
from collections.abc import Hashable
from pathlib import Path

import torch

from freezecli.base.digests import stamp_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.base.operator_libraries import import_requested
from freezecli.core.model import Source
from freezecli.jobs.job import Job
from freezecli.recipe.schema import Recipe

# The module and the function that make each job.
JOBS = {
    ("freeze", Format.TORCHSCRIPT): ("freeze", "freeze_script"),
    ("freeze", Format.EXPORTED): ("freeze", "freeze_exported"),
    ("convert", Format.TORCHSCRIPT): ("programs", "convert"),
    ("export-onnx", Format.TORCHSCRIPT): ("export_onnx", "from_torch"),
    ("export-onnx", Format.EXPORTED): ("export_onnx", "from_torch"),
    ("export-onnx", Format.ONNX): ("export_onnx", "from_onnx"),
}


def device_named(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if not torch.cuda.is_available():
        raise UsageError(
            f"--device {name}: CUDA is not available", "Use --device cpu, or a machine and a torch with CUDA."
        )
    if (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device {name}: there is no such GPU", f"This machine has {torch.cuda.device_count()}.")
    # Code that says only `cuda` means the current one.
    torch.cuda.set_device(device.index or 0)
    return torch.device("cuda", device.index or 0)


def shared_source(path: Path, source_format: Format, recipe: Recipe, loaded: dict[Hashable, Source]) -> Source:
    """Load a source, unless the last job read the same. `loaded` keeps that one."""
    key = path.resolve(), stamp_of(path), recipe.device, recipe.trust, *recipe.imports
    if key not in loaded:
        loaded.clear()
        loaded[key] = load_source(path, source_format, recipe)
    return loaded[key]


def load_source(path: Path, source_format: Format, recipe: Recipe) -> Source:
    device = device_named(recipe.device)
    import_requested(recipe.imports, recipe.folder)
    if source_format is Format.TORCHSCRIPT:
        from freezecli.formats.torchscript.source import ScriptSource

        return ScriptSource(path, device)
    if source_format is Format.EXPORTED:
        from freezecli.formats.exported.source import ExportedSource

        return ExportedSource(path, device, trust=recipe.trust)
    from freezecli.formats.onnx.flat import OnnxSource

    return OnnxSource(path, device)


def _entered_at(method: str, source: Source) -> Source:
    if source.format is Format.TORCHSCRIPT:
        return source.entered_at(method)  # type: ignore[attr-defined,no-any-return]
    if method != "forward":
        raise UsageError(f"{source.path} has no method '{method}'", "Only a TorchScript file has more than `forward`.")
    return source


def new_job(command: str, source: Source, recipe: Recipe) -> Job:
    module, function = JOBS[command, source.format]
    if recipe.method and command != "freeze":
        source = _entered_at(recipe.method, source)
    job: Job = getattr(importlib.import_module(f"freezecli.jobs.{module}"), function)(source, recipe)
    return job
