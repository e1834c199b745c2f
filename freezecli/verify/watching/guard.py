"""Stop the source on a made-up input where it would run for ever, or leave the GPU unusable."""

from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import by_name, name_of


class Guard(Interceptor):
    def __init__(self, most_calls: int) -> None:
        super().__init__()
        self._calls_left = most_calls

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls_left -= 1
        if self._calls_left < 0:
            raise TimeoutError("the model takes many more steps than on the given inputs")
        if args and isinstance(args[0], Tensor) and args[0].is_cuda:
            _check_indices(name_of(operator), by_name(operator, args, kwargs))
        return operator(*args, **kwargs)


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


def _check_range(index: Tensor, start: int, stop: int) -> None:
    if bool(((index < start) | (index >= stop)).any()):
        raise IndexError("index out of range")
