"""A TorchScript module as the draft of a job."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from freezecli.base.errors import UsageError, cause_of
from freezecli.core.model import Runner, Sample
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.steps import Condition, LoadedPass, Observation, Written
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Module
from freezecli.formats.torchscript.freeze import watching
from freezecli.formats.torchscript.freeze.assembly import assembled
from freezecli.formats.torchscript.freeze.editor import editors_for
from freezecli.formats.torchscript.freeze.evaluation import copy_returned_constants, remove_dead_nodes
from freezecli.formats.torchscript.freeze.fates import Fates
from freezecli.formats.torchscript.freeze.methods import Method, inlined_method
from freezecli.formats.torchscript.freeze.outputs import keep_outputs
from freezecli.formats.torchscript.freeze.raw_pictures import take_raw
from freezecli.formats.torchscript.freeze.selection import Selection
from freezecli.formats.torchscript.graph import walk
from freezecli.formats.torchscript.loading import ScriptRunner
from freezecli.formats.torchscript.source import ScriptSource, summarize
from freezecli.formats.torchscript.tree import Slot, tensors_of
from freezecli.recipe.pass_table import Level
from freezecli.recipe.schema import Recipe


class ScriptDraft:
    level = Level.TORCHSCRIPT

    def __init__(self, source: ScriptSource, selection: Selection, recipe: Recipe, example: Sample) -> None:
        self._source = source
        self._selection = selection
        for tensor in tensors_of(source.root):
            tensor.requires_grad_(False)
        self._methods = [inlined_method(path, owner, example) for path, owner in selection.methods.items()]
        if recipe.keep_outputs:
            if self._entry.path != "forward":
                raise UsageError(f"--keep-output is for `forward`, and {source.path} has none", "Leave it out.")
            keep_outputs(self._entry, recipe.keep_outputs)
        self.fates = Fates(source, selection, self._methods, recipe.freeze_interfaces)
        copy_returned_constants(self._methods)
        # Kept while nothing changes: torch's lint takes time in proportion to nodes times blocks.
        self._problems: list[str] | None = None

    def apply(self, loaded: LoadedPass) -> int:
        changed = self._apply(loaded)
        if changed or loaded.is_custom:
            self._problems = None
        return changed

    def _apply(self, loaded: LoadedPass) -> int:
        if loaded.is_custom:
            return sum(_apply_custom(loaded, method.graph) for method in self._methods)
        if not loaded.takes_editor:
            return int(loaded.function(self._methods))
        editors = editors_for(self._methods)
        changed: int = sum(map(loaded.function, editors))
        for editor in editors:
            editor.finish()
        return changed

    def problems(self) -> list[str]:
        if self._problems is None:
            self._problems = []
            for method in self._methods:
                try:
                    method.graph.lint()
                except RuntimeError as error:
                    self._problems.append(f"the graph of `{method.path}` is malformed: {cause_of(error)}")
        return self._problems

    def remove_checks(self) -> None:
        """The source's own assertions are no conditions of ours, and stay."""
        for method in self._methods:
            for check in method.checks:
                check.branch.destroy()
            remove_dead_nodes(method)

    def take_raw(self, picture: RawPicture) -> None:
        take_raw(self._entry, picture, self._source.device)

    @property
    def _entry(self) -> Method:
        [method] = [method for method in self._methods if method.path == self._selection.callable[0]]
        return method

    def runner(self) -> Runner:
        return self._reloaded(self._methods)

    def has_branches(self) -> bool:
        return any(watching.is_models_branch(method, node) for method in self._methods for node in walk(method.graph))

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation:
        return watching.observe(self._methods, self._reloaded, calls, outputs=outputs)

    def write(self, path: Path) -> Written:
        with self._assembled(self._methods) as module:
            _torch.save(module, self._source.archive.extra_files, path)
        parameters = [slot.value for slot, kind in self._kinds().items() if kind == "parameter"]
        summary = summarize([method.graph for method in self._methods], parameters)
        preserved = [slot for slot in self._selection.slots if isinstance(slot.value, torch.Tensor)]
        editable = [slot.path for slot in preserved if slot.kind != "attribute"]
        texts = dict.fromkeys(check.text for method in self._methods for check in method.checks)
        conditions = [Condition(text) for text in texts]
        return Written(path, summary, editable, conditions)

    def _kinds(self) -> dict[Slot, str]:
        """An attribute that stays only because it shares memory is left out of the state dict."""
        kinds = {slot: slot.kind if slot in self.fates.written else "attribute" for slot in self.fates.kept}
        return kinds | {slot: slot.kind for slot in self._selection.slots}

    def _assembled(self, methods: Sequence[Method]) -> AbstractContextManager[Module]:
        return assembled(self._source, methods, self._kinds(), self._selection.whole_modules)

    def _reloaded(self, methods: Sequence[Method]) -> ScriptRunner:
        with self._assembled(methods) as module:
            return ScriptRunner(*_torch.load(_torch.to_bytes(module), self._source.device), self._source.device)


def _apply_custom(loaded: LoadedPass, graph: _torch.Graph) -> int:
    before = _wiring(graph)
    result = loaded.function(graph)
    if not isinstance(result, int | None):
        raise loaded.cannot_return(result, "nothing or a count, and changes a TorchScript graph in place")
    if type(result) is int:
        return result
    after = _wiring(graph)
    return max(len(before - after), len(after - before))


def _wiring(graph: _torch.Graph) -> set[tuple[str, tuple[int, ...]]]:
    return {(node.kind(), tuple(value.unique() for value in node.outputs())) for node in walk(graph)}
