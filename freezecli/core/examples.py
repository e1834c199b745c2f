"""Real examples: as people keep them, and in the batches that a model takes."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, overload

from torch import Tensor

from freezecli.core.results import Sample

# The names under which a mask has 1 for a real token. Other masks may mean the opposite.
TOKEN_MASKS = ("attention_mask", "input_mask")


class Medium(enum.StrEnum):
    TEXT = "texts"
    PICTURE = "pictures"
    SOUND = "sounds"
    INPUT_FILE = "input files"


@dataclass(frozen=True)
class Text:
    """One text, a pair of texts, or a chat."""

    first: str = ""
    second: str | None = None
    # Each with its role and its content.
    messages: tuple[tuple[str, str], ...] = ()

    @property
    def length(self) -> int:
        return len(self.first) + len(self.second or "") + sum(len(content) for _, content in self.messages)


# Anything but a text stays in its file until it is needed.
Example: TypeAlias = Text | Path
# Turns examples into arguments. It is told whether to cut them short, as for verification.
Encode: TypeAlias = Callable[[Sequence[Example], bool], Sample]


@dataclass(frozen=True)
class Feeder:
    """How a source turns examples into its arguments."""

    # A model with several needs examples of each.
    encoders: Mapping[Medium, Encode]
    # Adds the arguments that follow from those, such as an empty cache.
    finish: Callable[[Sample], Sample]
    # Media that `finish` can do without. They count only in files that the user named, not in a folder's labels.
    optional: Sequence[Medium] = ()


@dataclass(frozen=True)
class Batch:
    """The arguments of one call, which are made anew each time."""

    load: Callable[[], Sample]
    # Its first so many rows are distinct examples. Any further ones repeat those, to fill a batch of a fixed size.
    count: int
    # For messages.
    label: str = "a real example"


class Batches(Sequence[Sample]):
    """Samples that are read or made on demand, so that going through them keeps only one in memory."""

    def __init__(self, parts: Iterable[Batch] = (), first_held_out: int | None = None) -> None:
        """`first_held_out` is the position from which on they must not calibrate, if that is settled already."""
        self.parts = tuple(parts)
        self.first_held_out = first_held_out

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Batches":
        return cls(Batch(sample.copy, max(rows_in(sample), 1)) for sample in samples)

    @property
    def examples(self) -> int:
        return sum(part.count for part in self.parts)

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[Sample]:
        return (part.load() for part in self.parts)

    @overload
    def __getitem__(self, index: int) -> Sample: ...

    @overload
    def __getitem__(self, index: slice) -> "Batches": ...

    def __getitem__(self, index: int | slice) -> "Sample | Batches":
        if isinstance(index, slice):
            return Batches(self.parts[index])
        return self.parts[index].load()


def rows_in(sample: Sample) -> int:
    """Examples lie along the first axis of the first input that has several axes. 0 if there is none."""
    for value in sample.values():
        if isinstance(value, Tensor) and value.dim() > 1:
            return len(value)
    return 0


def with_rows(sample: Sample, indices: Tensor) -> Sample:
    """The sample with just these examples."""
    rows = rows_in(sample)
    picked = dict(sample)
    for name, value in sample.items():
        if isinstance(value, Tensor) and value.dim() and len(value) == rows:
            picked[name] = value[indices]
    return picked


def real_tokens(sample: Sample) -> Tensor | None:
    """Booleans of shape [batch, length] that are false at padding. None if the sample has no mask that says so."""
    for name in TOKEN_MASKS:
        mask = sample.get(name)
        if not isinstance(mask, Tensor) or mask.dim() != 2 or bool((mask < 0).any()):
            continue
        ids = sample.get("input_ids")
        if isinstance(ids, Tensor) and ids.dim() == 2 and ids.shape[1] < mask.shape[1]:
            mask = mask[:, mask.shape[1] - ids.shape[1] :]  # a decoder's mask covers its cache too
        return mask != 0
    return None
