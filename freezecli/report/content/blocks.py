"""The kinds of block. All their text is plain: whoever draws them escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Tone = Literal["good", "bad", "unsure"]
Row = tuple[str, ...]


@dataclass(frozen=True)
class Alert:
    """What a reader must not miss."""

    tone: Tone
    label: str
    text: str
    # Labelled parts that stand apart, such as an error's place.
    facts: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Answer:
    """To one of the questions that a reviewer asks first."""

    label: str
    lines: Sequence[str]
    # How many of the lines a terminal shows.
    most: int = 5


@dataclass(frozen=True)
class Table:
    title: str
    header: Row
    rows: Sequence[Row]
    note: str = ""


@dataclass(frozen=True)
class Bar:
    """Its places are percentages of the track's length."""

    label: str
    text: str
    end: float
    start: float = 0.0
    interval: tuple[float, float] | None = None
    tone: Tone | None = None
    mark: str = ""


@dataclass(frozen=True)
class Chart:
    title: str
    # What is compared with what.
    note: str
    scale: str
    bars: Sequence[Bar]
    # The place of a line that the bars start from, if not at the left.
    axis: float | None = None
