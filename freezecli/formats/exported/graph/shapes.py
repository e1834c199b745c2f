"""The result shapes of operators for which torch cannot work them out from symbolic sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
NewSize = Callable[[], torch.SymInt]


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


def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    """torch splits and squeezes, and so keeps the axis where it cannot prove that each piece is 1 long."""
    return [x.select(dim, index) for index in range(x.shape[dim])]


def taken_along(x: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return x.new_empty(indices.numel())
    others = [1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
    return x.new_empty(torch.broadcast_shapes(others, indices.shape))


def _affine_grid(theta: Tensor, size: list[int], _: bool) -> Tensor:
    return theta.new_empty(theta.shape[0], *size[2:], len(size) - 2)


def _linspace(_: float, __: float, steps: int, **placement: Any) -> Tensor:
    return torch.empty(steps, **placement)


def _max_pool1d(x: Tensor, *settings: Any, **named: Any) -> Tensor:
    return x.new_empty(aten.max_pool1d_with_indices(x, *settings, **named)[0].shape)


def _on_packed_rows(rows: Tensor, _: Tensor, hidden: Any, *settings: Any) -> tuple[Tensor, ...]:
    states, bidirectional = list(hidden) if isinstance(hidden, list | tuple) else [hidden], settings[-1]
    output = rows.new_empty(rows.shape[0], states[0].shape[2] * (2 if bidirectional else 1))
    return output, *(state.new_empty(state.shape) for state in states)


def _packed(new_size: NewSize, x: Tensor, lengths: Tensor, _: bool) -> tuple[Tensor, Tensor]:
    return x.new_empty(new_size(), *x.shape[2:]), lengths.new_empty(new_size())


def _unpacked(new_size: NewSize, rows: Tensor, batch_sizes: Tensor, batch_first: bool, _: Any, total: Any) -> Any:
    steps, batch = batch_sizes.shape[0] if type(total) is int and total <= 0 else total, new_size()
    padded = rows.new_empty(steps, batch, *rows.shape[1:])
    return padded.transpose(0, 1) if batch_first else padded, batch_sizes.new_empty(batch)


def _one_hot(new_size: NewSize, x: Tensor, num_classes: Any = -1) -> Tensor:
    return x.new_empty(*x.shape, new_size() if type(num_classes) is int and num_classes == -1 else num_classes)


def _covariance(x: Tensor, **_: Any) -> Tensor:
    """torch would look at the values."""
    variables = [x.shape[0]] * 2 if x.dim() == 2 and x.shape[0] != 1 else []
    return x.new_empty(variables, dtype=x.dtype if x.is_floating_point() or x.is_complex() else torch.float32)


def _quantile(x: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    """torch 2.11 would count the elements."""
    return x.new_empty([*getattr(q, "shape", ()), *x.sum(dim, keepdim).shape])


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, _: Any = None, dtype: Any = None
) -> Tensor:
    """torch would insist on bfloat16, though its kernel takes any float."""
    sizes = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        sizes.insert(0, left.shape[0] if offs is None else offs.shape[0])
    return left.new_empty(sizes, dtype=dtype)


def _istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    _win_length: int | None = None,
    _window: Tensor | None = None,
    center: bool = True,
    _normalized: bool = False,
    _onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if length is None:
        length = (hop_length or n_fft // 4) * (spectrum.shape[-1] - 1) + (n_fft % 2 if center else n_fft)
    return spectrum.new_empty(*spectrum.shape[:-2], length, dtype=None if return_complex else spectrum.dtype.to_real())


def _like_input(x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape)


def rule_for(operator: Any, args: Any) -> Callable[..., Any]:
    """The operator itself, but for a norm of sizes that data decides: torch would ask whether it has any elements."""
    if operator in NORMS and any(isinstance(size, torch.SymInt) and size.node.hint is None for size in args[0].shape):
        return _like_input
    return operator  # type: ignore[no-any-return]


NORMS = {aten.batch_norm.default, aten.group_norm.default, aten.instance_norm.default}
# These are first handed a function that makes a size which the data decides.
SIZED_BY_DATA: dict[Any, Callable[..., Any]] = {
    aten._pack_padded_sequence.default: _packed,
    aten._pad_packed_sequence.default: _unpacked,
    aten.one_hot.default: _one_hot,
}
BLANK_RESULTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input), _recurrent),
    **dict.fromkeys((aten.cudnn_convolution_relu.default, aten.cudnn_convolution_add_relu.default), _cudnn_convolution),
    **dict.fromkeys((aten.lstm.data, aten.gru.data, aten.rnn_tanh.data, aten.rnn_relu.data), _on_packed_rows),
    **dict.fromkeys((aten.cov.default, aten.corrcoef.default), _covariance),
    **dict.fromkeys((aten.copy_.default, aten.set_.source_Tensor, aten.fill_diagonal_.default), _copy),
    **dict.fromkeys((aten.quantile.default, aten.quantile.scalar), _quantile),
    **dict.fromkeys((aten.nanquantile.default, aten.nanquantile.scalar), _quantile),
    aten.take_along_dim.default: taken_along,
    aten.unbind.int: _unbind,
    aten.istft.default: _istft,
    aten._grouped_mm.default: _grouped_product,
    aten.max_pool1d.default: _max_pool1d,
    aten.affine_grid_generator.default: _affine_grid,
    **dict.fromkeys((aten.linspace.default, aten.linspace.Tensor_Tensor), _linspace),
    **dict.fromkeys((aten.linspace.Tensor_Scalar, aten.linspace.Scalar_Tensor), _linspace),
}
