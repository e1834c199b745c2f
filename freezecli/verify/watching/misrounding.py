"""Run a quantized source as another right runtime might, with some of its values rounded to the neighbouring step."""

from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import Arguments, by_name, name_of, written_names

# Of a tensor's elements, this share is moved, and at least about this many.
SHARE = 1 / 8
FEWEST = 8
# Operators of `aten` that round a quantized result. Parts of names count.
ROUNDING = ("quantize", "avg_pool", "mean", "upsample", "sigmoid", "tanh")
DYNAMIC_STEPS = 127


class Misrounding(Interceptor):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.has_rounded = False
        self._generator = torch.Generator().manual_seed(seed)

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        name = name_of(operator)
        step = _step_of_operand(operator, args, kwargs)
        if step is not None:
            return operator(self._moved(args[0], step), *args[1:], **kwargs)
        result = operator(*args, **kwargs)
        rounds = operator.namespace == "quantized" or any(part in name for part in ROUNDING)
        if not (rounds and isinstance(result, Tensor) and result.is_quantized) or written_names(operator):
            return result
        scale = result.q_scale()
        moved = self._moved(result.dequantize(), scale)
        return torch.quantize_per_tensor(moved, scale, result.q_zero_point(), result.dtype)

    def _moved(self, tensor: Tensor, step: float) -> Tensor:
        self.has_rounded = True
        draws = torch.rand(tensor.shape, generator=self._generator).to(tensor.device) * 2 - 1
        share = max(SHARE, FEWEST / max(tensor.numel(), 1))
        is_moved = draws.abs() < share
        return tensor + is_moved * draws.sign() * step


def _step_of_operand(operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> float | None:
    """The step to which an operator rounds its floats, if it does so and gives no quantized tensor."""
    name = name_of(operator)
    if "dynamic" in name or name in ("quantized_lstm", "quantized_gru"):
        operand = args[0]
        if not operand.numel():
            return None
        return float(operand.max() - operand.min()) / DYNAMIC_STEPS
    is_decomposed = operator.namespace == "quantized_decomposed" and name == "quantize_per_tensor"
    if is_decomposed or "fake_quantize" in name or "obs_fq" in name:
        scale = torch.as_tensor(by_name(operator, args, kwargs)["scale"])
        if scale.numel() == 1:
            return float(scale)
    return None
