"""The result shapes of operators for which torch cannot work them out from symbolic sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _recurrent(sequence: Tensor, hidden: Any, *settings: Any) -> tuple[Tensor, ...]:
    """torch would unroll the layer, which fixes the length."""
    *_, bidirectional, batch_first = settings
    states = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
    steps = sequence.transpose(0, 1) if batch_first else sequence
    if steps.shape[1] != states[0].shape[1]:
        raise RuntimeError("the input and the hidden state have different batch sizes")
    output = sequence.new_empty(*steps.shape[:2], states[0].shape[2] * (2 if bidirectional else 1))
    return output.transpose(0, 1) if batch_first else output, *(state.new_empty(state.shape) for state in states)


def _cudnn_convolution(batch: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    return torch.conv2d(batch, weight, None, *settings[-4:])


def _copy(destination: Tensor, *_: Any, **__: Any) -> Tensor:
    """torch would look for overlapping memory, and take the sizes to be above 1 from then on."""
    return destination


def _affine_grid(theta: Tensor, size: list[int], _: bool) -> Tensor:
    return theta.new_empty(theta.shape[0], *size[2:], len(size) - 2)


def _linspace(_: float, __: float, steps: int, **placement: Any) -> Tensor:
    return torch.empty(steps, **placement)


def _max_pool1d(x: Tensor, *settings: Any, **named: Any) -> Tensor:
    return x.new_empty(aten.max_pool1d_with_indices(x, *settings, **named)[0].shape)


BLANK_RESULTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent),
    **dict.fromkeys((aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default), _cudnn_convolution),
    aten.copy_.default: _copy,
    aten.max_pool1d.default: _max_pool1d,
    aten.affine_grid_generator.default: _affine_grid,
    aten.linspace.default: _linspace,
}
