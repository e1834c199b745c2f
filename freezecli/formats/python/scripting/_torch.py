"""torch's private names for making TorchScript. From 2.16 on there are no public ones."""

from typing import Any

import torch
from torch import nn
from torch.jit import _script, _trace

TracerWarning = _trace.TracerWarning


def script(code: Any) -> Any:
    """Compile a module or a function."""
    return _script.script(code)


def trace(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    return _trace.trace(module, inputs, check_trace=False, strict=False)
