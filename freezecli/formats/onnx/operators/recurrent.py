"""Recurrent layers that the library lacks: on packed sequences, with a projection, or in float64."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from freezecli.formats.exported import _torch
from freezecli.formats.onnx.operators.loops import over_rows
from freezecli.formats.onnx.operators.tools import is_fixed, number, onnx_nodes

# A linear layer, given its input and then its tensors.
Linear = Callable[..., Tensor]


def _lstm(incoming: Tensor, recurring: Tensor, _: Tensor, memory: Tensor) -> list[Tensor]:
    admit, keep, new, emit = (incoming + recurring).chunk(4, -1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return [emit.sigmoid() * memory.tanh(), memory]


def _gru(incoming: Tensor, recurring: Tensor, hidden: Tensor) -> list[Tensor]:
    given, own = incoming.chunk(3, -1), recurring.chunk(3, -1)
    reset, keep = ((given[gate] + own[gate]).sigmoid() for gate in (0, 1))
    new = (given[2] + reset * own[2]).tanh()
    return [new + keep * (hidden - new)]


@dataclass(frozen=True)
class Cell:
    # From both linear layers' results and the states, to the next states.
    update: Callable[..., list[Tensor]]
    op_type: str
    # Where torch has each of ONNX's gates.
    gates: tuple[int, ...]
    attributes: dict[str, Any]


CELLS = {
    "lstm": Cell(_lstm, "LSTM", (0, 3, 1, 2), {}),
    "gru": Cell(_gru, "GRU", (1, 0, 2), {"linear_before_reset": 1}),
    "rnn_tanh": Cell(lambda incoming, recurring, _: [(incoming + recurring).tanh()], "RNN", (0,), {}),
    "rnn_relu": Cell(
        lambda incoming, recurring, _: [(incoming + recurring).relu()], "RNN", (0,), {"activations": ["Relu"]}
    ),
}


@dataclass(frozen=True)
class Direction:
    """The tensors of one layer in one direction."""

    incoming: Sequence[Tensor]
    recurring: Sequence[Tensor]
    projection: Sequence[Tensor] = ()  # none or one
    linear: Linear = functional.linear


def _by_steps(
    cell: Cell, own: Direction, x: Tensor, states: list[Tensor], lengths: Any, backward: bool
) -> list[Tensor]:
    """The outputs, and then the last states. A sequence that has ended, or not yet begun, keeps its state."""

    def step(*values: Tensor) -> list[Tensor]:
        old, (incoming, is_within, *tensors) = values[: len(states)], values[len(states) :]
        new = cell.update(incoming, own.linear(old[0], *tensors[: len(own.recurring)]), *old)
        if own.projection:
            new[0] = functional.linear(new[0], tensors[-1])
        if lengths is not None:
            new = [torch.where(is_within[:, None], *pair) for pair in zip(new, old, strict=True)]
        return [*new, new[0].clone()]

    times = torch.arange(x.shape[0], device=x.device)[:, None]
    sequences = [own.linear(x, *own.incoming), times if lengths is None else times < lengths]
    sequences = [each.flip(0) for each in sequences] if backward else sequences
    *last, outputs = over_rows(step, states, sequences, *own.recurring, *own.projection)
    return [outputs.flip(0) if backward else outputs, *last]


def _by_node(cell: Cell, own: Direction, x: Tensor, states: list[Tensor], lengths: Any, backward: bool) -> list[Tensor]:
    def reordered(tensor: Tensor) -> Tensor:
        gates = tensor.chunk(len(cell.gates))
        return torch.cat([gates[gate] for gate in cell.gates])[None]

    incoming, recurring = ([*map(reordered, tensors)] for tensors in (own.incoming, own.recurring))
    bias = torch.cat([incoming[1], recurring[1]], 1) if len(incoming) > 1 else None
    states = [state[None] for state in states]
    outputs, *last = onnx_nodes(
        cell.op_type,
        [x, incoming[0], recurring[0], bias, lengths.int(), *states],
        like=[states[0].expand(x.shape[0], *states[0].shape), *states],
        direction="reverse" if backward else "forward",
        hidden_size=int(states[0].shape[-1]),
        **cell.attributes,
    )
    return [outputs[:, 0], *(state[0] for state in last)]


def run_layers(
    cell: Cell, layers: Sequence[Direction], x: Tensor, hidden: Any, lengths: Tensor | None, bidirectional: bool
) -> list[Tensor]:
    """On a sequence with time first. `layers` has each layer's directions in turn."""
    initial, directions, finals = list(hidden) if isinstance(hidden, list | tuple) else [hidden], 1 + bidirectional, []
    for first in range(0, len(layers), directions):
        outputs = []
        for index in range(first, first + directions):
            own = layers[index]
            has_kernel = lengths is not None and not own.projection and x.dtype is not torch.float64
            run = _by_node if has_kernel and own.linear is functional.linear else _by_steps
            output, *last = run(cell, own, x, [each[index] for each in initial], lengths, index > first)
            outputs.append(output)
            finals.append(last)
        x = torch.cat(outputs, -1)
    return [x, *(torch.stack(states) for states in zip(*finals, strict=True))]


