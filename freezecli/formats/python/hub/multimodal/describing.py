"""The files with which onnxruntime-genai runs a model of pictures and text. It has code of its own for each family."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from freezecli.formats.python.hub.genai import Generating, file_of
from freezecli.formats.python.hub.multimodal.generating import DECODER, EMBEDDING, Chain
from freezecli.formats.python.hub.multimodal.towers import VISION

# The runtime's default is the name of transformers' own file.
PICTURE_CONFIG = "genai_processor_config.json"
# The runtime's name for each model type that has been run in it.
FAMILIES = {"qwen2_vl": "qwen2_5_vl", "qwen2_5_vl": "qwen2_5_vl", "qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5"}
# The runtime spells a picture's place with these.
MARKS = {"vision_start_token_id": "<|vision_start|>", "image_token_id": "<|image_pad|>"}


@dataclass(frozen=True)
class Describing(Generating):
    chain: Chain
    image_processor: Any

    def objection(self) -> str | None:
        if self.chain.type_inputs:
            return f"it gives a decoder no {self.chain.type_inputs[0]}, without which the results differ"
        if self.config.model_type not in FAMILIES:
            return f"with pictures or sounds, only {', '.join(FAMILIES)} are known to be right in it"
        if self.image_processor is None or self.tokenizer is None:
            return "it needs an image processor and a tokenizer"
        for key, mark in MARKS.items():
            if self.tokenizer.convert_tokens_to_ids(mark) != getattr(self.config, key):
                return f"it needs {key} to be the token {mark}"
        return super().objection()

    def files(self, output_name: str, renames: Mapping[str, str]) -> dict[str, dict[str, Any]]:
        steps = {"name": "qwen2_5_image_processor", "transforms": self._picture_steps()}
        return super().files(output_name, renames) | {PICTURE_CONFIG: {"processor": steps}}

    def settings(self, output_name: str, renames: Mapping[str, str]) -> dict[str, Any]:
        def part(name: str, inputs: list[str], output: str) -> dict[str, Any]:
            return {
                "filename": file_of(name, output_name),
                "inputs": {each: renames.get(each, each) for each in inputs},
                "outputs": {output: renames.get(output, output)},
            }

        settings = super().settings(output_name, renames)
        model = settings["model"]
        for key in (*MARKS, "video_token_id"):
            model[key] = getattr(self.config, key)
        [use] = self.chain.towers
        model["vision"] = part(VISION.part, list(use.inputs), VISION.features) | {
            "config_filename": PICTURE_CONFIG,
            "spatial_merge_size": self.image_processor.merge_size,
            "patch_size": self.image_processor.patch_size,
        }
        model["embedding"] = part(EMBEDDING, ["input_ids", VISION.features], "inputs_embeds")
        # It takes this for the width of the features and the embeddings.
        model["decoder"] |= {"filename": file_of(DECODER, output_name), "hidden_size": use.width}
        return settings

    def _family(self) -> str:
        return FAMILIES[self.config.model_type]

    def _picture_steps(self) -> list[dict[str, Any]]:
        processor = self.image_processor
        blocks = {"patch_size": processor.patch_size, "merge_size": processor.merge_size}
        areas = {"min_pixels": processor.size["shortest_edge"], "max_pixels": processor.size["longest_edge"]}
        # It wants a height and a width, though it then works out its own.
        resizing = {"smart_resize": 1, "height": 1, "width": 1, "interpolation": "CUBIC"}
        steps = {
            "DecodeImage": {"color_space": "RGB"},
            "Resize": resizing | areas | blocks,
            "Rescale": {"rescale_factor": processor.rescale_factor},
            "Normalize": {"mean": processor.image_mean, "std": processor.image_std},
            "PatchImage": blocks | {"temporal_patch_size": processor.temporal_patch_size},
        }
        return [{"operation": {"name": kind, "type": kind, "attrs": attrs}} for kind, attrs in steps.items()]
