"""The files with which onnxruntime-genai runs Whisper, the one encoder-decoder whose interface is that of our files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from freezecli.core.model import Sample
from freezecli.formats.python.hub.caching import PAST, PRESENT
from freezecli.formats.python.hub.genai import Generating, file_of, name_pattern
from freezecli.formats.python.hub.hub_model import HubModel
from freezecli.formats.python.hub.states import KEY, VALUE

AUDIO_CONFIG = "audio_processor_config.json"
WHISPER = "whisper"
# The runtime decodes every sound at this rate.
SAMPLING_RATE = 16000


def transcribing(hub: HubModel, first_call: Sample) -> Generating | None:
    model = hub.model
    if model.config.model_type != WHISPER:
        return None
    examples = hub.examples
    return Transcribing(model.config, model.generation_config, examples.tokenizer, first_call, examples.processor)


@dataclass(frozen=True)
class Transcribing(Generating):
    extractor: Any

    def objection(self) -> str | None:
        if self.extractor is None or self.tokenizer is None:
            return "it needs a feature extractor and a tokenizer"
        if self.extractor.sampling_rate != SAMPLING_RATE:
            return f"it needs sounds at {SAMPLING_RATE} Hz"
        return super().objection()

    def files(self, output_name: str, renames: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        files = super().files(output_name, renames)
        return files | {AUDIO_CONFIG: {"feature_extraction": {"sequence": self._audio_steps()}}}

    def settings(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        settings = super().settings(output_name, renames)
        settings["model"]["encoder"] = self._encoder(output_name, renames)
        return settings

    def _family(self) -> str:
        return WHISPER

    def _encoder(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        config = self.config
        outputs = {"encoder_hidden_states": renames.get("last_hidden_state", "last_hidden_state")}
        for kind in (KEY, VALUE):
            outputs[f"cross_present_{kind}_names"] = name_pattern(f"{PAST}.%d.encoder.{kind}", renames)
        inputs = {"audio_features": renames.get("input_features", "input_features")}
        sizes = self._sizes(config.encoder_attention_heads, config.encoder_layers)
        return {"filename": file_of("encoder", output_name), "inputs": inputs, "outputs": outputs, **sizes}

    def _decoder(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        inputs = {"input_ids": renames.get("input_ids", "input_ids")}
        outputs = {"logits": renames.get("logits", "logits")}
        for kind in (KEY, VALUE):
            inputs[f"past_{kind}_names"] = name_pattern(f"{PAST}.%d.decoder.{kind}", renames)
            inputs[f"cross_past_{kind}_names"] = name_pattern(f"{PAST}.%d.encoder.{kind}", renames)
            outputs[f"present_{kind}_names"] = name_pattern(f"{PRESENT}.%d.decoder.{kind}", renames)
        sizes = self._sizes(self.config.decoder_attention_heads, self.config.decoder_layers)
        return {"filename": file_of("decoder", output_name), "inputs": inputs, "outputs": outputs, **sizes}

    def _sizes(self, heads: int, layers: int) -> dict[str, Any]:
        return {
            "session_options": {"provider_options": []},
            "hidden_size": self.config.d_model,
            "head_size": self.config.d_model // heads,
            "num_attention_heads": heads,
            "num_key_value_heads": heads,
            "num_hidden_layers": layers,
        }

    def _audio_steps(self) -> list[dict[str, Any]]:
        extractor = self.extractor
        frames = {"n_fft": extractor.n_fft, "hop_length": extractor.hop_length}
        bands = {"chunk_size": extractor.chunk_length, "n_mel": extractor.feature_size}
        steps: list[dict[str, Any]] = [
            {"name": "audio_decoder", "type": "AudioDecoder"},
            {"name": "STFT", "type": "STFTNorm", "attrs": frames | {"frame_length": extractor.n_fft}},
            {"name": "log_mel_spectrogram", "type": "LogMelSpectrum", "attrs": frames | bands},
        ]
        return [{"operation": step} for step in steps]
