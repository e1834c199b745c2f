"""Plain torch, for TorchScript files and exported programs."""

from collections.abc import Callable

import torch

from freezecli.core.model import TORCH, TORCHSCRIPT
from freezecli.core.steps import Written
from freezecli.formats.exported.calling import ExportedRunner
from freezecli.formats.exported.files._torch import load_with_torch
from freezecli.formats.torchscript._torch import load
from freezecli.formats.torchscript.loading import ScriptRunner


class ScriptRuntime:
    engine = TORCHSCRIPT

    def open(self, written: Written, device: torch.device, warn: Callable[[str], None]) -> ScriptRunner:
        module, functions = load(written.path, device)
        return ScriptRunner(module, functions, device)


class ProgramRuntime:
    engine = TORCH

    def open(self, written: Written, device: torch.device, warn: Callable[[str], None]) -> ExportedRunner:
        with written.path.open("rb") as file:
            return ExportedRunner(load_with_torch(file), written.input_names, device)
