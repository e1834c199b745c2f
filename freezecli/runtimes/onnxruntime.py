"""onnxruntime, in which every ONNX file is verified."""

from collections.abc import Callable

import torch

from freezecli.core.model import ONNXRUNTIME
from freezecli.core.steps import Written
from freezecli.formats.onnx.running.runner import OnnxRunner


class OnnxRuntime:
    engine = ONNXRUNTIME

    def open(self, written: Written, device: torch.device, warn: Callable[[str], None]) -> OnnxRunner:
        runner = OnnxRunner(written.path, device, written.renames)
        if device.type == "cuda" and not runner.uses_cuda:
            warn("onnxruntime has no CUDA provider here, so the file was verified on the CPU. It needs onnxruntime-gpu")
        return runner
