"""Compare the gradients of two torch files' results with respect to their inputs."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from freezecli.core.results import Results, Sample, fresh_copy, named_leaves

# The operators through which a model shapes its gradient, as a summary names them. `Enter` begins a `with`.
GRADIENT_OPERATORS = {"detach", "detach_", "data", "Enter", "set_grad_enabled", "wrap_with_set_grad_enabled"}


class TorchRunner(Protocol):
    def bind(self, method: str, arguments: Sample) -> Callable[[], Any]:
        """The call with these very tensors, in the caller's grad mode."""


class GradientRunner:
    """Answers a call with the gradient, for each floating-point input, of a seeded weighted sum of the results."""

    def __init__(self, runner: Any, device: torch.device) -> None:
        self._runner: TorchRunner = runner
        self._device = device

    def call(self, method: str, sample: Sample) -> Results:
        arguments = fresh_copy(sample, self._device)
        inputs = {name: value.requires_grad_() for name, value in arguments.items() if is_float_tensor(value)}
        generator = torch.Generator().manual_seed(0)
        with torch.enable_grad():
            # Copies, since a model may write to its inputs.
            returned = self._runner.bind(method, arguments | {name: each.clone() for name, each in inputs.items()})()
            total = sum(each.sum() * 0 for each in inputs.values())
            for _, result in named_leaves(returned):
                if is_float_tensor(result):
                    total = total + (result * torch.rand(result.shape, generator=generator).to(result)).sum()
            assert isinstance(total, Tensor)
            gradients = torch.autograd.grad(total, list(inputs.values()))
        return Results.of({f"gradient for {name}": each for name, each in zip(inputs, gradients, strict=True)})

    def tensors(self) -> Mapping[str, Tensor]:
        return {}


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
