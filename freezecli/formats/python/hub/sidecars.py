"""The files that go beside a hub model's output: its config, tokenizer and processor, and genai_config.json."""

import json
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freezecli.formats.python.hub.caching import PAST, PRESENT

# What transformers reads from a folder. An output that a user has put there is none of it.
MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".txt", ".model", ".jinja", ".py", ".spm"}
GENAI_CONFIG = "genai_config.json"
DEFAULT_CONTEXT = 2048


def is_the_models(path: Path) -> bool:
    return (
        path.is_file() and path.suffix in MODEL_SUFFIXES and path.name != GENAI_CONFIG and not path.name.startswith(".")
    )


@dataclass(frozen=True)
class Generating:
    inputs: list[str]
    layers: int
    cached_heads: int
    head_width: int


@dataclass(frozen=True)
class Sidecars:
    origin: Path
    # The config, and whichever of the generation config, tokenizer and processor there are.
    savers: Sequence[Any]
    generating: Generating | None

    def write(self, folder: Path, output_name: str, renames: Mapping[str, str]) -> None:
        for saver in filter(None, self.savers):
            saver.save_pretrained(folder)
        for path in list(folder.iterdir()):
            if path.is_dir():
                shutil.rmtree(path)
            elif (self.origin / path.name).is_file():
                # The author's own bytes, which older libraries can read too.
                shutil.copyfile(self.origin / path.name, path)
        if self.generating and output_name.endswith(".onnx"):
            config = self._genai_config(self.generating, output_name, renames)
            (folder / GENAI_CONFIG).write_text(json.dumps(config, indent=2) + "\n")

    def _genai_config(self, generating: Generating, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        config, generation = self.savers[0].get_text_config(), self.savers[1]
        inputs = {name: renames.get(name, name) for name in generating.inputs if not name.startswith(PAST)}
        inputs |= {f"past_{kind}_names": f"{PAST}.%d.{kind}" for kind in ("key", "value")}
        outputs = {"logits": renames.get("logits", "logits")}
        outputs |= {f"present_{kind}_names": f"{PRESENT}.%d.{kind}" for kind in ("key", "value")}
        decoder = {
            "filename": output_name,
            "session_options": {"provider_options": []},
            "inputs": inputs,
            "outputs": outputs,
            "hidden_size": config.hidden_size,
            "head_size": generating.head_width,
            "num_attention_heads": config.num_attention_heads,
            "num_key_value_heads": generating.cached_heads,
            "num_hidden_layers": generating.layers,
        }
        tokens = {name: getattr(generation, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
        tokens = {name: value for name, value in tokens.items() if value is not None}
        ends = tokens.setdefault("eos_token_id", config.vocab_size - 1)
        tokens.setdefault("pad_token_id", ends[0] if isinstance(ends, list) else ends)
        context = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        settings = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
        search = {name: value for name in settings if (value := getattr(generation, name, None)) is not None}
        return {
            "model": {
                "type": "decoder",
                "vocab_size": config.vocab_size,
                "context_length": context,
                **tokens,
                "decoder": decoder,
            },
            # The file reads the length of the past from the cache's shape.
            "search": {"max_length": context, "past_present_share_buffer": False, **search},
        }
