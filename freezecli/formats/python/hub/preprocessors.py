"""Load a model's tokenizer and processor. It has none only if it has no files for one."""

from typing import Any

import transformers

from freezecli.formats.python.hub.checkpoint import Checkpoint

TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt", "*.model", "*.spm", "*.tiktoken", "bpe.codes")


def find_tokenizer(checkpoint: Checkpoint, *, handles_text: bool) -> Any:
    """Without any file, transformers would make a tokenizer that knows only the special tokens."""
    patterns = [TOKENIZER_CONFIG, "tokenizer.json", "tekken.json"]
    if handles_text:
        patterns += VOCABULARIES
    if not checkpoint.fetch(*patterns):
        return None
    return load_tokenizer(checkpoint)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    with checkpoint.explaining_failures("the tokenizer of "):
        return checkpoint.load(transformers.AutoTokenizer)


def find_image_processor(checkpoint: Checkpoint, config: Any) -> Any:
    # timm keeps its preprocessing in the model's config.
    if not (_has_processor(checkpoint, "image_processor") or getattr(config, "pretrained_cfg", None)):
        return None
    with checkpoint.explaining_failures("the image processor of "):
        return checkpoint.load(transformers.AutoImageProcessor)


def find_feature_extractor(checkpoint: Checkpoint) -> Any:
    if not _has_processor(checkpoint, "feature_extractor", "audio_processor"):
        return None
    with checkpoint.explaining_failures("the feature extractor of "):
        return checkpoint.load(transformers.AutoFeatureExtractor)


def _has_processor(checkpoint: Checkpoint, *keys: str) -> bool:
    """It has a file of its own, or is a part of the whole processor's."""
    whole = checkpoint.settings("processor_config.json")
    return bool(checkpoint.fetch("preprocessor_config.json")) or any(key in whole for key in keys)
