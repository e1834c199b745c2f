"""Compute the tensors that depend on constants alone. The conditions are those in `exported.passes.constants`.

matmul(x, t(weight))    ->    matmul(x, transposed_weight)
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from freezecli.formats.torchscript._torch import Node
from freezecli.formats.torchscript.freeze import evaluation
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import inputs_of, outputs_of, walk
from freezecli.passes.budget import Step, worth_folding
from freezecli.passes.memory import compact, is_storable, storage_key, tensors_in, total_bytes


def fold_constants(methods: Sequence[Method], max_growth: float) -> int:
    total = 0
    # A folded tensor may decide a branch, and so make more work constant.
    while folded := _Survey(methods).fold(max_growth):
        total += folded + evaluation.propagate(methods, Effects(methods), ())
    return total


class _Survey:
    """All constant work in the methods, with its results."""

    def __init__(self, methods: Sequence[Method]) -> None:
        self._steps: list[Step] = []
        self._stored: dict[Hashable, int] = {}
        self._needed: set[Hashable] = set()
        self._results: list[tuple[Method, Node, list[Any]]] = []
        for method in methods:
            evaluation.remove_dead_nodes(method)
        effects = Effects(methods)
        for method in methods:
            self._visit(method, effects)

    def fold(self, max_growth: float) -> int:
        chosen = worth_folding(self._steps, self._stored, self._needed, max_growth)
        folded = 0
        for step, (method, node, results) in zip(self._steps, self._results, strict=True):
            if step.key in chosen:
                compacted = [compact(each) if isinstance(each, torch.Tensor) else each for each in results]
                folded += evaluation.replace(method, node, compacted, {})
        return folded

    def _visit(self, method: Method, effects: Effects) -> None:
        known: dict[int, Any] = {}
        # For each known value, the stored constants and steps whose tensors it holds.
        origins: dict[int, frozenset[Hashable]] = {}
        for node in walk(method.graph):
            read = frozenset().union(*(origins.get(value.unique(), ()) for value in inputs_of(node)))
            is_step = evaluation.makes_tensors(node)
            is_returned = is_step and any(effects.escapes(method, value) for value in outputs_of(node))
            results = None if is_returned else evaluation.evaluate(method, node, effects, known)
            if results is None or not is_storable(results):
                self._needed |= read
                for value in outputs_of(node):
                    known.pop(value.unique(), None)
                continue
            if node.kind() == "prim::Constant":
                sizes: dict[Hashable, int] = {storage_key(each): total_bytes([each]) for each in tensors_in(results)}
                self._stored |= sizes
                read = frozenset(sizes)
            elif is_step:
                self._steps.append(Step((method, len(self._steps)), read, total_bytes(tensors_in(results))))
                self._results.append((method, node, results))
                read = frozenset([self._steps[-1].key])
            for value in outputs_of(node):
                if list(tensors_in(known[value.unique()])):
                    origins[value.unique()] = read
                if any(use.user.kind() == "prim::Return" for use in value.uses()):
                    self._needed |= read
