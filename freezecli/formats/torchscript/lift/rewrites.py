"""Operators that torch would record for the example's sizes only, recorded so that they follow a free size."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import fake_of, is_tensor


def _chunk(builder: Builder, name: str, named: dict[str, Any]) -> Any:
    """As slices. Only their number is taken from the example."""
    tensor, chunks, axis = named["self"], named["chunks"], named["dim"]
    if not (isinstance(chunks, int) and isinstance(axis, int) and chunks > 0):
        return NotImplemented
    length = builder.size(tensor, axis)
    if isinstance(length, int):
        return NotImplemented
    step = builder.call(operator.floordiv, builder.call(operator.add, length, chunks - 1), chunks)
    count = chunks
    if (example := _torch.hint_of(fake_of(length))) is not None:
        count = math.ceil(example / math.ceil(example / chunks))
    bounds = [0, *(builder.call(operator.mul, step, index) for index in range(1, count)), None]
    tests = [builder.call(operator.gt, length, bounds[-2])]
    if count < chunks:
        tests.append(builder.call(operator.le, length, builder.call(operator.mul, step, count)))
    for test in tests:
        builder.require(test, f"`{name}` gives {count} pieces", is_assumed=True)
    return [builder.call(aten.slice.Tensor, tensor, axis, *bounds[index : index + 2]) for index in range(count)]


def _pool(builder: Builder, name: str, named: dict[str, Any]) -> Any:
    """A window as large as a free axis is a reduction along it. As a window, its size would be fixed."""
    tensor, rank = named["self"], int(name[-2])
    window, stride, padding, dilation = (
        _per_axis(named.get(key, 1), rank) for key in ("kernel_size", "stride", "padding", "dilation")
    )
    sizes = fake_of(builder.latest(tensor)).shape[-rank:]
    whole = [axis for axis in range(rank) if isinstance(window[axis], fx.Node)]
    is_plain = all(padding[axis] == 0 and dilation[axis] == 1 for axis in whole) and not named.get("divisor_override")
    if not (whole and is_plain and all(_torch.is_known(fake_of(window[axis]) == sizes[axis]) for axis in whole)):
        return NotImplemented
    reduction = aten.amax.default if name.startswith("max") else aten.mean.dim
    reduced = builder.call(reduction, tensor, [axis - rank for axis in whole], True)
    if len(whole) == rank:
        return reduced
    window, stride = ([1 if axis in whole else size for axis, size in enumerate(each)] for each in (window, stride))
    rest = named | {"self": reduced, "kernel_size": window, "stride": stride}
    return builder.call(getattr(aten, name).default, *rest.values())


def _per_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    return values * rank if len(values) == 1 else values


def boolean_masks(builder: Builder, name: str, named: dict[str, Any]) -> dict[str, Any]:
    """Older models keep masks in uint8. torch still runs them, but does not record them."""

    def as_boolean(value: Any) -> Any:
        is_byte = is_tensor(value) and fake_of(value).dtype is torch.uint8
        return builder.call(aten.to.dtype, value, torch.bool) if is_byte else value

    if name == "where":
        return {"condition": as_boolean(named["condition"])}
    return {"indices": list(map(as_boolean, named["indices"]))} if name in ("index", "index_put", "index_put_") else {}


def assign(builder: Builder, destination: fx.Node, source: Any, *rest: Any) -> Any:
    """`x[:, :2] = y`. TorchScript makes a tensor of a number first."""
    if not is_tensor(source):
        source = builder.tensor_of(source)
    return builder.call(aten.copy_.default, destination, source, *rest)


def is_contiguous(builder: Builder, tensor: fx.Node, *_: Any) -> Any:
    """A tensor that is not contiguous becomes so when the axes that are out of order are 1."""
    fake = fake_of(builder.latest(tensor))
    result: Any = True
    expected: Any = 1
    for size, stride in zip(reversed(fake.shape), reversed(fake.stride()), strict=True):
        result = result & ((size == 1) | (stride == expected))
        expected = expected * size
    builder.asked.layout.add(builder.latest(tensor))
    if not isinstance(result, torch.SymBool):
        return result
    answer = bool(_torch.hint_of(result))
    builder.decided.append(result if answer else torch.sym_not(result))
    return answer


# By operator name. Each returns NotImplemented for a call that it leaves as it is.
REWRITES: dict[str, Callable[[Builder, str, dict[str, Any]], Any]] = {
    **dict.fromkeys(("chunk", "unsafe_chunk"), _chunk),
    **{f"{kind}_pool{rank}d": _pool for kind in ("max", "avg") for rank in (1, 2, 3)},
}
