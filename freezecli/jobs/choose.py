"""Load a source and pick its job. Each format's code is imported only when a file needs it."""

import importlib
from collections.abc import Hashable
from pathlib import Path

import torch

from freezecli.base.archives import Records
from freezecli.base.digests import stamp_of
from freezecli.base.errors import UsageError, cause_of
from freezecli.base.file_formats import CAPTURED, Format
from freezecli.base.operator_libraries import import_requested
from freezecli.base.origins import code_name
from freezecli.core.model import Source
from freezecli.jobs.job import Job
from freezecli.jobs.outputs import with_only
from freezecli.recipe.schema import Recipe
from freezecli.recipe.values import RANDOM_WEIGHTS

# The settings that a capture depends on.
CAPTURE_KEYS = {
    "args",
    "weights",
    "weights_key",
    "task",
    "parts",
    "inputs",
    "input_files",
    "quantize",
    "runtime",
}
# The module and the function that make each job.
JOBS = {
    ("freeze", Format.TORCHSCRIPT): ("freeze", "freeze_script"),
    ("freeze", Format.EXPORTED): ("freeze", "freeze_exported"),
    ("convert", Format.TORCHSCRIPT): ("programs", "convert"),
    ("convert", Format.EXPORTED): ("programs", "convert"),  # of a captured model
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


def shared_sources(
    path: Path,
    source_format: Format,
    recipe: Recipe,
    loaded: dict[Hashable, list[Source]],
    *,
    for_onnx: bool = True,
    output: Path | None = None,
) -> list[Source]:
    """Load a source or its parts, unless the last job read the same. `loaded` keeps that one."""
    key: Hashable = path.resolve(), recipe.device, recipe.trust, *recipe.imports
    if source_format in CAPTURED:
        key = key, for_onnx, recipe.model_dump_json(include=CAPTURE_KEYS)
        if source_format is Format.HUB:  # these decide whether examples are made from the built-in text
            key = key, bool(recipe.data), recipe.dtype
    else:
        key = key, stamp_of(path)
    if key not in loaded:
        loaded.clear()
        if source_format in CAPTURED:
            loaded[key] = _captured(path, recipe, for_onnx, output)
        else:
            loaded[key] = [load_source(path, source_format, recipe)]
    return loaded[key]


def _captured(path: Path, recipe: Recipe, for_onnx: bool, output: Path | None = None) -> list[Source]:
    from freezecli.formats.python.parts.choosing import only_parts
    from freezecli.formats.python.source import CapturedSource

    device = device_named(recipe.device)
    import_requested(recipe.imports, recipe.folder)
    if code_name(path) or path.is_file():
        from freezecli.formats.python.user_code import code_blueprints

        blueprints = code_blueprints(path, code_name(path), recipe, for_onnx=for_onnx)
        return [CapturedSource(blueprint, device, for_onnx=for_onnx, output=output) for blueprint in blueprints]
    try:
        from freezecli.formats.python.hub.parts import hub_blueprints
    except ImportError as error:
        hint = "Install freezecli with its extra, as in `pip install '.[hub]'`."
        raise UsageError(f"{path} needs a current transformers: {cause_of(error)}", hint) from error
    blueprints = hub_blueprints(path, recipe, output)
    if recipe.parts:
        blueprints = only_parts(blueprints, recipe.parts)
    return [CapturedSource(blueprint, device, for_onnx=for_onnx) for blueprint in blueprints]


def load_source(path: Path, source_format: Format, recipe: Recipe) -> Source:
    """Load a model to look at it. Of several parts, that is the last."""
    if source_format in CAPTURED:
        # Nothing is written from it, so it need not be trained.
        recipe = recipe.model_copy(update={"weights": recipe.weights or RANDOM_WEIGHTS})
        return _captured(path, recipe, for_onnx=True)[-1]
    device = device_named(recipe.device)
    import_requested(recipe.imports, recipe.folder)
    if source_format is not Format.ONNX:
        Records(path).check_sums()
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
    if recipe.keep_outputs:
        source = with_only(source, recipe.keep_outputs)
    job: Job = getattr(importlib.import_module(f"freezecli.jobs.{module}"), function)(source, recipe)
    return job
