"""What forms are written with, besides torch's operators."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor, fx

from freezecli.core.safeguards import NOT_FINITE
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.emptiness import EmptyAxes
from freezecli.formats.onnx.translating.calls import used_results
from freezecli.formats.onnx.translating.finite import kept_away


class NoForm(Exception):
    """Says why a call has no ONNX form."""


@dataclass
class Traced:
    """The call of the program that is being lowered. A form may be for that call, or for a part of it."""

    node: fx.Node
    empty_axes: EmptyAxes
    active_forms: list[Callable[..., Any]] = field(default_factory=list)

    @property
    def has_finite_operands(self) -> bool:
        return kept_away(self.node) == NOT_FINITE

    def reads_only(self, position: int) -> bool:
        return not isinstance(self.node.meta["val"], list | tuple) or used_results(self.node) == [position]


_traced: contextvars.ContextVar[Traced] = contextvars.ContextVar("traced")
being_traced = _traced.get


@contextlib.contextmanager
def tracing(node: fx.Node, empty_axes: EmptyAxes) -> Iterator[None]:
    token = _traced.set(Traced(node, empty_axes))
    try:
        yield
    finally:
        _traced.reset(token)


def onnx_node(op_type: str, *inputs: Tensor | None, like: Tensor, **attributes: Any) -> Tensor:
    """One node of opset 18, whose result has the dtype and shape of `like`."""
    result = torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=like.dtype, shape=like.shape)
    return result.to(like.device)


def onnx_nodes(
    op_type: str, inputs: Sequence[Tensor | None], like: Sequence[Tensor], **attributes: Any
) -> list[Tensor]:
    """As `onnx_node`, with several results."""
    dtypes, shapes = [each.dtype for each in like], [each.shape for each in like]
    results = torch.onnx.ops.symbolic_multi_out(op_type, inputs, attributes, dtypes=dtypes, shapes=shapes)
    return [result.to(like[0].device) for result in results]


def promoted(*operands: Any, to_float: bool = False) -> list[Tensor]:
    """Tensors and numbers as tensors of the dtype that torch computes an elementwise operator in."""
    first = next(each for each in operands if isinstance(each, Tensor))
    # Only a number's kind counts, and asking about a symbolic one would fix its value.
    plain: dict[type, Any] = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
    dtypes = [torch.result_type(first, plain.get(type(each), each)) for each in operands if each is not first]
    dtype = functools.reduce(torch.promote_types, dtypes or [first.dtype])
    if to_float and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.float32
    return [each.to(dtype) if isinstance(each, Tensor) else number(each, dtype, first) for each in operands]


def number(value: Any, dtype: torch.dtype, beside: Tensor) -> Tensor:
    """A plain or symbolic number as a tensor without axes, with all its digits."""
    if type(value) is int and is_integer_dtype(dtype):
        # A number that the dtype cannot hold wraps round in arithmetic, where `scalar_tensor` would raise.
        return torch.scalar_tensor(value, dtype=torch.int64, device=beside.device).to(dtype)
    if type(value) is float and dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        value = math.copysign(math.inf, value)
    return torch.scalar_tensor(value, dtype=dtype, device=beside.device)


def table(values: Iterable[float], dtype: torch.dtype, beside: Tensor) -> Tensor:
    """A vector of constants. `torch.tensor` fails inside one of torch's decompositions."""
    return torch.from_numpy(numpy.array(list(values))).to(beside.device, dtype)


def is_integer_dtype(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def is_integer(tensor: Tensor) -> bool:
    return is_integer_dtype(tensor.dtype)


def axes_of(tensor: Tensor, axes: int | Sequence[int] | None) -> list[int]:
    """The axes that a reduction names, counted from the front. None and no axes mean all."""
    named = [axes] if isinstance(axes, int) else list(axes or range(tensor.dim()))
    return sorted(axis % tensor.dim() for axis in named) if tensor.dim() else []


def per_axis(setting: Sequence[int], axes: int) -> list[int]:
    """A window's size, stride or padding. One number stands for every axis."""
    return list(setting) * (axes // len(setting))


def window_count(length: Any, size: int, step: int, padding: int, ceil_mode: bool) -> Any:
    """How many windows pooling fits along an axis. None starts in the padding at the end."""
    if not ceil_mode:
        return (length + 2 * padding - size) // step + 1
    return torch.sym_min(length + 2 * padding - size + step - 1, length + padding - 1) // step + 1


def may_be_empty(tensor: Tensor, axes: Sequence[int] | None = None) -> bool:
    """Along any of these axes, or of all: because data decides the size, or because a free axis may be 0."""
    sizes = tensor.shape if axes is None else [tensor.shape[axis] for axis in axes]
    return may_select_nothing(tensor, axes) or any(map(can_be_zero, sizes))


def can_be_zero(size: Any) -> bool:
    """Whether a free axis of 0 makes it so, in a call that the model answers."""
    return being_traced().empty_axes.can_be_zero(size)


def may_select_nothing(tensor: Tensor, axes: Sequence[int] | None = None) -> bool:
    """Whether it may be empty although no free axis is."""
    sizes = tensor.shape if axes is None else [tensor.shape[axis] for axis in axes]
    return not all(_torch.is_known(size > 0) for size in sizes)


def depends_on_data(size: Any) -> bool:
    return not is_fixed(size) and _torch.hint_of(size) is None


def is_fixed(*sizes: Any) -> bool:
    return all(isinstance(_torch.expression_of(size), int) for size in sizes)
