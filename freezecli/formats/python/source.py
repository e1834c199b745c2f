"""A captured model as the source of a job."""

import contextlib
import dataclasses
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

import torch

from freezecli.base.errors import UnsupportedError, cause_of
from freezecli.base.staging import staged
from freezecli.core.model import Hints, Runner
from freezecli.formats.exported.files.structure import leaf_names
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.python.asked_types import add_type_checks
from freezecli.formats.python.capture import Blueprint, capture
from freezecli.formats.python.eager import EagerRunner


class CapturedSource(ExportedSource):
    """The program lies in a temporary .pt2, so that its weights are mapped and streamed as any file's are."""

    def __init__(self, blueprint: Blueprint, device: torch.device, *, for_onnx: bool) -> None:
        self.blueprint = blueprint
        captured = capture(blueprint, for_onnx=for_onnx)
        blueprint.check_weights(captured.program)
        names = captured.input_names
        self._asked = captured.asked
        self._warnings = [*blueprint.warnings, *captured.warnings]
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        path = cleanup.enter_context(staged(Path(tempfile.gettempdir(), "captured.pt2")))
        try:
            torch.export.save(captured.program, path)
        except Exception as error:  # pickle's and torch's, for a class that cannot be saved
            hint = "Its inputs and results must be tensors and numbers, in lists, tuples and dictionaries."
            raise UnsupportedError(f"cannot keep the capture of {blueprint.name}: {cause_of(error)}", hint) from error
        del captured
        super().__init__(path, device, trust=True)
        self.path = blueprint.name
        self.files = blueprint.files
        self.decoder = blueprint.decoder
        recorded = [self._free_axes.get(name, {}) for name in self._inputs]
        self._inputs = dict(zip(names, self._inputs.values(), strict=True))
        declared = blueprint.hints.free_axes or {}
        self._free_axes = {}
        for name, axes in zip(names, recorded, strict=True):
            if axes:
                self._free_axes[name] = {axis: declared[name][axis] for axis in axes}

    def program(self, *, for_custom_passes: bool = False, stays_in_torch: bool = False) -> Program:
        program = super().program(for_custom_passes=for_custom_passes, stays_in_torch=stays_in_torch)
        if stays_in_torch:
            add_type_checks(program, self._asked)
        return program

    def hints(self, method: str) -> Hints:
        return dataclasses.replace(self.blueprint.hints, free_axes=self._free_axes)

    def interface(self) -> list[str]:
        """The names of its inputs and outputs."""
        return [*self._inputs, *leaf_names(self.exported.call_spec.out_spec)]

    def fixed_axes(self) -> list[str]:
        """The axes that were to be free, and that the model does not let vary."""
        declared = self.blueprint.hints.free_axes or {}
        fixed = []
        for name, axes in declared.items():
            fixed += [str(label) for axis, label in axes.items() if axis not in self._free_axes.get(name, {})]
        return list(dict.fromkeys(fixed))

    def reference(self) -> Runner:
        """The eager model, so that a faulty capture is caught too."""
        return EagerRunner(self.blueprint.load(), self.device)

    def check_mode(self, warn: Callable[[str], None]) -> None:
        super().check_mode(warn)
        for warning in self._warnings:
            warn(warning)
