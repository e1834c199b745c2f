"""`convert`: TorchScript to an exported program."""

from pathlib import Path

from freezecli.exported.draft import ProgramDraft
from freezecli.exported.source import open_written, write_program
from freezecli.formats import Format
from freezecli.jobs.base import Job
from freezecli.model import Draft, Inputs, Runner
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report, Summary
from freezecli.torchscript.lift.lifter import lift
from freezecli.torchscript.source import ScriptSource


class Convert(Job):
    source: ScriptSource
    output_format = Format.EXPORTED
    first_step = "lifting the TorchScript code"

    def __init__(self, source: ScriptSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        assert inputs is not None
        self._program = lift(self.source.for_passes(), inputs, report.warn, for_onnx=False)
        for name, node in zip(self._program.input_names, self._program.placeholders, strict=True):
            if isinstance(node.meta["val"], bool | int | float | str):
                report.warn(f"input '{name}' is fixed to {node.meta['val']}; the file rejects any other value")
        return ProgramDraft(self._program, self.source.device)

    def write(self, path: Path, report: Report) -> Summary:
        return write_program(self._program, self.source.extra_files(), path)

    def open(self, path: Path, report: Report) -> Runner:
        return open_written(path, self._program.input_names, self.source.device)
