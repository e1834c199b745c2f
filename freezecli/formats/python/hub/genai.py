"""genai_config.json, with which onnxruntime-genai runs a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from freezecli.base.names import listing
from freezecli.core.model import Sample
from freezecli.formats.python.hub.caching import PAST, PRESENT
from freezecli.formats.python.hub.examples import context_length
from freezecli.formats.python.hub.states import CONVOLUTION, KEY, RECURRENCE, VALUE

GENAI_CONFIG = "genai_config.json"
# The runtime's words for the states that it keeps.
STATE_NAMES = {KEY: "key", VALUE: "value", CONVOLUTION: "conv", RECURRENCE: "recurrent"}
# The one length at which it knows frequencies to switch.
PHI_SWITCH = 4096
# For a model that sets no limit. The runtime needs one.
DEFAULT_CONTEXT = 2048
# The settings that both libraries know, with transformers' defaults, which are not all the runtime's.
SEARCH_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
    "diversity_penalty": 0.0,
    "early_stopping": False,
}
# The settings that only transformers knows, each with the value at which it does nothing.
UNKNOWN_SETTINGS: dict[str, object] = {
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "num_beam_groups": 1,
    "bad_words_ids": [],
    "sequence_bias": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": [],
}


@dataclass(frozen=True)
class Generating:
    """A decoder, as far as the runtime has to know it."""

    config: Any
    generation_config: Any
    tokenizer: Any
    inputs: Sample

    def objection(self) -> str | None:
        """Why the runtime cannot run it."""
        if unknown := sorted(self._layers_by_state().keys() - STATE_NAMES.keys()):
            return f"it keeps no state such as {unknown[0]}"
        if not self._shapes(KEY):
            return "it needs a layer with keys and values"
        if self._shapes(KEY) != self._shapes(VALUE):
            return "it needs keys and values of one shape"
        layers = self._layers_by_state()
        if self._family() == "lfm2" and set(layers[KEY]) & set(layers[CONVOLUTION]):
            return "it keeps no convolution beside a layer's keys and values"
        if not self._tokens("eos_token_id"):
            return "it needs an end token, and the model has none"
        return None

    def warnings(self) -> list[str]:
        if objection := self.objection():
            return [f"{GENAI_CONFIG} is not written, since onnxruntime-genai cannot run this model: {objection}"]
        lost = []
        for name, idle in UNKNOWN_SETTINGS.items():
            if getattr(self.generation_config, name, None) not in (None, idle):
                lost.append(name)
        if lost:
            return [f"{GENAI_CONFIG} lacks {listing(lost)}, since onnxruntime-genai has no such setting"]
        return []

    def files(self, output_name: str, renames: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        """The content of each JSON file that the runtime reads."""
        return {GENAI_CONFIG: self.settings(output_name, renames)}

    def settings(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        config = self.config.get_text_config()
        context = context_length(config) or DEFAULT_CONTEXT
        model = {"type": self._family(), "vocab_size": config.vocab_size, "context_length": context}
        if starts := self._tokens("bos_token_id"):
            model["bos_token_id"] = starts[0]
        ends = self._tokens("eos_token_id")
        model["eos_token_id"] = ends[0] if len(ends) == 1 else ends
        model["pad_token_id"] = (self._tokens("pad_token_id") or ends)[0]
        model["decoder"] = self._decoder(output_name, renames)
        return {"model": model, "search": self._search(context)}

    def _family(self) -> str:
        """The runtime has code of its own for convolutions without a recurrence, and for Phi-3's long context."""
        kinds = self._layers_by_state()
        if CONVOLUTION in kinds and RECURRENCE not in kinds:
            return "lfm2"
        # As transformers does, it then fills the cache anew when the rotary frequencies switch.
        if self.config.model_type == "phi3" and self.config.original_max_position_embeddings == PHI_SWITCH:
            return "phi3"
        return "decoder"

    def _cache(self) -> Sample:
        return {name: tensor for name, tensor in self.inputs.items() if name.startswith(PAST)}

    def _layers_by_state(self) -> dict[str, list[int]]:
        layers: dict[str, list[int]] = {}
        for name in self._cache():
            _, number, *_, kind = name.split(".")
            layers.setdefault(kind, []).append(int(number))
        return layers

    def _shapes(self, kind: str) -> list[tuple[int, ...]]:
        return [tuple(tensor.shape) for name, tensor in self._cache().items() if name.endswith(f".{kind}")]

    def _tokens(self, name: str) -> list[int]:
        """A generation config need not repeat the tokens of the model's. A default may lie outside the vocabulary."""
        config = self.config.get_text_config()
        for holder in (self.generation_config, self.config, config, self.tokenizer):
            tokens = getattr(holder, name, None)
            if not isinstance(tokens, list | tuple):
                tokens = [tokens]
            if known := [token for token in tokens if isinstance(token, int) and 0 <= token < config.vocab_size]:
                return known
        return []

    def _decoder(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        config = self.config.get_text_config()
        cache = self._cache()
        layers = self._layers_by_state()
        _, heads, _, width = self._shapes(KEY)[0]
        inputs = {name: renames.get(name, name) for name in self.inputs if name not in cache}
        outputs = {"logits": renames.get("logits", "logits")}
        for kind, numbers in layers.items():
            inputs[f"past_{STATE_NAMES[kind]}_names"] = name_pattern(f"{PAST}.%d.{kind}", renames, numbers[0])
            outputs[f"present_{STATE_NAMES[kind]}_names"] = name_pattern(f"{PRESENT}.%d.{kind}", renames, numbers[0])
        count = max(map(max, layers.values())) + 1
        decoder = {
            "filename": output_name,
            "session_options": {"provider_options": []},
            "inputs": inputs,
            "outputs": outputs,
            "hidden_size": config.hidden_size,
            "head_size": width,
            "num_attention_heads": config.num_attention_heads,
            "num_key_value_heads": heads,
            "num_hidden_layers": count,
        }
        if self._family() == "lfm2":
            decoder["layer_types"] = ["full_attention" if number in layers[KEY] else "conv" for number in range(count)]
            decoder["conv_cache_size"] = self._shapes(CONVOLUTION)[0][-1]
        return decoder

    def _search(self, context: int) -> dict[str, Any]:
        search: dict[str, Any] = {
            "max_length": min(self.generation_config.max_length or context, context),
            # The file reads the length of the past from the cache's shape.
            "past_present_share_buffer": False,
        }
        for name, default in SEARCH_DEFAULTS.items():
            value = getattr(self.generation_config, name, None)
            search[name] = default if value is None else value
        search["early_stopping"] = search["early_stopping"] is True  # it may also be "never"
        search["top_k"] = min(search["top_k"], self.config.get_text_config().vocab_size)
        return search


def file_of(part: str, output_name: str) -> str:
    return f"{Path(output_name).stem}.{part}.onnx"


def name_pattern(pattern: str, renames: Mapping[str, str], first_layer: int = 0) -> str:
    """The runtime fills in each layer's number."""
    first = pattern % first_layer
    return renames.get(first, first).replace(str(first_layer), "%d", 1)
