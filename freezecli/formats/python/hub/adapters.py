"""Merge an adapter into its base model. The result is a temporary folder, which is then read as any other model's."""

import dataclasses
import shutil
from pathlib import Path

import transformers

from freezecli.base.errors import UnsupportedError, UsageError, cause_of
from freezecli.base.mapping import TemporaryFiles
from freezecli.base.origins import HUB_PREFIX
from freezecli.base.room import scratch_folder
from freezecli.base.staging import staged
from freezecli.formats.python.hub.checkpoint import (
    ADAPTER_CONFIG,
    CONFIG,
    SMALL_FILES,
    WEIGHT_FILES,
    Checkpoint,
    find_checkpoint,
)
from freezecli.formats.python.hub.embedders import Embedder
from freezecli.formats.python.hub.preprocessors import TOKENIZER_CONFIG, VOCABULARIES

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_FILES = ("tokenizer*", "tekken.json", "special_tokens_map.json", "added_tokens.json", *VOCABULARIES)
SHARD_SIZE = "1GB"


def with_adapter_merged(checkpoint: Checkpoint, embedder: Embedder | None, output: Path | None) -> Checkpoint:
    """The checkpoint itself if it has no adapter. `output` is where a job is going to write the model."""
    if not checkpoint.fetch(ADAPTER_CONFIG):
        return checkpoint
    try:
        from freezecli.formats.python.hub.merging import merged_model
    except ImportError as error:
        hint = "Install freezecli with its extra, as in `pip install '.[adapters]'`."
        raise UsageError(f"the adapter of {checkpoint.name} needs peft: {cause_of(error)}", hint) from error
    checkpoint.fetch(*SMALL_FILES)
    if not any(checkpoint.fetch(name) for name in ADAPTER_WEIGHTS):
        raise UsageError(f"{checkpoint.name} lacks {ADAPTER_WEIGHTS[0]}", "Fetch or save the whole adapter again.")
    base = _base_of(checkpoint)
    base.fetch(*SMALL_FILES)

    temporary = TemporaryFiles()
    model, weights = merged_model(checkpoint, base, embedder)
    scratch = scratch_folder(checkpoint.name, sum(weight.nbytes for weight in model.parameters()), output)
    merged = dataclasses.replace(
        checkpoint,
        root=temporary.add(staged(scratch / "merged")),
        repository=None,
        listed=None,
        warnings=[*checkpoint.warnings, *base.warnings],
        made_from=[*checkpoint.present(ADAPTER_CONFIG), *_files_of(checkpoint), *_files_of(base)],
        temporary=temporary,
    )
    model.save_pretrained(merged.folder, state_dict=weights, max_shard_size=SHARD_SIZE)
    _copy_small_files(checkpoint, base, merged.folder)
    return merged


def _base_of(adapter: Checkpoint) -> Checkpoint:
    """As transformers has it, a folder that holds a model too is its own base."""
    own_weights = [path for path in adapter.present(*WEIGHT_FILES) if "model" in path.name]
    has_a_model = adapter.present(CONFIG) and any(path.name not in ADAPTER_WEIGHTS for path in own_weights)
    if adapter.repository is None and has_a_model:
        return adapter
    settings = adapter.settings(ADAPTER_CONFIG)
    name = settings.get("base_model_name_or_path")
    hint = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base model's folder, or to its OWNER/NAME."
    if not name or not isinstance(name, str):
        raise UsageError(f"the adapter of {adapter.name} names no base model", hint)
    # A stranger's adapter has no business in local folders.
    places = [Path(name), adapter.folder / name] if adapter.repository is None else []
    place = next((place for place in places if place.is_dir()), None)
    if place is None and (Path(name).is_absolute() or name.startswith(".") or name.count("/") > 1):
        raise UsageError(f"the base model of {adapter.name} is not at {name}", hint)
    if place is None:
        revision = f"@{settings['revision']}" if settings.get("revision") else ""
        place = Path(f"{HUB_PREFIX}{name}{revision}")
    try:
        base = find_checkpoint(place, trust=adapter.trust)
    except UsageError as error:
        raise UsageError(
            f"cannot get the base model of {adapter.name}: {error.message}", f"{error.hint} {hint}"
        ) from error
    if base.fetch(ADAPTER_CONFIG):
        hint = "Merge that one with peft's `merge_and_unload()`, save it, and name the new folder as the base."
        raise UnsupportedError(f"{name}, the base model of {adapter.name}, has an adapter too", hint)
    return base


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    return checkpoint.present(*SMALL_FILES, *WEIGHT_FILES)


def _copy_small_files(adapter: Checkpoint, base: Checkpoint, folder: Path) -> None:
    """The adapter's own files win. The files of two tokenizers are never mixed."""
    inherited = set(base.present(*SMALL_FILES))
    if adapter.present(TOKENIZER_CONFIG):
        inherited -= set(base.present(*TOKENIZER_FILES))
    files = {path.relative_to(base.folder): path for path in inherited}
    files |= {path.relative_to(adapter.folder): path for path in adapter.present(*SMALL_FILES)}
    for name, path in files.items():
        if name.name not in (CONFIG, ADAPTER_CONFIG, transformers.utils.SAFE_WEIGHTS_INDEX_NAME):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
