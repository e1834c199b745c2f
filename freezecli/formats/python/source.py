"""A captured model as the source of a job."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from freezecli.base.errors import UnsupportedError, cause_of, is_out_of_memory
from freezecli.base.mapping import LARGE_MODEL_BYTES, TemporaryFiles
from freezecli.base.room import scratch_folder
from freezecli.base.staging import staged
from freezecli.core.model import Hints, Runner
from freezecli.formats.exported._torch import with_tensors
from freezecli.formats.exported.files._torch import save_program
from freezecli.formats.exported.files.archive import OutsideWeights
from freezecli.formats.exported.files.structure import leaf_names
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.source import ExportedSource
from freezecli.formats.python.asked_types import add_type_checks
from freezecli.formats.python.capture import Blueprint, capture
from freezecli.formats.python.eager import EagerRunner
from freezecli.formats.python.weight_file import WeightFile
from freezecli.passes.memory import storage_key, tensors_in


class CapturedSource(ExportedSource):
    """The program lies in a temporary .pt2, so that its weights are mapped and streamed as any file's are."""

    def __init__(
        self, blueprint: Blueprint, device: torch.device, *, for_onnx: bool, output: Path | None = None
    ) -> None:
        """The file goes beside `output` if the temporary folder is full or in memory."""
        self.blueprint = blueprint
        captured = capture(blueprint, for_onnx=for_onnx)
        blueprint.check_weights(captured.program)
        names = captured.input_names
        self._asked = captured.asked
        self._warnings = [*blueprint.warnings, *captured.warnings]
        self._temporary_files = TemporaryFiles()
        program, outside = _without_mapped_weights(captured.program, blueprint.weight_file)
        stored = _stored_bytes(program)
        folder = scratch_folder(blueprint.name, stored, output)
        path = self._temporary_files.add(staged(folder / "captured.pt2"))
        try:
            save_program(program, path)
        except Exception as error:  # pickle's and torch's, for a class that cannot be saved
            hint = "Its inputs and results must be tensors and numbers, in lists, tuples and dictionaries."
            raise UnsupportedError(f"cannot keep the capture of {blueprint.name}: {cause_of(error)}", hint) from error
        del captured, program
        super().__init__(path, device, trust=True, outside=outside)
        self.path = blueprint.name
        self.files = blueprint.files
        self.decoder = blueprint.decoder
        self._device_for_code = self._where_code_runs()
        # Windows sets memory aside for the whole of a private mapping.
        is_free_to_map = device.type == "cpu" and sys.platform != "win32"
        self.maps_its_loads = is_free_to_map and outside is not None and stored < LARGE_MODEL_BYTES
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

    def with_hints(self, **changes: Any) -> "CapturedSource":
        twin = copy.copy(self)
        twin.blueprint = dataclasses.replace(self.blueprint, hints=dataclasses.replace(self.blueprint.hints, **changes))
        return twin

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
        return self._eager_on(self._device_for_code)

    def _eager_on(self, device: torch.device) -> Runner:
        numbers = [name for name, value in self.blueprint.hints.sample.items() if isinstance(value, int | float)]
        return EagerRunner(self.blueprint.load(), device, numbers)

    def _where_code_runs(self) -> torch.device:
        """Code that keeps or makes tensors on the CPU fails on a GPU, though its capture can be moved there."""
        if self.device.type == "cpu":
            return self.device
        try:
            self._eager_on(self.device).call("forward", self.blueprint.hints.sample)
        except (RuntimeError, TypeError) as error:  # the latter is for `numpy()`
            if is_out_of_memory(error):
                raise
            self._warnings.append(f"the model's own code ran on the CPU, since it fails on the GPU: {cause_of(error)}")
            return torch.device("cpu")
        return self.device

    def check_mode(self, warn: Callable[[str], None]) -> None:
        super().check_mode(warn)
        for warning in self._warnings:
            warn(warning)


def _without_mapped_weights(
    program: ExportedProgram, weight_file: WeightFile | None
) -> tuple[ExportedProgram, OutsideWeights | None]:
    """Empty tensors take the place of those that are in a file already. Also returns what loads these."""
    if weight_file is None:
        return program, None
    places = weight_file.places_of(dict(program.named_parameters()))
    state = dict(program.state_dict)
    for name in places:
        state[name] = torch.nn.Parameter(state[name].new_empty(0), state[name].requires_grad)
    return with_tensors(program, state, program.constants), functools.partial(weight_file.tensors, places)


def _stored_bytes(program: ExportedProgram) -> int:
    """A lower bound: tensors that share memory count as one of them."""
    sizes = {}
    for tensor in tensors_in([program.state_dict, program.constants]):
        if tensor.layout is torch.strided and tensor.is_contiguous():
            sizes[storage_key(tensor)] = tensor.nbytes
    return sum(sizes.values())
