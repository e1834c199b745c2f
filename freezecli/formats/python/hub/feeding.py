"""Turn the examples of --data into a hub model's arguments."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from freezecli.core.examples import Encode, Example, Feeder, Medium, Text
from freezecli.core.model import Sample
from freezecli.data import media
from freezecli.formats.python.hub.examples import PICTURE_INPUTS, Examples

# How much of an example is used: for verification, and else.
BRIEF_TOKENS = 48
MOST_TOKENS = 512
BRIEF_SECONDS = 2
MOST_SECONDS = 30


def feeder_for(
    examples: Examples, finish: Callable[[Sample], Sample], *, side: str = "right", takes_pairs: bool = True
) -> Feeder:
    """`side` is where texts are padded. Without `takes_pairs`, the second of a pair is left out."""
    encoders: dict[Medium, Encode] = {}
    if examples.tokenizer is not None and (examples.main_input == "input_ids" or examples.pairs_text_with_pictures):
        encoders[Medium.TEXT] = functools.partial(_texts, examples, side, takes_pairs)
    if examples.processor is not None:
        if examples.main_input in PICTURE_INPUTS or examples.pairs_text_with_pictures:
            encoders[Medium.PICTURE] = functools.partial(_pictures, examples)
        else:
            encoders[Medium.SOUND] = functools.partial(_sounds, examples)
    if examples.pairs_text_with_pictures and len(encoders) < 2:
        encoders.clear()
    return Feeder(encoders, finish)


def _texts(examples: Examples, side: str, takes_pairs: bool, texts: Sequence[Example], is_brief: bool) -> Sample:
    length = BRIEF_TOKENS if is_brief else MOST_TOKENS
    rows = []
    for text in texts:
        assert isinstance(text, Text)
        if not takes_pairs:
            text = Text(text.first, messages=text.messages)
        rows.append(examples.row_of(text, length))
    return examples.padded(rows, side)


def _pictures(examples: Examples, paths: Sequence[Example], _: bool) -> Sample:
    pictures = [media.read_picture(path, examples.channels) for path in paths if isinstance(path, Path)]
    return examples.processed(pictures, input_data_format="channels_last")


def _sounds(examples: Examples, paths: Sequence[Example], is_brief: bool) -> Sample:
    seconds = BRIEF_SECONDS if is_brief else MOST_SECONDS
    rate = examples.sampling_rate
    sounds = [media.read_sound(path, rate, seconds) for path in paths if isinstance(path, Path)]
    shortest = min(map(len, sounds))
    return examples.processed([sound[:shortest] for sound in sounds], sampling_rate=rate)
