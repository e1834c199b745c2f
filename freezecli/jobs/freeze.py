"""`freeze`, for both formats."""

from collections.abc import Sequence
from pathlib import Path

import torch

from freezecli.base.file_formats import Format
from freezecli.core.model import Draft, Inputs, Runner
from freezecli.formats.exported.draft import ProgramDraft, program_of
from freezecli.formats.exported.freeze import copy_returned_constants, freeze_weights
from freezecli.formats.exported.source import ExportedSource, open_written, write_program
from freezecli.formats.exported.weights import weights_of
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.freeze.draft import ScriptDraft
from freezecli.formats.torchscript.freeze.selection import select
from freezecli.formats.torchscript.loading import ScriptRunner
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.base import Job
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report, Summary


class FreezeScript(Job):
    source: ScriptSource
    output_format = Format.TORCHSCRIPT
    first_step = "freezing the attributes"
    keeps_axes_free = False
    may_tune = True

    def __init__(self, source: ScriptSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source
        self._selection = select(source, recipe)

    def methods(self) -> Sequence[str]:
        return self._selection.callable

    def editable(self) -> Sequence[str]:
        tensors = [slot for slot in self._selection.slots if isinstance(slot.value, torch.Tensor)]
        return [slot.path for slot in tensors if slot.kind != "attribute"]

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        draft = ScriptDraft(self.source, self._selection, self.recipe, inputs.samples[0] if inputs else {})
        report.attributes = draft.fates.records()
        if any(_torch.hooks(self.source.loaded.module)):
            report.warn("the top module's hooks are now part of `forward`, also for callers that skipped them")
        return draft

    def write(self, path: Path, report: Report) -> Summary:
        assert isinstance(self.latest, ScriptDraft)
        return self.latest.write(path)

    def open(self, path: Path, report: Report) -> Runner:
        return ScriptRunner(_torch.load(path, self.source.device)[0], self.source.device)


class FreezeExported(Job):
    source: ExportedSource
    output_format = Format.EXPORTED
    first_step = "freezing the weights"
    keeps_axes_free = False
    may_tune = True

    def __init__(self, source: ExportedSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source
        self._editable: list[str] = []

    def editable(self) -> Sequence[str]:
        return self._editable

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        program = self.source.program(for_custom_passes=self.recipe.has_custom_passes)
        report.attributes = freeze_weights(program, self.recipe, self.source.path)
        live = {weight.name for weight in weights_of(program.module).values() if weight.live}
        self._editable = [each.name for each in report.attributes if each.fate == "preserved" and each.name in live]
        self._input_names = program.input_names
        return ProgramDraft(program, self.source.device)

    def write(self, path: Path, report: Report) -> Summary:
        program = program_of(self.latest)
        copy_returned_constants(program.module)
        return write_program(program, self.source.extra_files(), path)

    def open(self, path: Path, report: Report) -> Runner:
        return open_written(path, self._input_names, self.source.device)
