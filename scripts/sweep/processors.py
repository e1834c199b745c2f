"""An architecture's own image processor and feature extractor, shrunk to suit its tiny model."""

import json
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import feature_extraction_auto, image_processing_auto

from sweep.settings import PROCESSOR_SETTINGS, PROCESSOR_SIZES, SECONDS_OF_A_WINDOW

# The processor's name for a setting that it shares with the model, and the model's names.
SHARED = {
    "patch_size": ("patch_size",),
    "encoder_patch_size": ("patch_size",),
    "temporal_patch_size": ("temporal_patch_size", "patch_temporal"),
    "merge_size": ("spatial_merge_size", "merge_size"),
    "pooling_kernel_size": ("pooling_kernel_size",),
    "image_grid_pinpoints": ("image_grid_pinpoints",),
    "feature_size": ("num_mel_bins", "feature_size"),
}
# The least and the most pixels of a picture that keeps its proportions.
AREAS = (16 * 16, 64 * 96)


def number(size: object, default: int) -> int:
    if isinstance(size, list | tuple):
        return int(size[0])
    return size if isinstance(size, int) else default


def image_processor_for(config: Any) -> Any:
    names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type) or {}
    holder = getattr(config, "encoder", config)
    vision = getattr(holder, "vision_config", None) or getattr(config, "vq_config", None) or holder
    name = names.get("torchvision") or names.get("pil")
    if name is None and vision.model_type == "timm_wrapper":
        name = "CLIPImageProcessor"  # such a tower's config has no size of pictures
    return _shrunk(name, vision, config)


def feature_extractor_for(config: Any) -> Any:
    names = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES
    audio = getattr(config, "audio_config", None) or config
    name = names.get(config.model_type) or names.get(audio.model_type.removesuffix("_encoder"))
    return _shrunk(name, audio, config)


def save(processors: dict[str, Any], folder: Path) -> None:
    """As a whole processor keeps its parts. Each alone would take the other's file."""
    if processors:
        settings = {name: json.loads(processor.to_json_string()) for name, processor in processors.items()}
        (folder / "processor_config.json").write_text(json.dumps(settings))


def _shrunk(class_name: str | None, tower: Any, config: Any) -> Any:
    """None if there is none, or if it needs a library that is missing."""
    if class_name is None:
        return None
    cls = getattr(transformers, class_name)
    try:
        defaults = cls().to_dict()
    except ImportError:
        return None
    side = number(getattr(tower, "image_size", None) or getattr(tower, "resolution", None), 32)
    changes = {name: size for name, size in PROCESSOR_SIZES.items() if defaults.get(name) is not None}
    for name, default in defaults.items():
        if name in SHARED:
            sizes = [getattr(holder, key, None) for holder in (tower, config) for key in SHARED[name]]
            if size := next(filter(None, sizes), None):
                changes[name] = dict.fromkeys(default, size) if isinstance(default, dict) else size
        elif name.endswith("size") and isinstance(default, dict):
            changes[name] = _sides(name, default, side)
    if "n_samples" in defaults:
        changes["chunk_length"] = SECONDS_OF_A_WINDOW
    return cls(**changes | PROCESSOR_SETTINGS.get(class_name, {}))


def _sides(name: str, default: dict[str, int], side: int) -> dict[str, int]:
    if max(default.values()) > 10_000:
        return dict(zip(sorted(default, key=default.__getitem__), AREAS, strict=True))
    if name == "size" and list(default) == ["longest_edge"]:
        return {"longest_edge": 2 * side}
    return dict.fromkeys(default, side)
