"""Stop the source on a made-up input where it would run for ever, fill the memory, or read beyond a tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import by_name, is_plain, is_view, name_of, tensors_in


@dataclass(frozen=True)
class Budget:
    operator_calls: int
    # A loop that doubles a tensor fills the memory in a few dozen calls.
    tensor_bytes: int

    def times(self, factor: int) -> "Budget":
        return Budget(factor * self.operator_calls, factor * self.tensor_bytes)


class Guard(Interceptor):
    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._calls_left = budget.operator_calls
        self._tensor_bytes = budget.tensor_bytes

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls_left -= 1
        if self._calls_left < 0:
            raise TimeoutError("the model takes many more steps than on the given inputs")
        name = name_of(operator)
        if name == "segment_reduce":
            _check_segments(by_name(operator, args, kwargs))
        elif args and isinstance(args[0], Tensor) and args[0].is_cuda:
            _check_indices(name, by_name(operator, args, kwargs))
        result = operator(*args, **kwargs)
        for tensor in filter(is_plain, tensors_in(result)):
            if tensor.numel() * tensor.element_size() > self._tensor_bytes and not is_view(operator):
                raise OverflowError("the model computes much larger tensors than on the given inputs")
        return result


def _check_indices(name: str, arguments: dict[str, Any]) -> None:
    """On a GPU an index out of range trips an assertion, after which no kernel runs in this process."""
    if name == "embedding":
        _check_range(arguments["indices"], 0, len(arguments["weight"]))
    elif isinstance(arguments.get("index"), Tensor) and "dim" in arguments and arguments["self"].dim():
        _check_range(arguments["index"], 0, arguments["self"].size(arguments["dim"]))
    elif name in ("index", "index_put"):
        for index, size in zip(arguments["indices"], arguments["self"].shape, strict=False):
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                break
            if index is not None:
                _check_range(index, -size, size)


def _check_segments(arguments: dict[str, Any]) -> None:
    """The kernel trusts its offsets, and its lengths if it is told to."""
    data, axis = arguments["data"], arguments.get("axis", 0)
    offsets = arguments.get("offsets")
    bounds = arguments["lengths"].cumsum(-1) if offsets is None else offsets
    _check_range(bounds, 0, data.size(axis) + 1)
    if bounds.shape[:-1] != data.shape[:axis] or bool((bounds.diff() < 0).any()):
        raise IndexError("the segments do not fit the data")


def _check_range(index: Tensor, start: int, stop: int) -> None:
    if bool(((index < start) | (index >= stop)).any()):
        raise IndexError("index out of range")
