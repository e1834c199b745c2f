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
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.python.capture import Blueprint, capture
from freezecli.formats.python.eager import EagerRunner


class CapturedSource(ExportedSource):
    """The program lies in a temporary .pt2, so that its weights are mapped and streamed as any file's are."""

    def __init__(self, blueprint: Blueprint, device: torch.device) -> None:
        self.blueprint = blueprint
        program, names = capture(blueprint)
        blueprint.check_weights(program)
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        path = cleanup.enter_context(staged(Path(tempfile.gettempdir(), "captured.pt2")))
        try:
            torch.export.save(program, path)
        except Exception as error:
            hint = "Its inputs and results must be tensors and numbers, in lists, tuples and dictionaries."
            raise UnsupportedError(f"cannot keep the capture of {blueprint.name}: {cause_of(error)}", hint) from error
        del program
        super().__init__(path, device, trust=True)
        self.path, self.files = blueprint.name, blueprint.files
        recorded = [self._free_axes.get(name, {}) for name in self._inputs]
        self._inputs = dict(zip(names, self._inputs.values(), strict=True))
        declared = blueprint.hints.free_axes or {}
        self._free_axes = {
            name: {axis: declared[name][axis] for axis in axes}
            for name, axes in zip(names, recorded, strict=True)
            if axes
        }

    def hints(self, method: str) -> Hints:
        return dataclasses.replace(self.blueprint.hints, free_axes=self._free_axes)

    def interface(self) -> list[str]:
        """The names of its inputs and outputs."""
        return [*self._inputs, *leaf_names(self.exported.call_spec.out_spec)]

    def fixed_axes(self) -> list[str]:
        """The axes that were to be free, and that the model does not let vary."""
        declared = self.blueprint.hints.free_axes or {}
        places = ((name, axis, label) for name, axes in declared.items() for axis, label in axes.items())
        return list(
            dict.fromkeys(str(label) for name, axis, label in places if axis not in self._free_axes.get(name, {}))
        )

    def reference(self) -> Runner:
        """The eager model, so that a faulty capture is caught too."""
        return EagerRunner(self.blueprint.load(), self.device)

    def check_mode(self, warn: Callable[[str], None]) -> None:
        super().check_mode(warn)
        for warning in self.blueprint.warnings:
            warn(warning)
