"""Follow random draws through the source. Trying a few seeds would miss results that happen to agree."""

from typing import Any

import torch
from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.passes.memory import storage_key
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


class Chance(Interceptor):
    """Marks the tensors that depend on a draw.

    One instance watches all the calls on a load, since state may carry a draw from one to the next.
    """

    def __init__(self) -> None:
        super().__init__()
        self._random: set[int] = set()
        # A draw has decided a branch, a number or a size, after which any result may differ, even in shape.
        self.has_steered = False

    def is_random(self, value: object) -> bool:
        return isinstance(value, Tensor) and is_plain(value) and storage_key(value) in self._random

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        arguments = by_name(operator, args, kwargs)
        name = name_of(operator)
        is_random = any(map(self.is_random, tensors_in(list(arguments.values()))))
        if is_random and self._steers(operator, arguments):
            self.has_steered = True
        if is_random and name == "mul":
            is_random = not any(map(self._is_zero, args))
        is_random = is_random or (is_seeded(operator) and not _is_certain(name, arguments))
        result = operator(*args, **kwargs)
        if is_view(operator):
            return result
        for tensor in filter(is_plain, tensors_in(result)):
            if is_random:
                self._random.add(storage_key(tensor))
            elif not written_names(operator):
                self._random.discard(storage_key(tensor))  # the key of freed memory is used again
        return result

    def _steers(self, operator: Operator, arguments: Arguments) -> bool:
        if name_of(operator) == "index":
            indices = tensors_in(arguments["indices"])
            return any(self.is_random(index) and index.dtype is torch.bool for index in indices)
        return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags

    def _is_zero(self, factor: object) -> bool:
        """Whether a factor is surely zero. Models that add noise often have a setting that scales it to nothing."""
        return not self.is_random(factor) and not torch.as_tensor(factor).any()


def _is_certain(name: str, arguments: Arguments) -> bool:
    if name == "bernoulli":
        chance = torch.as_tensor(arguments.get("p", arguments["self"]))
        return bool(((chance == 0) | (chance == 1)).all())
    return arguments.get("train") is False or arguments.get("training") is False
