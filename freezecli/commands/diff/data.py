"""What `diff` finds. Its fields are the keys of the JSON, so later versions only add to them."""

from dataclasses import dataclass, field

from freezecli.report.data import FileRecord, Summary, Verification


@dataclass
class Side:
    file: FileRecord
    summary: Summary
    inputs: list[str]
    results: list[str] = field(default_factory=list)


@dataclass
class WeightChange:
    name: str
    largest_change: float | None = None
    # The norm of the difference over that of the first file's weight.
    relative_change: float | None = None
    note: str | None = None  # a change of shape, dtype or NaNs


@dataclass
class Weights:
    equal: int = 0
    changed: list[WeightChange] = field(default_factory=list)
    # Pairs of names under which the files hold the same numbers.
    renamed: list[list[str]] = field(default_factory=list)
    only_in_a: list[str] = field(default_factory=list)
    only_in_b: list[str] = field(default_factory=list)


@dataclass
class Difference:
    a: Side
    b: Side
    weights: Weights
    outputs: Verification = field(default_factory=Verification)
    warnings: list[str] = field(default_factory=list)
    schema_version: int = 1
