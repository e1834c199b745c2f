"""--keep-output on the source's side: a file with only some results is held to a source with only those."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from freezecli.base._torch import pytree
from freezecli.core.model import Results, Runner, Sample, Source, TorchRunner
from freezecli.core.results import is_chosen, named_leaves, only


def with_only(source: Source, patterns: Sequence[str]) -> Source:
    """The same source, but for what its reference returns."""
    names = None
    if output_names := getattr(source, "output_names", None):
        names = output_names()
    twin: Any = copy.copy(source)
    twin.reference = lambda: _Choosing(source.reference(), patterns, names)
    return twin  # type: ignore[no-any-return]


class _Choosing(Runner):
    def __init__(self, runner: Runner, patterns: Sequence[str], flat_names: Sequence[str] | None) -> None:
        """`flat_names` are for a runner whose `bind` may give its results flat."""
        self._runner = runner
        self._patterns = patterns
        self._flat_names = flat_names

    def call(self, method: str, sample: Sample) -> Results:
        results = self._runner.call(method, sample)
        if method != "forward":  # one that `freeze` preserves
            return results
        values = {name: value for name, value in results.values.items() if is_chosen(name, self._patterns)}
        structure = results.structure
        if structure is not None:
            names = iter(results.values)
            structure = only(structure, lambda _: next(names) in values)
        return dataclasses.replace(results, values=values, structure=structure)

    def bind(self, method: str, arguments: Sample) -> Callable[[], object]:
        assert isinstance(self._runner, TorchRunner)
        call = self._runner.bind(method, arguments)

        def chosen_results() -> list[Any]:
            returned = call()
            if self._flat_names is None:
                leaves = list(named_leaves(returned))
            else:
                leaves = list(zip(self._flat_names, pytree.tree_leaves(returned), strict=True))
            return [value for name, value in leaves if is_chosen(name, self._patterns)]

        return chosen_results

    def prepare(self, method: str, sample: Sample) -> Callable[[], object]:
        return self._runner.prepare(method, sample)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._runner.tensors()
