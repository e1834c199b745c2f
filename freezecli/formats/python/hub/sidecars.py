"""The files that go beside a hub model's output: its config, tokenizer and processor, and an embedder's stages.

They are the author's own files, which older libraries can read too, and are changed only where they have to be.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from freezecli.formats.python.hub.checkpoint import CONFIG, MODULES, Checkpoint
from freezecli.formats.python.hub.embedders import Embedder
from freezecli.formats.python.hub.genai import Generating
from freezecli.formats.python.hub.local_paths import without_local_paths
from freezecli.formats.python.hub.preprocessors import TOKENIZER_CONFIG, VOCABULARIES, load_tokenizer

GENERATION_CONFIG, FAST_TOKENIZER = "generation_config.json", "tokenizer.json"
# Not whatever lies in the folder: that may be a training log, or somebody's notes.
CUSTOMARY = (
    CONFIG,
    GENERATION_CONFIG,
    "*processor_config.json",
    "audio_tokenizer_config.json",
    TOKENIZER_CONFIG,
    FAST_TOKENIZER,
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "alphabet.json",
    "language_model/*",
)


def files_to_copy(
    checkpoint: Checkpoint, config: Any, tokenizer: Any, processor: Any, embedder: Embedder | None
) -> dict[str, Path]:
    """By their names beside the output. A transformer's subfolder is not kept, since its files go with the model."""
    paths = checkpoint.fetch(*CUSTOMARY)
    if tokenizer is not None:
        names = [*tokenizer.vocab_files_names.values(), *tokenizer.init_kwargs.get("fast_tokenizer_files", ())]
        paths += checkpoint.fetch(*VOCABULARIES, *(Path(name).name for name in names))
    if checkpoint.trust:
        paths += checkpoint.present(*_own_code(config, tokenizer, processor))
    files = {path.relative_to(checkpoint.folder).as_posix(): path for path in paths}
    if embedder:
        files |= embedder.files
    return files


def _own_code(*parts: Any) -> list[str]:
    """The names of the Python files without which these cannot be loaded. The model's code is not among them."""
    with tempfile.TemporaryDirectory() as folder:
        for part in filter(None, parts):
            part.save_pretrained(folder)
        return [path.name for path in Path(folder).glob("*.py")]


@dataclass(frozen=True)
class Sidecars:
    checkpoint: Checkpoint
    copied: Mapping[str, Path]
    generation_config: Any
    tokenizer: Any
    is_decoder: bool
    # Only if genai_config.json is to be written.
    generating: Generating | None

    def write(self, folder: Path, output_name: str, renames: Mapping[str, str]) -> None:
        for name, path in self.copied.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        if self.generation_config is not None and GENERATION_CONFIG not in self.copied:
            self.generation_config.to_json_file(folder / GENERATION_CONFIG)
        if getattr(self.tokenizer, "is_fast", False) and FAST_TOKENIZER not in self.copied:
            # Loaded anew, since a tokenizer remembers how it last truncated and padded.
            load_tokenizer(self.checkpoint).backend_tokenizer.save(str(folder / FAST_TOKENIZER))
        if self.is_decoder and self.tokenizer is not None:
            _name_the_class(folder / TOKENIZER_CONFIG, self.tokenizer)
        if MODULES in self.copied and self.checkpoint.subfolder:
            rows = json.loads((folder / MODULES).read_bytes())
            rows[0]["path"] = ""
            _write_json(folder / MODULES, rows)
        for path in folder.rglob("*.json"):
            if "config" in path.name:
                _remove_local_paths(path)
        if self.generating and output_name.endswith(".onnx"):
            for name, content in self.generating.files(output_name, renames).items():
                _write_json(folder / name, content)


def _name_the_class(path: Path, tokenizer: Any) -> None:
    """transformers can tell a tokenizer's class from the model's config. onnxruntime-genai cannot."""
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    named = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    is_generic = type(tokenizer) is transformers.PreTrainedTokenizerFast
    is_retired = is_generic and not hasattr(transformers, named)
    if named and not is_retired:
        return
    # The name that all releases know.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast" if is_generic else type(tokenizer).__name__
    for role, token in tokenizer.special_tokens_map.items():
        settings.setdefault(role, token)
    _write_json(path, settings)


def _remove_local_paths(path: Path) -> None:
    try:
        settings = json.loads(path.read_bytes())
    except ValueError:
        return  # the model was loaded without it, so nothing reads it
    cleaned = without_local_paths(settings)
    if json.dumps(cleaned) != json.dumps(settings):
        _write_json(path, cleaned)


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
