"""Choose the constant work to fold, so that the file does not grow.

Work that hangs together is judged as a whole first: `v / norm(v)` passes through values as large as `v`, yet ends by
replacing it. Where the whole would cost too much, each step is judged alone.
"""

import collections
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """An operator on constants. Its inputs are the keys of stored constants or of earlier steps."""

    key: Hashable
    inputs: frozenset[Hashable]
    # The size of its result. A view counts in full, because ONNX has to store it as a copy.
    bytes: int


def worth_folding(
    steps: Sequence[Step], stored: Mapping[Hashable, int], needed: Collection[Hashable], max_growth: float
) -> set[Hashable]:
    """`stored` has the constants' sizes, and `needed` the keys whose values something other than a step reads."""
    sizes = {**stored, **{step.key: step.bytes for step in steps}}
    chosen: set[Hashable] = set()
    for group in _connected(steps):
        sources = {key for step in group for key in step.inputs if key in stored}
        cost = sum(step.bytes for step in group if step.key in needed)
        if cost <= sum(stored[key] for key in sources if key not in needed) + max_growth:
            chosen.update(step.key for step in group)
            continue
        readers = collections.Counter(key for step in group for key in step.inputs)
        for step in group:
            freed = sum(sizes[key] for key in step.inputs if readers[key] == 1 and key not in needed)
            if all(key in stored or key in chosen for key in step.inputs) and step.bytes <= freed + max_growth:
                chosen.add(step.key)
                readers.subtract(step.inputs)
    return chosen


def _connected(steps: Sequence[Step]) -> list[list[Step]]:
    parents: dict[Hashable, Hashable] = {}

    def root(key: Hashable) -> Hashable:
        while parents.setdefault(key, key) != key:
            key = parents[key]
        return key

    for step in steps:
        for key in step.inputs:
            parents[root(key)] = root(step.key)
    groups = collections.defaultdict(list)
    for step in steps:
        groups[root(step.key)].append(step)
    return list(groups.values())
