"""The base of the watchers that change how the source computes."""

from typing import Any

from freezecli.base._torch import Interceptor, Operator


class Disturbance(Interceptor):
    """Tells its own errors from those of the model's operators, which TorchScript would wrap alike."""

    def __init__(self) -> None:
        super().__init__()
        self.has_failed = False
        self._kernel_error: Exception | None = None

    def disturb(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result. The operator itself is to be called through `kernel`."""
        raise NotImplementedError

    def kernel(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return operator(*args, **kwargs)
        except Exception as error:  # only noted, and raised again
            self._kernel_error = error
            raise

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.disturb(operator, args, kwargs)
        except Exception as error:  # only noted, and raised again
            if error is not self._kernel_error:
                self.has_failed = True
            raise
