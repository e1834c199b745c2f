"""Inputs for a model, made by its own tokenizer or processor."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor

from freezecli.base.errors import UnsupportedError
from freezecli.core.model import FreeAxes, Sample
from freezecli.formats.python.hub.loading import Checkpoint

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").splitlines()
BATCH = sympy.Symbol("batch")
VERIFIED_TOKENS, CALIBRATED_TOKENS = 24, 128
TEXTS_IN_A_CALL = 4
PICTURE_SIDE = 224
TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")


class Examples:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint = checkpoint
        self._config = model.config.get_text_config()
        self.accepted = set(inspect.signature(model.forward).parameters)
        self.main_input: str = model.main_input_name
        tokenizer = checkpoint.optional("AutoTokenizer")
        # Without any file, transformers makes a tokenizer that knows only the special tokens.
        has_files = any(any(checkpoint.folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        self.tokenizer = tokenizer if has_files else None
        # As CLIP does. A model that generates from pictures needs places for them in its text.
        self._pairs_text_with_pictures = {"input_ids", "pixel_values"} <= self.accepted and not model.can_generate()
        self.processor: Any = None
        if self.main_input == "pixel_values" or self._pairs_text_with_pictures:
            self.processor = checkpoint.optional("AutoImageProcessor")
        elif self.main_input != "input_ids":
            self.processor = checkpoint.optional("AutoFeatureExtractor")
        towers = (getattr(model.config, name, None) for name in ("vision_config", "encoder"))
        self._vision = next(filter(None, towers), model.config)

    @property
    def is_real(self) -> bool:
        return self.main_input == "input_ids" and self.tokenizer is not None

    @property
    def origin(self) -> str:
        return "from tokenized text" if self.is_real else "made up"

    def to_verify(self) -> list[Sample]:
        """Text is padded on the right and then on the left."""
        if self.main_input == "input_ids" or self._pairs_text_with_pictures:
            pictures = self._pictures() if self._pairs_text_with_pictures else {}
            return [self.tokenized(PROSE[:2], VERIFIED_TOKENS, side) | pictures for side in ("right", "left")]
        if self.main_input == "pixel_values":
            return [self._pictures()]
        if self.main_input in ("input_features", "input_values"):
            return [self._sounds()]
        hint = "Write a function that builds it, and name that as net.py:function with --input."
        raise UnsupportedError(f"no inputs are known for '{self.main_input}' of {self._checkpoint.name}", hint)

    def to_calibrate(self) -> list[Sample]:
        starts = range(0, len(PROSE), TEXTS_IN_A_CALL) if self.is_real and not self._pairs_text_with_pictures else ()
        return [self.tokenized(PROSE[start : start + TEXTS_IN_A_CALL], CALIBRATED_TOKENS, "right") for start in starts]

    def free_axes(self, sample: Sample, length: str = "length") -> FreeAxes:
        """Capturing fixes those that the model does not let vary."""
        names = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
        names["input_features"] = {}
        if self._pairs_text_with_pictures:
            names["pixel_values"][0] = names["pixel_mask"][0] = "pictures"
        return {
            name: {0: BATCH} | {axis: sympy.Symbol(label) for axis, label in names.get(name, {1: length}).items()}
            for name in sample
        }

    def longest(self, wanted: int) -> int:
        """Some models keep their first positions for special uses."""
        return min(wanted, max((getattr(self._config, "max_position_embeddings", None) or math.inf) - 2, 2))  # type: ignore[return-value]

    def tokenized(self, texts: Sequence[str], length: int, side: str) -> Sample:
        if self.tokenizer is None:
            rows = [{"input_ids": self._made_up_ids(text)[: self.longest(length)]} for text in texts]
        else:
            rows = [self.tokenizer(text, truncation=True, max_length=self.longest(length)) for text in texts]
        rows = [{"attention_mask": [1] * len(row["input_ids"]), **row} for row in rows]
        padding = getattr(self.tokenizer, "pad_token_id", None) or getattr(self._config, "pad_token_id", None) or 0
        names = [name for name in ("input_ids", "attention_mask", "token_type_ids") if name in rows[0]]
        return {
            name: torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row[name]) for row in rows], True, max(padding, 0) * (name == "input_ids"), side
            )
            for name in names
            if name in self.accepted
        }

    def _made_up_ids(self, text: str) -> list[int]:
        """One for each word, clear of the special tokens, and then the one that ends a text."""
        size, end = self._config.vocab_size, getattr(self._config, "eos_token_id", None)
        ids = [size // 4 + sum(word.encode()) % (size // 2) for word in text.split()][
            : self.longest(VERIFIED_TOKENS) - 1
        ]
        return [*ids, end] if isinstance(end, int) and 0 <= end < size else ids

    def _pictures(self) -> Sample:
        side = getattr(self._vision, "image_size", PICTURE_SIDE)
        sides, channels = [side] * 2 if isinstance(side, int) else side, getattr(self._vision, "num_channels", 3)
        chance = torch.Generator().manual_seed(0)
        blotches = torch.nn.functional.interpolate(
            torch.rand(2, channels, 9, 9, generator=chance), sides, mode="bilinear"
        )
        pictures = 0.9 * blotches + 0.1 * torch.rand(blotches.shape, generator=chance)
        if self.processor is None:
            return {"pixel_values": 4 * pictures - 2}
        return self._processed(list((255 * pictures).byte().permute(0, 2, 3, 1).numpy()))

    def _sounds(self) -> Sample:
        rate = getattr(self.processor, "sampling_rate", 16000)
        times, chance = torch.arange(rate) / rate, torch.Generator().manual_seed(0)
        sounds = [
            0.3 * (pitch * times * (1 + times)).sin() + 0.02 * torch.randn(rate, generator=chance)
            for pitch in (900, 2500)
        ]
        if self.processor is not None:
            return self._processed([each.numpy() for each in sounds], sampling_rate=rate)
        if self.main_input == "input_values":
            return {"input_values": torch.stack(sounds)}
        frames = 2 * self._config.max_source_positions
        return {"input_features": torch.randn(2, self._config.num_mel_bins, frames, generator=chance) / 2}

    def _processed(self, data: list[Any], **options: Any) -> Sample:
        made = self.processor(data, return_tensors="pt", **options)
        return {name: value for name, value in made.items() if name in self.accepted and isinstance(value, Tensor)}
