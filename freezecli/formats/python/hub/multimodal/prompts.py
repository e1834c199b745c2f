"""Prompts with pictures or sounds in them, made by the model's processor as far as it has one."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from freezecli.base.errors import UnsupportedError, cause_of, is_out_of_memory
from freezecli.core.examples import Text
from freezecli.core.model import Sample
from freezecli.data import media
from freezecli.formats.python.hub import preprocessors
from freezecli.formats.python.hub.examples import blotches, chirp
from freezecli.formats.python.hub.feeding import MOST_SECONDS
from freezecli.formats.python.hub.hub_model import HubModel
from freezecli.formats.python.hub.multimodal.embedding import TYPE_INPUTS
from freezecli.formats.python.hub.multimodal.layouts import Item, Layout, Rows, picture_layouts, sound_layouts
from freezecli.formats.python.hub.multimodal.towers import AUDIO, VISION, Tower

# For the processor.
Options = dict[str, Any]
# For each row of a batch, the numbers of its made-up items.
Arrangement = Sequence[Sequence[int]]
MOST_TOKENS = 48
PICTURE_SIZES = ((336, 224), (112, 224), (112, 112), (224, 336), (224, 224), (112, 336))
SOUND_SECONDS = (1.9, 0.8, 1.1, 1.5, 1.2, 0.7)


class Prompts:
    """Those for one tower."""

    tower: Tower
    questions: Sequence[str]
    # The word for an item in a chat, and for the items among the processor's arguments.
    _kind: str
    _argument: str

    def __init__(self, hub: HubModel) -> None:
        self._hub = hub
        self._model = hub.model
        self._tower_inputs = self.tower.inputs_of(hub.model)
        self.warnings: list[str] = []
        # The part of the processor that handles the items.
        self.preprocessor = self._find_preprocessor()
        self._processor = self._find_processor()
        self._layout = None if self.preprocessor else self._find_layout()

    @property
    def origin(self) -> str:
        return "from its processor" if self._processor else "made up"

    def example(self, arrangement: Arrangement) -> Sample:
        rows = [list(map(self._made_up, numbers)) for numbers in arrangement]
        texts = [self.questions[row % len(self.questions)] for row in range(len(rows))]
        try:
            return self.of(texts, rows, self._brief_options())
        except (RuntimeError, ValueError):  # a processor may stack what it makes of each item, so they must be equal
            equal = [[rows[0][0] for _ in items] for items in rows]
            return self.of(texts, equal, self._brief_options())

    def of(self, texts: Sequence[str], rows: Rows, options: Options) -> Sample:
        """Padded on the left."""
        if self._processor and any(map(len, rows)):
            made = self._from_processor(self._processor, texts, rows, options)
        else:
            made = self._assembled(texts, rows, options)
        accepted = self._hub.examples.accepted | set(self._tower_inputs)
        tensors = {name: value for name, value in made.items() if name in accepted and isinstance(value, Tensor)}
        return {"input_ids": tensors["input_ids"], "attention_mask": tensors["attention_mask"]} | tensors

    def read(self, path: Path) -> Item:
        raise NotImplementedError

    def _made_up(self, number: int) -> Item:
        raise NotImplementedError

    def _find_preprocessor(self) -> Any:
        raise NotImplementedError

    def _preprocessed(self, rows: Rows, options: Options) -> Sample:
        raise NotImplementedError

    def _layouts(self) -> Iterator[Layout]:
        raise NotImplementedError

    def _for_processor(self, rows: Rows) -> Sequence[Any]:
        return [list(items) for items in rows]

    def _brief_options(self) -> Options:
        return {}

    def _find_processor(self) -> Any:
        if self.preprocessor is None or self._hub.examples.tokenizer is None:
            return None
        try:
            processor = self._hub.checkpoint.load(transformers.AutoProcessor)
            self._from_processor(processor, ["a", "a b"], [[self._made_up(0)]] * 2, self._brief_options())
        except Exception as error:  # it may need torchvision for videos, or lack settings that older releases had not
            if is_out_of_memory(error):
                raise
            cause = cause_of(error).partition(". ")[0]
            self.warnings.append(f"prompts were put together without the model's processor, which fails: {cause}")
            return None
        return processor

    def _from_processor(self, processor: Any, texts: Sequence[str], rows: Rows, options: Options) -> Any:
        prompts = []
        for text, items in zip(texts, rows, strict=True):
            if processor.chat_template:
                content = [*({"type": self._kind} for _ in items), {"type": "text", "text": text}]
                chat = [{"role": "user", "content": content}]
                prompts.append(processor.apply_chat_template(chat, add_generation_prompt=True))
            else:
                prompts.append(f"{self._marker(processor)} " * len(items) + text)
        given = {"text": prompts, self._argument: self._for_processor(rows), **options}
        return processor(**given, text_kwargs={"padding": True, "padding_side": "left"}, return_tensors="pt")

    def _marker(self, processor: Any) -> str:
        return str(getattr(processor, f"{self._kind}_token"))

    def _assembled(self, texts: Sequence[str], rows: Rows, options: Options) -> Sample:
        """A word, a place for each feature of each item between two marks, and the rest of the text."""
        examples = self._hub.examples
        token = self.tower.token(self._model)
        start, end = (getattr(self._model.config, f"{self._kind}_{side}_token_id", None) for side in ("start", "end"))
        counts = iter(self._counts_of_features(rows, options))
        lines = []
        for text, items in zip(texts, rows, strict=True):
            first, *rest = examples.row_of(Text(text), MOST_TOKENS)["input_ids"]
            ids = [first]
            for _ in items:
                ids += [start or first, *[token] * next(counts), end or first]
            ids += rest
            lines.append({"input_ids": ids, "attention_mask": [1] * len(ids)})
        sample = examples.padded(lines, "left")
        for name in TYPE_INPUTS:
            sample[name] = (sample["input_ids"] == token).long() * (self.tower is VISION)
        if any(map(len, rows)):
            sample = self._tower_data(rows, options) | sample
        return sample

    def _counts_of_features(self, rows: Rows, options: Options) -> list[int]:
        return [self._count_features(self._tower_data([[item]], options)) for items in rows for item in items]

    def _count_features(self, data: Sample) -> int:
        given = {name: value for name, value in data.items() if name in self._tower_inputs}
        return len(self.tower.forward(self._model)(**given)[self.tower.features])

    def _tower_data(self, rows: Rows, options: Options) -> Sample:
        return self._layout(rows) if self._layout else self._preprocessed(rows, options)

    def _find_layout(self) -> Layout:
        """The first that the model takes."""
        problems = []
        for layout in self._layouts():
            try:
                self._count_features(layout([[self._made_up(0)]]))
            except Exception as error:  # whatever a model raises on data of another layout
                if is_out_of_memory(error):
                    raise
                problems.append(cause_of(error))
            else:
                return layout
        name = self._hub.checkpoint.name
        message = f"{name} has no processor for {self.tower.medium}, and rejects the usual layouts: {problems[0]}"
        raise UnsupportedError(message, "Save its processor in its folder.")


class _PicturePrompts(Prompts):
    tower = VISION
    questions = ("What does the picture show, and where was it taken?", "Describe the picture.")
    _kind = "image"
    _argument = "images"

    def read(self, path: Path) -> Item:
        return media.read_picture(path, 3)

    def _made_up(self, number: int) -> Item:
        return (255 * blotches(number + 1, 3, PICTURE_SIZES[number])[number]).byte().permute(1, 2, 0).numpy()

    def _find_preprocessor(self) -> Any:
        return preprocessors.find_image_processor(self._hub.checkpoint, self._model.config)

    def _preprocessed(self, rows: Rows, options: Options) -> Sample:
        made = dict(self.preprocessor(self._for_processor(rows), return_tensors="pt", **options))
        if "qformer_input_ids" in self._tower_inputs:
            # The tower reads the question too, through a tokenizer that only the whole processor has.
            ids = torch.arange(1, 6 + len(rows)).repeat(len(rows), 1)
            made |= {"qformer_input_ids": ids, "qformer_attention_mask": torch.ones_like(ids)}
        return made

    def _layouts(self) -> Iterator[Layout]:
        return picture_layouts(self._model)

    def _marker(self, processor: Any) -> str:
        return getattr(processor, "boi_token", None) or super()._marker(processor)

    def _brief_options(self) -> Options:
        """A processor that would cut each picture into many tiles does not."""
        if getattr(self.preprocessor, "do_image_splitting", False):
            return {"do_image_splitting": False}
        return {}


class _SoundPrompts(Prompts):
    tower = AUDIO
    questions = ("What is said in the recording, and by whom?", "Transcribe the recording.")
    _kind = "audio"
    _argument = "audio"

    @property
    def _rate(self) -> int:
        return getattr(self.preprocessor, "sampling_rate", 16000)

    def read(self, path: Path) -> Item:
        return media.read_sound(path, self._rate, MOST_SECONDS)

    def _made_up(self, number: int) -> Item:
        chance = torch.Generator().manual_seed(number)
        return chirp(900 + 400 * number, SOUND_SECONDS[number], self._rate, chance).numpy()

    def _find_preprocessor(self) -> Any:
        return preprocessors.find_feature_extractor(self._hub.checkpoint)

    def _for_processor(self, rows: Rows) -> Sequence[Any]:
        return [sound for sounds in rows for sound in sounds]

    def _preprocessed(self, rows: Rows, options: Options) -> Sample:
        """Each model has a name of its own for the mask, which its processor would give it."""
        parameters = inspect.signature(self.preprocessor.__call__).parameters
        settings = {"sampling_rate": self._rate, "return_attention_mask": True, "return_tensors": "pt"}
        if "padding" in parameters and not parameters["padding"].default:
            settings["padding"] = True
        made = dict(self.preprocessor(self._for_processor(rows), **settings))
        mask = made.pop("attention_mask", None)
        if mask is None:
            return made
        return {name: mask for name in self._tower_inputs if name.endswith("_mask")} | made

    def _counts_of_features(self, rows: Rows, options: Options) -> list[int]:
        """Without a mask, each sound gets as many as the longest."""
        sounds = self._for_processor(rows)
        if self._layout and sounds:
            return [self._count_features(self._layout(rows)) // len(sounds)] * len(sounds)
        return super()._counts_of_features(rows, options)

    def _layouts(self) -> Iterator[Layout]:
        return sound_layouts(self._model)


def prompts_for(hub: HubModel, tower: Tower) -> Prompts:
    return _PicturePrompts(hub) if tower is VISION else _SoundPrompts(hub)
