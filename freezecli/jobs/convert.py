"""`convert`: TorchScript to an exported program."""

from collections.abc import Callable
from pathlib import Path

from freezecli.base.file_formats import Format
from freezecli.core.model import Draft, Inputs, Runner
from freezecli.formats.exported.draft import ProgramDraft, program_of
from freezecli.formats.exported.source import open_written, write_program
from freezecli.formats.torchscript.lift.lifter import lift
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.jobs.base import Job
from freezecli.recipe.schema import Recipe
from freezecli.report.data import Report, Summary


class Convert(Job):
    source: ScriptSource
    output_format = Format.EXPORTED
    first_step = "lifting the TorchScript code"

    def __init__(self, source: ScriptSource, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.source = source

    @property
    def dtype(self) -> None:
        return None

    def check_settings(self, warn: Callable[[str], None]) -> None:
        super().check_settings(warn)
        if self.recipe.dtype:
            warn("dtype: not applied, since `convert` keeps the parameters as they are; freeze the result to apply it")

    def draft(self, inputs: Inputs | None, report: Report) -> Draft:
        assert inputs is not None
        program = lift(self.source.for_passes(self.recipe.has_custom_passes), inputs, report.warn, for_onnx=False)
        self._input_names = program.input_names
        for name, node in zip(program.input_names, program.placeholders, strict=True):
            if isinstance(node.meta["val"], bool | int | float | str):
                report.warn(f"input '{name}' is fixed to {node.meta['val']}; the file rejects any other value")
        return ProgramDraft(program, self.source.device)

    def write(self, path: Path, report: Report) -> Summary:
        return write_program(program_of(self.latest), self.source.extra_files(), path)

    def open(self, path: Path, report: Report) -> Runner:
        return open_written(path, self._input_names, self.source.device)
