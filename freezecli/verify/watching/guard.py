"""Stop the source on a made-up input where it would run for ever, fill the memory, or read beyond a tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from freezecli.base._torch import Interceptor, Operator
from freezecli.verify.preconditions import checks
from freezecli.verify.preconditions.table import check_for
from freezecli.verify.rejection import Stopped
from freezecli.verify.watching.operands import Arguments, by_name, is_plain, is_view, name_of, tensors_in


@dataclass(frozen=True)
class Budget:
    operator_calls: int
    # A loop that doubles a tensor fills the memory in a few dozen calls.
    tensor_bytes: int

    def times(self, factor: int) -> "Budget":
        return Budget(factor * self.operator_calls, factor * self.tensor_bytes)


class Guard(Interceptor):
    """Raises Stopped, which TorchScript may wrap in an error of its own."""

    def __init__(self, budget: Budget) -> None:
        super().__init__()
        self._calls_left = budget.operator_calls
        self._tensor_bytes = budget.tensor_bytes
        # An error that the guard did not mean to raise. Once wrapped, it would look like the model's.
        self.fault: Exception | None = None

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        self._count_call()
        self._noting_faults(self._check_operands, operator, args, kwargs)
        result = operator(*args, **kwargs)
        if not is_view(operator):
            self._noting_faults(self._check_result, result)
        return result

    def _noting_faults(self, check: Callable[..., None], *arguments: object) -> None:
        try:
            check(*arguments)
        except Stopped:
            raise
        except Exception as error:  # only noted, and raised again
            self.fault = error
            raise

    def _count_call(self) -> None:
        self._calls_left -= 1
        if self._calls_left < 0:
            raise Stopped("the model takes many more steps than on the given inputs")

    def _check_operands(self, operator: Operator, args: tuple[Any, ...], kwargs: Arguments) -> None:
        check = check_for(operator)
        try:
            if check is not None:
                check(by_name(operator, args, kwargs), self._tensor_bytes)
            elif args and isinstance(args[0], Tensor) and args[0].is_cuda:
                checks.indices_on_gpu(name_of(operator), by_name(operator, args, kwargs))
        except (IndexError, OverflowError, RuntimeError) as error:  # the last is torch's, for shapes that disagree
            raise Stopped(str(error)) from error

    def _check_result(self, result: object) -> None:
        for tensor in filter(is_plain, tensors_in(result)):
            if tensor.numel() * tensor.element_size() > self._tensor_bytes:
                raise Stopped("the model computes much larger tensors than on the given inputs")
