"""Run the source in float64, whatever dtypes its weights and its calls have.

Operands are widened call by call, so that there is never a float64 copy of all the weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import (
    Arguments,
    by_name,
    is_plain,
    is_seeded,
    is_view,
    name_of,
    tensors_in,
    written_names,
)

WIDER = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
# These only pick elements, often a few from a large table.
LOOKUPS = frozenset({"embedding", "index", "index_select", "gather"})
BLOCK_ELEMENTS = 1 << 20
FEWEST_BLOCK_ROWS = 256


class Float64(Interceptor):
    """To be entered within `undecomposed`."""

    def __init__(self) -> None:
        super().__init__()
        # Stays false for onnxruntime, whose operators are not torch's.
        self.has_computed = False

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        name = name_of(operator)
        if name == "_assert_tensor_metadata":
            return None
        if operator is torch.ops.aten.view.dtype and args[0].is_floating_point():
            raise TypeError("a model that reads the bits of its numbers has no float64 form")
        if is_view(operator):
            # A copy would lose later writes. `to` counts as a view, and its dtype is widened all the same.
            args, kwargs = _mapped(_widened_dtype, (args, kwargs))
            return operator(*args, **kwargs)
        self.has_computed |= name != "_to_copy"
        if name in LOOKUPS:
            return _widened(operator(*args, **kwargs))
        if operator is torch.ops.aten.linear.default and _is_large_matrix(args[1]):
            return _linear_in_blocks(*args, **kwargs)
        if is_seeded(operator) and not written_names(operator):
            # Dropout and recurrent layers only may draw numbers. Their parts tell.
            wide_args, wide_kwargs = _mapped(_widened, (args, kwargs))
            with self:
                result = operator.decompose(*wide_args, **wide_kwargs)
            if result is not NotImplemented:
                return result
        # The same seed gives other numbers in another dtype. Quantized kernels have float32 forms only.
        keeps_float32 = is_seeded(operator) or operator.namespace != "aten" or "quantize" in name
        if keeps_float32:
            new_args, new_kwargs = _mapped(_narrowed, (args, kwargs))
        else:
            new_args, new_kwargs = _mapped(_widened, (args, kwargs))
        result = operator(*new_args, **new_kwargs)
        if not written_names(operator):
            return _mapped(_widened, result)
        originals = _write_back(operator, by_name(operator, args, kwargs), by_name(operator, new_args, new_kwargs))
        return _mapped(lambda leaf: originals.get(id(leaf), leaf), result)


def _is_large_matrix(weight: Tensor) -> bool:
    return is_plain(weight) and weight.dim() == 2 and weight.is_floating_point() and weight.numel() > BLOCK_ELEMENTS


def _linear_in_blocks(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A whole matrix in float64 takes longer to allocate than to multiply with, and a vocabulary's takes gigabytes."""
    features = features.double()
    blocks = weight.split(max(BLOCK_ELEMENTS // weight.shape[1], FEWEST_BLOCK_ROWS))
    result = torch.cat([features @ block.double().T for block in blocks], -1)
    if bias is None:
        return result
    return result + bias


def _mapped(function: Callable[[object], object], value: Any) -> Any:
    """For an operator's arguments or results. pytree would take longer than most operators do."""
    if isinstance(value, list):
        return [_mapped(function, part) for part in value]
    if isinstance(value, tuple):
        return tuple(_mapped(function, part) for part in value)
    if isinstance(value, dict):
        return {key: _mapped(function, part) for key, part in value.items()}
    return function(value)


def _widened(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype in WIDER:
        return value.to(WIDER[value.dtype])
    return _widened_dtype(value)


def _widened_dtype(value: object) -> object:
    if isinstance(value, torch.dtype):
        return WIDER.get(value, value)
    return value


def _narrowed(value: object) -> object:
    if isinstance(value, Tensor) and value.dtype is torch.float64:
        return value.float()
    return value


def _write_back(operator: Operator, given: Arguments, converted: Arguments) -> dict[int, Tensor]:
    """Carry what a call wrote to copies over to the originals. Returns those, by the ids of their copies."""
    originals = {}
    for name in written_names(operator):
        for original, copy in zip(tensors_in(given.get(name)), tensors_in(converted.get(name)), strict=True):
            if copy is not original:
                originals[id(copy)] = original.copy_(copy)
    return originals
