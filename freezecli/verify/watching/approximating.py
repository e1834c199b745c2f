"""Run the source with the error that onnxruntime's kernels have however small their result is."""

from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import Arguments, by_name, is_plain, name_of

# Measured over -30 to 30, its sigmoid errs by at most 1.4e-7, and its ELU and GELU by less.
KERNEL_ERROR = 2 * torch.finfo(torch.float32).eps
# These are their operand, or half of it, times a gate that is approximated.
GATED = frozenset({"gelu", "silu", "mish", "hardswish", "glu"})
# These compute exp(x) - 1 below zero.
EXPONENTIAL = frozenset({"elu", "celu", "selu"})
# Beyond this operand a gate is 0 or 1.
GATES_SATURATE = 18


class Approximating(Interceptor):
    """With the seed 0 every error is upwards, as in a sum of scores. With any other, the signs are drawn."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.has_approximated = False
        self._seed = seed
        self._generator = torch.Generator().manual_seed(seed)

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        # Before the call, which may write to its operand.
        weight = _weight_of_error(name_of(operator), operator, args, kwargs)
        result = operator(*args, **kwargs)
        if weight is None or result.dtype is not torch.float32 or not is_plain(result):
            return result
        self.has_approximated = True
        if self._seed:
            signs = torch.randint(2, result.shape, generator=self._generator) * 2 - 1
            weight = weight * signs.to(result)
        return result.add_(weight * KERNEL_ERROR)


def _weight_of_error(name: str, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
    """What the kernel's error is multiplied with in each element, or None for a kernel that only rounds."""
    if name == "sigmoid":
        return 1.0
    if name in EXPONENTIAL:
        return args[0] < 0
    if name in GATED:
        return gated_size(name, args[0], by_name(operator, args, kwargs).get("dim", -1))
    return None


def gated_size(name: str, operand: Tensor, axis: int) -> Tensor:
    """The size of what a gate is multiplied with, and 0 where the gate is exact. `axis` is the one that GLU halves."""
    values = gates = operand
    if name == "glu":
        values, gates = operand.chunk(2, axis)
    return (values * (gates.abs() <= GATES_SATURATE)).abs().nan_to_num(0, 0, 0)
