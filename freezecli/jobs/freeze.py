"""`freeze`, for both formats."""

from collections.abc import Sequence
from pathlib import Path

import torch

from freezecli.exported.draft import ProgramDraft
from freezecli.exported.freeze import copy_returned_constants, freeze_weights
from freezecli.exported.source import ExportedSource, open_written, write_program
from freezecli.exported.weights import weights_of
from freezecli.formats import Format
from freezecli.jobs.base import Job
from freezecli.model import Draft, Inputs, Runner
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report, Summary
from freezecli.torchscript import _torch
from freezecli.torchscript.freeze.draft import ScriptDraft
from freezecli.torchscript.freeze.selection import select
from freezecli.torchscript.loading import ScriptRunner
from freezecli.torchscript.source import ScriptSource


class FreezeScript(Job):
    source: ScriptSource
    output_format = Format.TORCHSCRIPT
    first_step = "freezing the attributes"
    needs_inputs = False

    def __init__(self, source: ScriptSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source
        self._selection = select(source, recipe)

    def methods(self) -> Sequence[str]:
        return self._selection.callable

    def editable(self, report: Report) -> Sequence[str]:
        tensors = [slot for slot in self._selection.slots if isinstance(slot.value, torch.Tensor)]
        return [slot.path for slot in tensors if slot.kind != "attribute"]

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        self._draft = ScriptDraft(self.source, self._selection, self.recipe, inputs.samples[0] if inputs else {})
        report.attributes = self._draft.fates.records()
        if any(_torch.hooks(self.source.loaded.module)):
            report.warn("the top module's hooks are now part of `forward`, also for callers that skipped them")
        return self._draft

    def write(self, path: Path, report: Report) -> Summary:
        return self._draft.write(path)

    def open(self, path: Path, report: Report) -> Runner:
        return ScriptRunner(_torch.load(path, self.source.device)[0], self.source.device)


class FreezeExported(Job):
    source: ExportedSource
    output_format = Format.EXPORTED
    first_step = "freezing the weights"
    needs_inputs = False

    def __init__(self, source: ExportedSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source

    def editable(self, report: Report) -> Sequence[str]:
        live = {weight.name for weight in weights_of(self._program.module).values() if weight.live}
        return [record.name for record in report.attributes if record.fate == "preserved" and record.name in live]

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        self._program = self.source.program()
        report.attributes = freeze_weights(self._program, self.recipe, self.source.path)
        return ProgramDraft(self._program, self.source.device)

    def write(self, path: Path, report: Report) -> Summary:
        copy_returned_constants(self._program.module)
        return write_program(self._program, self.source.extra_files(), path)

    def open(self, path: Path, report: Report) -> Runner:
        return open_written(path, self._program.input_names, self.source.device)
