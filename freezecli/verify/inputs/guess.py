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
    options = [hints.candidates[name] for name in names]
    for combination in itertools.islice(_combinations(options), MOST_TRIES):
        sample = dict(given)
        for name, (shape, dtype) in zip(names, combination, strict=True):
            sample[name] = generate(name, shape, dtype)
        if trial.accepts(sample):
            return trial.with_fitting_values(sample, names)
    return None


def likeliest(hints: Hints) -> Sample:
    """The first sample that `complete` tries."""
    sample = dict(hints.sample)
    for name, candidates in hints.candidates.items():
        if name not in sample:
            shape, dtype = candidates[0]
            sample[name] = generate(name, shape, dtype)
    return sample


def _combinations(options: Sequence[Sequence[Candidate]]) -> Iterator[tuple[Candidate, ...]]:
    """Every combination of one candidate for each input, those of likely candidates first."""
    for depth in range(max(map(len, options), default=1)):
        positions = [range(min(depth + 1, len(candidates))) for candidates in options]
        for picks in itertools.product(*positions):
            is_new = max(picks, default=0) == depth
            if is_new:
                yield tuple(candidates[pick] for candidates, pick in zip(options, picks, strict=True))


def probe_free_axes(sample: Sample, trial: Trial) -> FreeAxes:
    """The axes that the model also accepts at twice the size, alone or together with axes of the same size."""
    by_size: dict[int, list[Axis]] = defaultdict(list)
    for name, value in sample.items():
        if isinstance(value, torch.Tensor):
            for axis, size in enumerate(value.shape):
                by_size[size].append((name, axis))
    free_axes: FreeAxes = defaultdict(dict)
    for size, axes in by_size.items():
        for group in _free_groups(size, axes, sample, trial):
            for name, axis in group:
                free_axes[name][axis] = axis_symbol(*group[0])
    return dict(free_axes)


def _free_groups(size: int, axes: list[Axis], sample: Sample, trial: Trial) -> list[list[Axis]]:
    """Among axes of one size, the groups that can grow together."""
    alone = [[axis] for axis in axes]
    by_position: dict[int, list[Axis]] = defaultdict(list)
    for name, position in axes:
        by_position[position].append((name, position))
    aligned = [by_position[position] for position in sorted(by_position)]

    search = _GroupSearch(sample, trial, grown_size=max(2 * size, 3))
    # An axis of size 1 broadcasts, so growing alone would not show that it is independent of the others.
    if size != 1:
        search.try_groups(alone, most_misses=MOST_MISSES)
    search.try_groups([*aligned, *alone, axes])
    return search.found


class _GroupSearch:
    """Finds groups of axes that can grow. An axis belongs to the first such group only."""

    def __init__(self, sample: Sample, trial: Trial, grown_size: int) -> None:
        self.found: list[list[Axis]] = []
        self._sample = sample
        self._trial = trial
        self._grown_size = grown_size
        self._settled: set[Axis] = set()
        self._tried: set[tuple[Axis, ...]] = set()

    def try_groups(self, groups: Iterable[list[Axis]], most_misses: float = math.inf) -> None:
        misses_in_a_row = 0
        for group in groups:
            if misses_in_a_row >= most_misses:
                return
            unsettled = [axis for axis in group if axis not in self._settled]
            if not unsettled or tuple(unsettled) in self._tried:
                continue
            self._tried.add(tuple(unsettled))
            if self._can_grow(unsettled):
                self._settled.update(unsettled)
                self.found.append(unsettled)
                misses_in_a_row = 0
            else:
                misses_in_a_row += 1

    def _can_grow(self, group: list[Axis]) -> bool:
        grown = dict(self._sample)
        for name, axis in group:
            grown[name] = resized(name, grown[name], {axis: self._grown_size})
        return self._trial.accepts(grown)
