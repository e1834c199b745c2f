"""A TorchScript module under the pass pipeline."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from freezecli.base.errors import cause_of
from freezecli.core.model import Observation, Runner, Sample
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Module
from freezecli.formats.torchscript.freeze import watching
from freezecli.formats.torchscript.freeze.assembly import assembled
from freezecli.formats.torchscript.freeze.editor import editors_for
from freezecli.formats.torchscript.freeze.evaluation import copy_returned_constants
from freezecli.formats.torchscript.freeze.fates import Fates
from freezecli.formats.torchscript.freeze.methods import Method, inlined_method
from freezecli.formats.torchscript.freeze.passes import PASSES
from freezecli.formats.torchscript.freeze.selection import Selection
from freezecli.formats.torchscript.graph import walk
from freezecli.formats.torchscript.loading import ScriptRunner
from freezecli.formats.torchscript.source import ScriptSource, summarize
from freezecli.formats.torchscript.tree import Slot, tensors_of
from freezecli.passes.passes import SHARED_PASSES
from freezecli.passes.runner import check_options
from freezecli.recipe.schema import PassStep, Recipe
from freezecli.report.data import Summary


class ScriptDraft:
    def __init__(self, source: ScriptSource, selection: Selection, recipe: Recipe, example: Sample) -> None:
        self._source = source
        self._selection = selection
        for tensor in tensors_of(source.root):
            tensor.requires_grad_(False)
        self._methods = [inlined_method(path, owner, example) for path, owner in selection.methods.items()]
        self.fates = Fates(source, selection, self._methods, recipe.freeze_interfaces)
        copy_returned_constants(self._methods)

    def apply(self, step: PassStep, custom: Callable[..., Any] | None) -> int | None:
        if custom:
            return None
        if rewrite := SHARED_PASSES.get(step.name):
            check_options(step, rewrite)
            editors = editors_for(self._methods)
            changed = sum(rewrite(editor, **step.options) for editor in editors)
            for editor in editors:
                editor.finish()
            return changed
        check_options(step, PASSES[step.name])
        return PASSES[step.name](self._methods, **step.options)

    def problems(self) -> list[str]:
        problems = []
        for method in self._methods:
            try:
                method.graph.lint()
            except RuntimeError as error:
                problems.append(f"the graph of `{method.path}` is malformed: {cause_of(error)}")
        return problems

    def runner(self) -> Runner:
        return ScriptRunner(self._reloaded(self._methods), self._source.device)

    def has_branches(self) -> bool:
        return any(watching.is_models_branch(method, node) for method in self._methods for node in walk(method.graph))

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation:
        return watching.observe(self._methods, self._reloaded, calls, self._source.device, outputs=outputs)

    def write(self, path: Path) -> Summary:
        with self._assembled(self._methods) as module:
            _torch.save(module, self._source.archive.extra_files, path)
        parameters = [slot.value for slot, kind in self._kinds().items() if kind == "parameter"]
        return summarize([method.graph for method in self._methods], parameters)

    def _kinds(self) -> dict[Slot, str]:
        """An attribute that stays only because it shares memory is left out of the state dict."""
        kinds = {slot: slot.kind if slot in self.fates.written else "attribute" for slot in self.fates.kept}
        return kinds | {slot: slot.kind for slot in self._selection.slots}

    def _assembled(self, methods: Sequence[Method]) -> AbstractContextManager[Module]:
        return assembled(self._source, methods, self._kinds(), self._selection.whole_modules)

    def _reloaded(self, methods: Sequence[Method]) -> Module:
        with self._assembled(methods) as module:
            return _torch.load(_torch.to_bytes(module), self._source.device)[0]