def _directions(parameters: Sequence[Tensor], has_biases: bool, count: int) -> list[Direction]:
    size, own = len(parameters) // count, 4 if has_biases else 2
    groups = [parameters[start : start + size] for start in range(0, len(parameters), size)]
    return [Direction(group[0:own:2], group[1:own:2], group[own:]) for group in groups]


def _on_sequence(cell: Cell, x: Tensor, hidden: Any, parameters: Sequence[Tensor], *settings: Any) -> Any:
    has_biases, depth, _, _, bidirectional, batch_first = settings
    layers = _directions(parameters, has_biases, depth * (1 + bidirectional))
    if not layers[0].projection and x.dtype is not torch.float64:
        return NotImplemented
    output, *last = run_layers(cell, layers, x.transpose(0, 1) if batch_first else x, hidden, None, bidirectional)
    return output.transpose(0, 1) if batch_first else output, *last


def _occupied(batch_sizes: Tensor, batch: Any) -> Tensor:
    """For each time and sequence, whether a packed row stands for it."""
    return torch.arange(batch, device=batch_sizes.device) < batch_sizes[:, None]


def _packed(x: Tensor, occupied: Tensor) -> Tensor:
    times, sequences = occupied.nonzero().unbind(1)
    return x[times, sequences]


def _unpacked(rows: Tensor, occupied: Tensor, padding: float) -> Tensor:
    places = occupied.flatten().cumsum(0).reshape(occupied.shape) - 1
    return rows[places].where(
        occupied.reshape(*occupied.shape, *[1] * (rows.dim() - 1)), number(padding, rows.dtype, rows)
    )


def _on_packed(cell: Cell, rows: Tensor, batch_sizes: Tensor, hidden: Any, parameters: Any, *settings: Any) -> Any:
    has_biases, depth, _, _, bidirectional = settings
    occupied = _occupied(batch_sizes, (hidden[0] if isinstance(hidden, list | tuple) else hidden).shape[1])
    layers = _directions(parameters, has_biases, depth * (1 + bidirectional))
    output, *last = run_layers(cell, layers, _unpacked(rows, occupied, 0), hidden, occupied.sum(0), bidirectional)
    return _packed(output, occupied), *last


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    occupied = torch.arange(x.shape[0], device=x.device)[:, None] < lengths
    batch_sizes = occupied.sum(1)
    return _packed(x, occupied), batch_sizes[batch_sizes.nonzero().flatten()]


def _unpack(rows: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total_length: Any) -> Any:
    if not (is_fixed(total_length) and total_length <= 0):
        spare = batch_sizes.new_zeros(torch.sym_max(total_length - batch_sizes.shape[0], 0))
        batch_sizes = torch.cat([batch_sizes, spare])
    batch = batch_sizes.max().item()
    _torch.assume(batch >= 0)
    occupied = _occupied(batch_sizes, batch)
    x = _unpacked(rows, occupied, padding)
    return x.transpose(0, 1) if batch_first else x, occupied.sum(0)


FORMS = {
    **{f"{name}.input": functools.partial(_on_sequence, cell) for name, cell in CELLS.items()},
    **{f"{name}.data": functools.partial(_on_packed, cell) for name, cell in CELLS.items()},
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _unpack,
}
