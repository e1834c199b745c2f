"""Stop the source on a made-up input where it would run for ever, fill the memory, or read beyond a tensor."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.watching.operands import by_name, is_plain, is_view, name_of, tensors_in
from freezecli.verify.watching.trusting import check_indices, check_operands, trusts_operands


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
        if trusts_operands(operator):
            check_operands(operator, by_name(operator, args, kwargs), self._tensor_bytes)
        elif args and isinstance(args[0], Tensor) and args[0].is_cuda:
            check_indices(name_of(operator), by_name(operator, args, kwargs))
        result = operator(*args, **kwargs)
        for tensor in filter(is_plain, tensors_in(result)):
            if tensor.numel() * tensor.element_size() > self._tensor_bytes and not is_view(operator):
                raise OverflowError("the model computes much larger tensors than on the given inputs")
        return result
