"""Run the source as another right runtime might: rounding the other way, and breaking ties the other way."""

from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Operator
from freezecli.verify.watching.approximating import GATED
from freezecli.verify.watching.disturbing import Disturbance
from freezecli.verify.watching.operands import Arguments, by_name, is_plain, name_of, tensors_in

# These err by a few units in the last place of their result.
ELEMENTWISE = frozenset(
    {"add", "sub", "rsub", "mul", "div", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "exp2", "log", "log2", "log10"}
    | {"tan", "sinh", "cosh", "lerp", "addcmul", "addcdiv", "_softmax", "_safe_softmax", "prod", "cumprod"}
)
# These err by a few units in the last place of their terms, even where the terms cancel. Parts of names count.
SUMS = ("mm", "mv", "dot", "conv", "linear", "sum", "mean", "var", "std", "norm", "avg_pool", "attention", "rnn")
MORE_SUMS = ("upsample_b", "grid_sampler", "dist", "fft", "linalg", "log_softmax", "transformer", "trace")
# onnxruntime approximates these to within a few epsilons, however small the result is.
APPROXIMATED = frozenset({"sigmoid", "tanh", "elu", "celu", "softplus", "erf", "erfc", "sin", "cos", "hardsigmoid"})
# Among equal values, these may return any index.
UNORDERED = frozenset({"sort", "topk", "kthvalue", "mode", "median", "nanmedian"})
# Whole numbers outside this range are counts, masks and the values that hide a score, which no runtime rounds.
ROUNDED_WHOLE_NUMBERS = (2.0**16, 1e30)
MOST_VALUES_FOR_SCALE = 4096


class Shaking(Disturbance):
    """Moves each result that is rounded by `ulps` units in its last place. Opposite `ulps` make opposite moves."""

    def __init__(self, ulps: float, precision: torch.dtype | None) -> None:
        super().__init__()
        self._ulps = ulps
        self._least_epsilon = 0.0
        if precision is not None:
            self._least_epsilon = torch.finfo(precision).eps
        self._generator = torch.Generator().manual_seed(int(abs(ulps)))

    def nudged(self, tensor: Tensor) -> Tensor:
        """An input, moved as the results are."""
        if not _can_move(tensor):
            return tensor
        return self._moved(tensor, tensor.abs())

    def nudged_zeros(self, tensor: Tensor) -> Tensor:
        return self._signs(tensor) * self._ulps * torch.finfo(tensor.dtype).tiny

    def disturb(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        name = name_of(operator)
        gated_size = None
        if name in GATED:
            # Before the call, which may write to its operand.
            gated_size = _gated(name, by_name(operator, args, kwargs)).abs()
        result = self.kernel(operator, args, kwargs)
        if name in UNORDERED and self._ulps > 0 and "out" not in kwargs:
            return _from_the_other_end(operator, args, kwargs, result)
        for tensor in filter(_can_move, tensors_in(result)):
            if name in APPROXIMATED:
                tensor.add_(self._steps(tensor))
            elif gated_size is not None:
                tensor.add_(self._steps(tensor) * gated_size.nan_to_num(0, 0, 0))
            elif name in ELEMENTWISE:
                tensor.copy_(self._moved(tensor, tensor.abs()))
            elif not operator.is_view and any(part in name for part in SUMS + MORE_SUMS):
                tensor.copy_(self._moved(tensor, tensor.abs() + _scale(tensor)))
        return result

    def _moved(self, tensor: Tensor, scale: Tensor) -> Tensor:
        low, high = ROUNDED_WHOLE_NUMBERS
        size = tensor.abs().double()
        is_exact = (tensor == tensor.round()) & ((size < low) | (size > high))
        return torch.where(is_exact, tensor, tensor + self._steps(tensor) * scale)

    def _steps(self, tensor: Tensor) -> Tensor:
        return self._signs(tensor) * (self._ulps * max(torch.finfo(tensor.dtype).eps, self._least_epsilon))

    def _signs(self, tensor: Tensor) -> Tensor:
        return (torch.randint(2, tensor.shape, generator=self._generator, dtype=torch.int8) * 2 - 1).to(tensor)


def _gated(name: str, arguments: Arguments) -> Tensor:
    """What an operator multiplies with its gate."""
    operand: Tensor = arguments["self"]
    if name == "glu":
        return operand.chunk(2, arguments.get("dim", -1))[0]
    return operand


def _can_move(tensor: Tensor) -> bool:
    if not (is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1):
        return False
    return tensor.numel() > 0 and 0 not in tensor.stride()


def _scale(tensor: Tensor) -> Tensor:
    step = max(1, tensor.numel() // MOST_VALUES_FOR_SCALE) | 1
    return tensor.flatten()[::step].abs().nan_to_num(0, 0, 0).median()


def _from_the_other_end(operator: Operator, args: tuple[Any, ...], kwargs: Arguments, result: object) -> object:
    """The result of an operator that picks among equal values, had it met them in the opposite order."""
    arguments = by_name(operator, args, kwargs)
    if not isinstance(result, tuple) or not args[0].dim() or arguments.get("stable"):
        return result
    axis = arguments.get("dim", -1)
    values, indices = operator(args[0].flip(axis), *args[1:], **kwargs)
    return values, args[0].size(axis) - 1 - indices
