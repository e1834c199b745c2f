"""Shrink an architecture's default configuration, and keep every kind of layer that it has."""

import copy
import re
from typing import Any

import torch
import transformers

from sweep.settings import LAYER_COUNTS, LAYER_NUMBERS, SETTINGS, SIZES, TOWERS, UNSET_SIZES, VOCABULARY

MOST_PARAMETERS = 30_000_000
MOST_LAYERS = 4
USUAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
# Sizes that stay equal to another if they are by default.
TIED = {"num_key_value_heads": "num_attention_heads", "head_dim": "qk_rope_head_dim"}
TOKEN = re.compile(r".*_token_(id|index)|im_\w+_id|\w+_patch_id")
# Published models have these tokens, though their defaults may not.
PLACE = re.compile(r"(image|audio)_token_(id|index)")


def tiny_model(class_name: str) -> Any:
    cls = getattr(transformers, class_name)
    config = tiny_config(cls.config_class)
    if class_name.endswith(("ForCausalLM", "LMHeadModel", "Decoder")) and hasattr(config, "is_decoder"):
        config.is_decoder = True
        if hasattr(config, "add_cross_attention"):
            config.add_cross_attention = False
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = USUAL_TOKENS["decoder_start_token_id"]
    if class_name.endswith("EncoderDecoderModel"):
        config.decoder.update({"is_decoder": True, "add_cross_attention": True})
    with torch.device("meta"):
        count = cls(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = cls(config).eval()
    # As initialized, attention is even and many gates are shut, which would hide faults.
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data += 0.15 * torch.randn_like(parameter)
    return model


def tiny_config(cls: Any) -> Any:
    return cls(**_changes(cls(), SETTINGS.get(cls.model_type, {}), {}))


def _changes(default: Any, settings: dict[str, Any], tokens: dict[str, int]) -> dict[str, Any]:
    """`tokens` has the special tokens so far, so that the parts of a model agree on them."""
    changes: dict[str, Any] = {}
    for name, value in vars(default).items():
        if value is None and name in TOWERS.get(default.model_type, ()):
            value = default.sub_configs[name]()
        if isinstance(value, transformers.PreTrainedConfig):
            own = SETTINGS.get(value.model_type, {}) | settings.get(name, {})
            changes[name] = {"model_type": value.model_type, **_changes(value, own, tokens)}
        elif TOKEN.fullmatch(name) and (value is not None or name in USUAL_TOKENS or PLACE.fullmatch(name)):
            changes[name] = _token(name, tokens)
        elif name.endswith("_token_ids") and value:
            changes[name] = [_token(f"{name}{number}", tokens) for number in range(len(value))]
        elif (size := _size(name, value)) is not None:
            changes[name] = size
    for name, other in TIED.items():
        if name in changes and other in changes and vars(default)[name] == vars(default).get(other):
            changes[name] = changes[other]
    changes |= _layers(default)
    changes |= _rotary(default, changes | settings)
    for name, value in settings.items():
        if not isinstance(vars(default).get(name), transformers.PreTrainedConfig):
            changes[name] = value
    return changes


def _token(name: str, tokens: dict[str, int]) -> int:
    if name in USUAL_TOKENS:
        return USUAL_TOKENS[name]
    return tokens.setdefault(name.replace("_index", "_id"), VOCABULARY - 1 - len(tokens))


def _size(name: str, value: object) -> int | None:
    if value is None:
        return UNSET_SIZES.get(name)
    if type(value) is not int:
        return None
    for pattern, size in SIZES.items():
        if re.fullmatch(pattern, name):
            return min(size, value)
    return None


def _layers(default: Any) -> dict[str, Any]:
    """The first layer of each kind, and at least two."""
    settings = vars(default)
    counts = [name for name in LAYER_COUNTS if type(settings.get(name)) is int]
    if not counts:
        return {}
    count = settings[counts[0]]
    lists = {name: value for name, value in settings.items() if isinstance(value, list | tuple)}
    numbers = {name: value for name, value in lists.items() if LAYER_NUMBERS.fullmatch(name)}
    by_layer = {name: value for name, value in lists.items() if len(value) == count > 2 and name not in numbers}
    first_of_kind: dict[str, int] = {}
    for layer in range(count):
        kind = [value[layer] for value in by_layer.values()], [layer in value for value in numbers.values()]
        first_of_kind.setdefault(repr(kind), layer)
    kept = sorted(first_of_kind.values())[:MOST_LAYERS]
    if len(kept) == 1:
        kept = list(range(min(count, 2)))
    changes: dict[str, Any] = {name: min(settings[name], 2) for name in counts}
    changes[counts[0]] = len(kept)
    for name, value in by_layer.items():
        changes[name] = [value[layer] for layer in kept]
    for name, value in numbers.items():
        changes[name] = [place for place, layer in enumerate(kept) if layer in value]
    return changes


def _rotary(default: Any, changes: dict[str, Any]) -> dict[str, Any]:
    """A model with three-axis positions deals its frequencies out among the axes."""
    parameters = vars(default).get("rope_parameters")
    if not parameters or "mrope_section" not in parameters:
        return {}
    frequencies = int(changes.get("head_dim", 16) * parameters.get("partial_rotary_factor", 1)) // 2
    third = max(frequencies // 3, 1)
    return {"rope_parameters": parameters | {"mrope_section": [third, third, max(frequencies - 2 * third, 0)]}}
