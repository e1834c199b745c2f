"""Load a source and pick its job. Each format's code is imported only when a file needs it."""

from pathlib import Path
from typing import Any

import torch

from freezecli.base.digests import stamp_of
from freezecli.base.errors import UsageError
from freezecli.base.file_formats import Format
from freezecli.jobs.base import Job
from freezecli.recipe.schema import Recipe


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


def shared_source(path: Path, source_format: Format, recipe: Recipe, loaded: dict[Any, Any]) -> Any:
    """The source that the last job used, if this one reads the same. Only one is kept."""
    key = path.resolve(), stamp_of(path), recipe.device, recipe.trust
    if key not in loaded:
        loaded.clear()
        loaded[key] = load_source(path, source_format, device_named(recipe.device), trust=recipe.trust)
    return loaded[key]


def load_source(path: Path, source_format: Format, device: torch.device, *, trust: bool = False) -> Any:
    if source_format is Format.TORCHSCRIPT:
        from freezecli.formats.torchscript.source import ScriptSource

        return ScriptSource(path, device)
    if source_format is Format.EXPORTED:
        from freezecli.formats.exported.source import ExportedSource

        return ExportedSource(path, device, trust=trust)
    from freezecli.formats.onnx.flat import OnnxSource

    return OnnxSource(path, device)


def new_job(command: str, source: Any, recipe: Recipe) -> Job:
    source_format = source.format
    if command == "export-onnx":
        from freezecli.jobs.export_onnx import ExportOnnx, ExtractFunctions

        return (ExtractFunctions if source_format is Format.ONNX else ExportOnnx)(source, recipe)
    if command == "convert":
        from freezecli.jobs.convert import Convert

        return Convert(source, recipe)
    from freezecli.jobs.freeze import FreezeExported, FreezeScript

    return (FreezeScript if source_format is Format.TORCHSCRIPT else FreezeExported)(source, recipe)
