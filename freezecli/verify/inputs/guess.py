"""Find inputs, and which of their axes are free, by running the source on candidates."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch

from freezecli.core.model import FreeAxes, Hints, Sample
from freezecli.verify.inputs.samples import Trial, axis_symbol, generate, resized

MOST_TRIES = 400
# Once this many axes in a row could not grow alone, the rest are first tried together.
MOST_MISSES = 16
Axis = tuple[str, int]
Candidate = tuple[tuple[int, ...], torch.dtype]


def complete(given: Sample, hints: Hints, trial: Trial) -> Sample | None:
    """`given` plus the first candidates for the other inputs that the model accepts."""
    names = [name for name in hints.candidates if name not in given]
    for choice in itertools.islice(_combinations([hints.candidates[name] for name in names]), MOST_TRIES):
        sample = given | {name: generate(name, *candidate) for name, candidate in zip(names, choice, strict=True)}
        if trial.accepts(sample):
            return trial.with_fitting_values(sample, names)
    return None


def likeliest(hints: Hints) -> Sample:
    """The first sample that `complete` tries."""
    missing = {name: options[0] for name, options in hints.candidates.items() if name not in hints.sample}
    return hints.sample | {name: generate(name, *candidate) for name, candidate in missing.items()}


def _combinations(options: Sequence[Sequence[Candidate]]) -> Iterator[tuple[Candidate, ...]]:
    """Every combination, those of likely candidates first."""
    for depth in range(max(map(len, options), default=1)):
        for picks in itertools.product(*(range(min(depth + 1, len(each))) for each in options)):
            if max(picks, default=0) == depth:
                yield tuple(each[pick] for each, pick in zip(options, picks, strict=True))


def probe_free_axes(sample: Sample, trial: Trial) -> FreeAxes:
    """The axes that the model also accepts at twice the size, alone or together with axes of the same size."""
    by_size: dict[int, list[Axis]] = defaultdict(list)
    for name, value in sample.items():
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
            by_size[size].append((name, axis))
    free_axes: FreeAxes = defaultdict(dict)
    for size, axes in by_size.items():
        for group in _free_groups(size, axes, sample, trial):
            for name, axis in group:
                free_axes[name][axis] = axis_symbol(*group[0])
    return dict(free_axes)


def _free_groups(size: int, axes: list[Axis], sample: Sample, trial: Trial) -> Iterator[list[Axis]]:
    def can_grow(group: list[Axis]) -> bool:
        grown = dict(sample)
        for name, axis in group:
            grown[name] = resized(name, grown[name], {axis: max(2 * size, 3)})
        return trial.accepts(grown)

    settled: set[Axis] = set()
    tried: set[tuple[Axis, ...]] = set()

    def growing(groups: Iterable[list[Axis]], patience: float = math.inf) -> Iterator[list[Axis]]:
        misses = 0
        for group in groups:
            group = [axis for axis in group if axis not in settled]
            if misses < patience and group and tuple(group) not in tried:
                tried.add(tuple(group))
                misses = 0 if can_grow(group) else misses + 1
                if not misses:
                    settled.update(group)
                    yield group

    alone = [[axis] for axis in axes]
    aligned = [[axis for axis in axes if axis[1] == position] for position in sorted({axis[1] for axis in axes})]
    # An axis of size 1 broadcasts, so growing alone would not show that it is independent of the others.
    if size != 1:
        yield from growing(alone, MOST_MISSES)
    yield from growing([*aligned, *alone, axes])
