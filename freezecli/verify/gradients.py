"""Compare the gradients of two torch models' results with respect to their inputs and parameters."""

import collections
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from freezecli.base._torch import is_users_function
from freezecli.core.model import Runner, TorchRunner
from freezecli.core.results import Results, Sample, fresh_copy, named_leaves
from freezecli.passes.memory import view_key

# The operators through which a model shapes its gradient, as a summary names them. `Enter` begins a `with`.
GRADIENT_OPERATORS = {"detach", "detach_", "data", "Enter", "set_grad_enabled", "wrap_with_set_grad_enabled"}


class OwnBackward(Exception):
    """The gradient goes through Python code, which no file holds. The text names its class."""


class GradientRunner(Runner):
    """Answers a call with the gradient, for each floating-point input, of a seeded weighted sum of the results.

    For the named parameters it gives one vector, with the norm of each one's gradient.
    """

    def __init__(self, runner: Runner, device: torch.device, parameters: Sequence[str] = ()) -> None:
        assert isinstance(runner, TorchRunner)
        self._runner = runner
        self._device = device
        tensors = self._runner.tensors()
        self._parameters = [tensors[name].requires_grad_() for name in parameters]

    def call(self, method: str, sample: Sample) -> Results:
        arguments = fresh_copy(sample, self._device)
        inputs = {name: value.requires_grad_() for name, value in arguments.items() if is_float_tensor(value)}
        leaves = [*inputs.values(), *self._parameters]
        with torch.enable_grad():
            # Copies, since a model may write to its inputs.
            copies = {name: value.clone() for name, value in inputs.items()}
            total = _weighted_sum(self._runner.bind(method, arguments | copies)())
        if total.requires_grad:
            _refuse_own_backward(total)
            gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
        else:
            gradients = tuple(torch.zeros_like(leaf) for leaf in leaves)
        results = {f"gradient for {name}": gradient for name, gradient in zip(inputs, gradients, strict=False)}
        if self._parameters:
            results["gradient for the parameters"] = self._norms(gradients[len(inputs) :])
        return Results.of(results)

    def _norms(self, gradients: Sequence[Tensor]) -> Tensor:
        """A tied weight may be one tensor in the source and several over the same memory in the file."""
        parts: dict[Hashable, dict[int, Tensor]] = collections.defaultdict(dict)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parts[view_key(parameter)][id(parameter)] = gradient
        totals = {key: torch.stack(list(tied.values())).sum(0).norm() for key, tied in parts.items()}
        return torch.stack([totals[view_key(parameter)] for parameter in self._parameters])


class GradModeRunner(Runner):
    """Answers a call with the model's results in grad mode."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        assert isinstance(runner, TorchRunner)
        self._runner = runner
        self._device = device

    def call(self, method: str, sample: Sample) -> Results:
        with torch.enable_grad():
            return Results.of(self._runner.bind(method, fresh_copy(sample, self._device))())


def _weighted_sum(returned: object) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    total = torch.zeros(())
    for _, result in named_leaves(returned):
        if is_float_tensor(result):
            total = total + (result * torch.rand(result.shape, generator=generator).to(result)).sum()
    return total


def _refuse_own_backward(total: Tensor) -> None:
    pending = [total.grad_fn]
    seen = set(pending)
    while pending:
        step = pending.pop()
        if step is None:
            continue
        if is_users_function(step):
            raise OwnBackward(step.name().removesuffix("Backward"))
        earlier = {function for function, _ in step.next_functions} - seen
        pending += earlier
        seen |= earlier


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
