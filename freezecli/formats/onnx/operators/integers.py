"""Operators that torch allows on integers and booleans, and ONNX or onnxruntime only on floats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _on_integers(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Any]:
    return lambda x: NotImplemented if x.is_floating_point() or x.is_complex() else function(x)


ON_INTEGERS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("floor", "ceil", "round", "trunc", "fix"), torch.clone),
    "relu": lambda x: x * (x > 0),
    "isnan": lambda x: torch.zeros_like(x, dtype=torch.bool),
    "isfinite": lambda x: torch.ones_like(x, dtype=torch.bool),
    "angle": lambda x: x.float().angle(),
}
FORMS = {f"{name}.default": _on_integers(function) for name, function in ON_INTEGERS.items()}
