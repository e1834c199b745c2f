"""Remember the shapes of operators' results while torch.export records a model.

To find a result's shape, torch takes an operator apart and reasons on symbolic sizes, which is most of a capture's
time. Its own cache sees only the parts. Every call is still recorded, by torch; only its fake result is made here.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx.experimental import proxy_tensor

Size = int | torch.SymInt
PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


@contextlib.contextmanager
def shapes_remembered() -> Iterator[None]:
    """Around a capture."""
    record = proxy_tensor.proxy_call
    call = OpOverload.__call__
    outcomes: dict[Hashable, _Outcome] = {}
    # The tracer and the operator of the call that torch is recording, until it asks for the result.
    awaited: tuple[Hashable, OpOverload] | None = None

    def recording(tracer: Any, operator: OpOverload, *rest: Any, **named: Any) -> Any:
        nonlocal awaited
        if operator.namespace == "aten" and not operator._schema.is_mutable:
            awaited = tracer, operator
        try:
            return record(tracer, operator, *rest, **named)
        finally:
            awaited = None

    def calling(operator: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal awaited
        if awaited is None or awaited[1] is not operator:
            return call(operator, *args, **kwargs)
        caller = awaited
        awaited = None  # its parts may call it again
        return _result(outcomes, caller, functools.partial(call, operator, *args, **kwargs), args, kwargs)

    with mock.patch.object(proxy_tensor, "proxy_call", recording), mock.patch.object(OpOverload, "__call__", calling):
        yield


def _result(
    outcomes: dict[Hashable, "_Outcome"], caller: Hashable, compute: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    operands = _Operands()
    try:
        key = caller, _settings(), operands.describe(args), tuple(kwargs), operands.describe(list(kwargs.values()))
    except _Unusual:
        return compute()
    if not operands.tensors:
        return compute()
    if key in outcomes:
        return outcomes[key].result_for(operands)
    result = compute()
    with contextlib.suppress(_Unusual):
        outcomes[key] = _Outcome.of(result, operands.tensors)
    return result


def _settings() -> Hashable:
    """What decides a result's dtype and strides, beside the operands."""
    autocasts = [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    kernels = torch._C._get_flash_sdp_enabled(), torch._C._get_mkldnn_enabled()
    return torch.is_autocast_enabled("cpu"), *autocasts, *kernels, torch.get_default_dtype()


class _Unusual(Exception):
    """A value of which torch knows more than a shape, or that is of a kind that is left to torch."""


class _Operands:
    def __init__(self) -> None:
        self.tensors: list[FakeTensor] = []
        # By their expressions.
        self.sizes: dict[Hashable, Size] = {}

    def describe(self, value: Any) -> Hashable:
        if isinstance(value, PLAIN_VALUES):
            return type(value), value
        if isinstance(value, list | tuple):
            return tuple(map(self.describe, value))
        if isinstance(value, torch.SymInt):
            return self.sizes_of([value])[0]
        _require_plain(value)
        self.tensors.append(value)
        layout = tuple(map(_expression, (*value.stride(), value.storage_offset())))
        return value.dtype, value.fake_device, self.sizes_of(value.shape), layout

    def sizes_of(self, sizes: Sequence[Size]) -> tuple[Hashable, ...]:
        expressions = tuple(map(_expression, sizes))
        for expression, size in zip(expressions, sizes, strict=True):
            self.sizes.setdefault(expression, size)
        return expressions

    def own(self, size: Size) -> Size:
        """torch reads a size from the tensor that it first saw it in, which must not be an earlier call's result."""
        if isinstance(size, int):
            return size
        expression = _expression(size)
        if expression not in self.sizes:
            self.sizes[expression] = torch.SymInt(copy.copy(size.node))
        return self.sizes[expression]


def _require_plain(value: Any) -> None:
    if type(value) is not FakeTensor or value.layout is not torch.strided or value.constant is not None:
        raise _Unusual
    if value.requires_grad or value.is_conj() or value.is_neg() or value.is_nested or value.is_quantized:
        raise _Unusual


def _expression(size: Size) -> Hashable:
    if isinstance(size, int):
        return size
    if size.node.hint is None:  # it depends on data
        raise _Unusual
    return size.node.expr


@dataclass(frozen=True)
class _Outcome:
    """A result is the first operand itself, a view of that, or a new tensor."""

    is_operand: bool
    is_view: bool
    shape: Sequence[Size]
    strides: Sequence[Size]
    offset: Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, result: Any, operands: list[FakeTensor]) -> "_Outcome":
        _require_plain(result)
        _Operands().describe(result)  # for a size that depends on data
        storage = result.untyped_storage()._cdata
        viewed = [position for position, operand in enumerate(operands) if operand.untyped_storage()._cdata == storage]
        is_view = viewed == [0] and result.dtype is operands[0].dtype
        if not is_view and (viewed or _expression(result.storage_offset()) != 0):
            raise _Unusual
        layout = result.shape, result.stride(), result.storage_offset()
        return cls(result is operands[0], is_view, *layout, result.dtype, result.fake_device)

    def result_for(self, operands: _Operands) -> FakeTensor:
        first = operands.tensors[0]
        if self.is_operand:
            return first
        mode = first.fake_mode
        shape = list(map(operands.own, self.shape))
        strides = list(map(operands.own, self.strides))
        with no_python_dispatcher(), in_kernel_invocation_manager(mode), mode.shape_env.suppress_guards():
            if self.is_view:
                blank = first.as_strided(shape, strides, operands.own(self.offset))
            else:
                blank = torch.empty_strided(shape, strides, dtype=self.dtype, device="meta")
        return FakeTensor(mode, blank, self.device)
