"""Stop the source before the first kernel that is not known to survive an empty tensor."""

from typing import Any

import torch

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.rejection import Stopped
from freezecli.verify.watching.operands import Arguments, is_view, name_of

# Beside views and elementwise operators. Most transformers reject an empty axis before they call any other.
EVERYDAY = frozenset(
    {
        *("arange", "empty", "full", "ones", "zeros", "new_ones", "new_zeros", "scalar_tensor"),
        *("_to_copy", "_local_scalar_dense", "cat", "embedding", "index"),
        *("all", "any", "cumsum", "mean", "sum"),
        *("addmm", "bmm", "mm", "native_layer_norm"),
    }
)


class EverydayKernels(Interceptor):
    def __init__(self, most_calls: int) -> None:
        super().__init__()
        self._calls_left = most_calls
        self.has_stopped = False

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        self._calls_left -= 1
        is_everyday = is_view(operator) or torch.Tag.pointwise in operator.tags or name_of(operator) in EVERYDAY
        if self._calls_left < 0 or operator.namespace != "aten" or not is_everyday:
            self.has_stopped = True
            raise Stopped(f"{operator} is to be tried in a copy of the process")
        return operator(*args, **kwargs)
