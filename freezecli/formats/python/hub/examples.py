"""Inputs for a model, made by its own tokenizer or processor."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import sympy
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.core.examples import Text
from freezecli.core.model import FreeAxes, Sample, SizesByAxis
from freezecli.formats.python.hub import preprocessors
from freezecli.formats.python.hub.checkpoint import Checkpoint

PROSE = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").splitlines()
SENTENCES = [sentence for text in PROSE for sentence in re.split(r"(?<=[.?!]) ", text)]
# For a decoder to go on from. Each is long enough to need no padding.
OPENINGS = [sentence for sentence in SENTENCES if len(sentence.split()) >= 8][:24]
BATCH = sympy.Symbol("batch")
VERIFIED_TOKENS, CALIBRATED_TOKENS = 24, 128
TEXTS_IN_A_CALL = 4
PICTURE_SIDE = 224
PICTURE_INPUTS = ("pixel_values", "flattened_patches")
CONTEXT_KEYS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_target_positions",
    "seq_length",
    "context_length",
)


def context_length(config: Any) -> int | None:
    """The most tokens that a model takes, if it says so."""
    for key in CONTEXT_KEYS:
        length = getattr(config, key, None)
        if isinstance(length, int) and length > 0:
            return length
    return None


def blotches(count: int, channels: int, sides: int | Sequence[int]) -> Tensor:
    """Made-up pictures, channels first, with values between 0 and 1."""
    chance = torch.Generator().manual_seed(0)
    coarse = torch.rand(count, channels, 9, 9, generator=chance)
    smooth: Tensor = torch.nn.functional.interpolate(coarse, sides, mode="bilinear")
    return 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=chance)


def chirp(pitch: float, seconds: float, rate: int, chance: torch.Generator) -> Tensor:
    """A made-up sound."""
    times = torch.arange(int(seconds * rate)) / rate
    return 0.3 * (pitch * times * (1 + times)).sin() + 0.02 * torch.randn(len(times), generator=chance)


class Examples:
    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._name = checkpoint.name
        self._config = model.config.get_text_config()
        self.context = context_length(self._config)
        self.accepted = set(inspect.signature(model.forward).parameters)
        self.main_input: str = model.main_input_name
        handles_text = bool({"input_ids", "decoder_input_ids"} & self.accepted)
        self.tokenizer = preprocessors.find_tokenizer(checkpoint, handles_text=handles_text)
        # As CLIP does. A model that generates from pictures needs places for them in its text.
        self.pairs_text_with_pictures = {"input_ids", "pixel_values"} <= self.accepted and not model.can_generate()
        self.processor: Any = None
        if self.main_input in PICTURE_INPUTS or self.pairs_text_with_pictures:
            self.processor = preprocessors.find_image_processor(checkpoint, model.config)
        elif self.main_input != "input_ids":
            self.processor = preprocessors.find_feature_extractor(checkpoint)
        config = model.config
        self._vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        self.channels: int = getattr(self._vision, "num_channels", 3)
        self.sampling_rate: int = getattr(self.processor, "sampling_rate", 16000)

    @property
    def is_real(self) -> bool:
        return self.main_input == "input_ids" and self.tokenizer is not None

    @property
    def origin(self) -> str:
        return "from tokenized text" if self.is_real else "made up"

    def to_verify(self) -> list[Sample]:
        """Text is padded on the right and then on the left."""
        if self.main_input == "input_ids" or self.pairs_text_with_pictures:
            pictures = self._pictures() if self.pairs_text_with_pictures else {}
            return [self.tokenized(PROSE[:2], VERIFIED_TOKENS, side) | pictures for side in ("right", "left")]
        if self.main_input in PICTURE_INPUTS:
            return [self._pictures()]
        if self.main_input in ("input_features", "input_values"):
            return [self._sounds()]
        hint = "Write a function that builds it, and name that as net.py:function with --input."
        raise UnsupportedError(f"no inputs are known for '{self.main_input}' of {self._name}", hint)

    def to_calibrate(self) -> list[Sample]:
        if not self.is_real or self.pairs_text_with_pictures:
            return []
        starts = range(0, len(PROSE), TEXTS_IN_A_CALL)
        return [self.tokenized(PROSE[start : start + TEXTS_IN_A_CALL], CALIBRATED_TOKENS, "right") for start in starts]

    def free_axes(self, sample: Sample) -> FreeAxes:
        """Capturing fixes those that the model does not let vary."""
        pictures = "pictures" if "input_ids" in sample else "batch"
        labels = {
            "pixel_values": {0: pictures, 2: "height", 3: "width"},
            "pixel_mask": {0: pictures, 1: "height", 2: "width"},
            "input_features": {0: "batch"},
        }
        free_axes = {}
        for name in sample:
            axes = labels.get(name, {0: "batch", 1: "length"})
            free_axes[name] = {axis: sympy.Symbol(label) for axis, label in axes.items()}
        return free_axes

    def trained_sizes(self, sample: Sample) -> SizesByAxis:
        """The height and width in the config, which need not be those that the processor gives."""
        sides = getattr(self._vision, "image_size", None)
        if isinstance(sides, int):
            sides = (sides, sides)
        pictures = sample.get("pixel_values")
        if pictures is None or pictures.dim() != 4 or not isinstance(sides, list | tuple) or len(sides) != 2:
            return {}
        height, width = sides
        return {"pixel_values": {2: height, 3: width}}

    def longest(self, wanted: int) -> int:
        """Some models keep their first positions for special uses."""
        if self.context is None:
            return wanted
        return min(wanted, max(self.context - 2, 2))

    def prompt_length(self, prompt: str) -> int:
        """The tokens that a prompt puts before a text. The one that ends a text is none of them."""
        if not prompt or self.tokenizer is None:
            return 0
        ids = self.tokenizer(prompt)["input_ids"]
        if ids[-1] in self.tokenizer.all_special_ids:
            return len(ids) - 1
        return len(ids)

    def tokenized(self, texts: Sequence[str], length: int, side: str) -> Sample:
        return self.padded([self.row_of(Text(text), length) for text in texts], side)

    def padded(self, rows: Sequence[dict[str, list[int]]], side: str) -> Sample:
        padding = getattr(self.tokenizer, "pad_token_id", None) or getattr(self._config, "pad_token_id", None) or 0
        fills = {"input_ids": max(padding, 0), "attention_mask": 0, "token_type_ids": 0}
        sample: Sample = {}
        for name, fill in fills.items():
            if name in rows[0] and name in self.accepted:
                values = [torch.tensor(row[name]) for row in rows]
                sample[name] = pad_sequence(values, batch_first=True, padding_value=fill, padding_side=side)
        return sample

    def row_of(self, text: Text, length: int) -> dict[str, list[int]]:
        length = self.longest(length)
        if self.tokenizer is None:
            row = {"input_ids": self._made_up_ids(text.first)[:length]}
        elif text.messages:
            row = dict(self.tokenizer(self._chat(text), add_special_tokens=False, truncation=True, max_length=length))
        else:
            row = dict(self.tokenizer(text.first, text.second, truncation=True, max_length=length))
        row.setdefault("attention_mask", [1] * len(row["input_ids"]))
        return row

    def _chat(self, text: Text) -> str:
        if not self.tokenizer.chat_template:
            hint = "Give plain texts, one a line."
            raise UsageError(f"--data holds chats, and the tokenizer of {self._name} has no template for them", hint)
        messages = [{"role": role, "content": content} for role, content in text.messages]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False))
        except jinja2.TemplateError as error:
            hint = "Check the roles of its messages, and their order."
            raise UsageError(f"the template of {self._name} rejects a chat in --data: {error}", hint) from error

    def _made_up_ids(self, text: str) -> list[int]:
        """One for each word, clear of the special tokens, and then the one that ends a text."""
        size = self._config.vocab_size
        words = text.split()[: self.longest(VERIFIED_TOKENS) - 1]
        ids = [size // 4 + sum(word.encode()) % (size // 2) for word in words]
        end = getattr(self._config, "eos_token_id", None)
        if isinstance(end, int) and 0 <= end < size:
            ids.append(end)
        return ids

    def _pictures(self) -> Sample:
        sides = getattr(self._vision, "image_size", PICTURE_SIDE)
        pictures = blotches(2, self.channels, sides)
        if self.processor is None:
            return {"pixel_values": 4 * pictures - 2}
        return self.processed(list((255 * pictures).byte().permute(0, 2, 3, 1).numpy()))

    def _sounds(self) -> Sample:
        rate = self.sampling_rate
        chance = torch.Generator().manual_seed(0)
        sounds = [chirp(pitch, 1, rate, chance) for pitch in (900, 2500)]
        if self.processor is not None:
            return self.processed([sound.numpy() for sound in sounds], sampling_rate=rate)
        if self.main_input == "input_values":
            return {"input_values": torch.stack(sounds)}
        frames = 2 * self._config.max_source_positions
        return {"input_features": torch.randn(2, self._config.num_mel_bins, frames, generator=chance) / 2}

    def processed(self, data: list[Any], **options: Any) -> Sample:
        made = self.processor(data, return_tensors="pt", **options)
        return {name: value for name, value in made.items() if name in self.accepted and isinstance(value, Tensor)}
