"""Group examples into batches, which are encoded when they are used."""

import functools
import random
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from freezecli.base.names import listing
from freezecli.core.examples import Batch, Batches, Example, Feeder, Medium, Text, with_rows
from freezecli.core.results import Sample

HELD_OUT_SHARE = 4  # one in so many
# With fewer, a gate's bound lies far from its estimate. So up to half of the examples are held out to have these.
ENOUGH_HELD_OUT = 8
# A call's activations are in memory at once, and so are a decoder's cache and its scores for every word.
MOST_EXAMPLES_IN_A_CALL = 4
MOST_CHARACTERS_IN_A_CALL = 1200
VERIFIED_EXAMPLES = 2

# One example of each medium that the model takes.
Row: TypeAlias = Mapping[Medium, Example]


def held_out_count(examples: int) -> int:
    return max(examples // HELD_OUT_SHARE, min(examples // 2, ENOUGH_HELD_OUT), 1)


def rows_of(examples: Mapping[Medium, Sequence[Example]]) -> list[Row]:
    """As many as the scarcest medium has, so that none is used twice."""
    return [dict(zip(examples, row, strict=True)) for row in zip(*examples.values(), strict=False)]


def in_batches(rows: Sequence[Row], feeder: Feeder, fixed_size: int | None) -> Batches:
    """The rows that will be held out come last, in batches of their own."""
    border = len(rows) - held_out_count(len(rows))
    groups = [*_groups(rows[:border], fixed_size), *_groups(rows[border:], fixed_size)]
    return Batches(_batch(group, feeder, fixed_size, is_brief=False) for group in groups)


def to_verify(rows: Sequence[Row], feeder: Feeder, fixed_size: int | None) -> Batch:
    count = fixed_size or min(VERIFIED_EXAMPLES, _most_rows(rows[0]))
    return _batch(rows[:count], feeder, fixed_size, is_brief=True)


def _groups(rows: Sequence[Row], fixed_size: int | None) -> list[list[Row]]:
    """Texts of like length go together, since padding costs time. The groups are then shuffled."""
    groups: list[list[Row]] = []
    for row in sorted(rows, key=_characters):
        if groups and len(groups[-1]) < (fixed_size or _most_rows(row)):
            groups[-1].append(row)
        else:
            groups.append([row])
    random.Random(0).shuffle(groups)
    return groups


def _most_rows(longest: Row) -> int:
    if Medium.SOUND in longest:
        return 1  # many models of sound have no mask, and would hear the padding
    fitting = MOST_CHARACTERS_IN_A_CALL // max(_characters(longest), 1)
    return max(min(fitting, MOST_EXAMPLES_IN_A_CALL), 1)


def _characters(row: Row) -> int:
    return sum(example.length for example in row.values() if isinstance(example, Text))


def _batch(rows: Sequence[Row], feeder: Feeder, fixed_size: int | None, *, is_brief: bool) -> Batch:
    names = [_name(example) for row in rows for example in row.values()]
    load = functools.partial(_encoded, rows, feeder, fixed_size, is_brief)
    return Batch(load, len(rows), listing(names, MOST_EXAMPLES_IN_A_CALL))


def _name(example: Example) -> str:
    if not isinstance(example, Text):
        return str(example)
    return f"a text of {example.length} characters"  # a report must not show it


def _encoded(rows: Sequence[Row], feeder: Feeder, fixed_size: int | None, is_brief: bool) -> Sample:
    sample: Sample = {}
    for medium, encode in feeder.encoders.items():
        sample |= encode([row[medium] for row in rows], is_brief)
    if fixed_size and fixed_size != len(rows):
        sample = with_rows(sample, torch.arange(fixed_size) % len(rows))
    return feeder.finish(sample)
