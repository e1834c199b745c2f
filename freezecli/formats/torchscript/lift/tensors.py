"""Tensor operators, and TorchScript's built-ins that take or make tensors."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import Operator, Schema, schema_of
from freezecli.formats.torchscript.lift import rewrites, shadows, values
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.gradients import gradients
from freezecli.formats.torchscript.lift.growing import stack_of
from freezecli.formats.torchscript.lift.values import CannotLift, fake_of, is_tensor, number_type
from freezecli.passes.effects import is_idle_dropout

# TorchScript holds these as integers.
ENUMERATIONS: dict[str, Any] = {
    "ScalarType": (
        *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64),
        *(torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32),
        torch.bfloat16,
    ),
    "Layout": (torch.strided, torch.sparse_coo, torch.sparse_csr),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
}
# Answered by asking TorchScript about a real tensor of the same dtype, device and rank.
PROPERTIES = {
    *("dim", "dtype", "device", "layout", "element_size", "get_device", "requires_grad", "is_floating_point"),
    *("is_complex", "is_cpu", "is_cuda", "is_meta", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
}
DTYPE_PROPERTIES = {"dtype", "element_size", "is_floating_point", "is_complex"}
# torch.export records these for a number too, and what reads its programs expects that.
TENSOR_OVERLOADS = {
    getattr(aten, name).Scalar: getattr(aten, name).Tensor
    for name in ("add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_")
}


def stand_in(builder: Builder, tensor: fx.Node, question: str) -> torch.Tensor:
    if question == "dim":
        builder.asked.shape.add(builder.latest(tensor))
    elif question in DTYPE_PROPERTIES:
        builder.asked.dtype.add(tensor)
    fake = fake_of(builder.latest(tensor))
    return torch.empty([0] * fake.dim(), dtype=fake.dtype, device=fake.device)


def operator_for(schema: Schema) -> Operator:
    namespace, _, name = schema.name.partition("::")
    found: Operator = getattr(getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default")
    return found


def call_operator(builder: Builder, target: Operator, arguments: list[Any]) -> Any:
    """Call an operator with TorchScript's arguments: all of them, by position."""
    target = TENSOR_OVERLOADS.get(target, target)
    schema: Any = schema_of(target)
    name = schema.name.removeprefix("aten::")
    if torch.Tag.inplace_view in target.tags:
        overload = "int" if name == "transpose_" else schema.overload_name or "default"
        functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        if functional is None:
            raise CannotLift(f"`{name}` changes a tensor's memory in place")
        builder.rebind(arguments[0], call_operator(builder, functional, arguments))
        return arguments[0]
    named = {each.name: _converted(each, value) for each, value in zip(schema.arguments, arguments, strict=True)}
    if is_idle_dropout(schema.name, named):
        return arguments[0]  # as the real operator does; the fake one would return a copy
    named |= rewrites.boolean_masks(builder, name, named)
    if name in rewrites.REWRITES and (rewritten := rewrites.REWRITES[name](builder, name, named)) is not NotImplemented:
        return rewritten
    if (picked := shadows.part_of_vector(builder, name, named)) is not None:
        return picked
    shadow = shadows.result_of(builder, name.removesuffix("_"), named)
    if name.removesuffix("_") in ("add", "sub", "mul", "div"):
        named["other"] = _as_number_if_equivalent(builder, named["self"], named["other"])
    args = [named[each.name] for each in schema.arguments if not each.kwarg_only]
    keywords = [each for each in schema.arguments if each.kwarg_only]
    kwargs = {each.name: named[each.name] for each in keywords if not _is_default(each, named[each.name])}
    result = builder.call(target, *args, **kwargs)
    if shadow is not None:
        shadows.attach(builder, result, shadow)
    return result


def _converted(argument: Any, value: Any) -> Any:
    kind = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    return ENUMERATIONS[kind][value] if kind in ENUMERATIONS and isinstance(value, int) else value


def _is_default(argument: torch.Argument, value: object) -> bool:
    default = argument.default_value
    return argument.has_default_value() and type(value) is type(default) and value == default


def _as_number_if_equivalent(builder: Builder, tensor: Any, other: Any) -> Any:
    """`other` as a number, if that gives the same result. Tracing turns the 2.0 in `x * 2.0` into a tensor."""
    if not (is_tensor(tensor) and is_tensor(other) and (other in builder.known or other in builder.shadows)):
        return other
    left, right = fake_of(tensor), fake_of(other)
    is_equivalent = left.dim() > 0 and right.dim() == 0 and left.is_floating_point() and not right.is_complex()
    if not is_equivalent:
        return other
    if right.dtype is torch.float64:  # with integers, a number would give float32
        builder.asked.dtype.add(tensor)
    return builder.number_in(other)


def _sizes(builder: Builder, tensor: fx.Node, axis: int | None = None) -> Any:
    if axis is not None:
        return builder.size(tensor, axis)
    builder.asked.shape.add(builder.latest(tensor))
    return [builder.size(tensor, each) for each in range(fake_of(builder.latest(tensor)).dim())]


def _to_list(builder: Builder, tensor: fx.Node, *_: Any) -> Any:
    sizes = _sizes(builder, tensor)
    if not sizes:
        return builder.number_in(tensor)
    if not isinstance(sizes[0], int):
        raise CannotLift("`tolist` makes a list whose length depends on the input")
    return [_to_list(builder, builder.call(aten.select.int, tensor, 0, index)) for index in range(sizes[0])]


def _to(builder: Builder, tensor: fx.Node, device: Any, dtype: Any, copy: bool) -> Any:
    fake = fake_of(tensor)
    if dtype is None:
        builder.asked.dtype.add(tensor)
    dtype = fake.dtype if dtype is None else ENUMERATIONS["ScalarType"][dtype]
    return builder.call(aten.to.device, tensor, device or fake.device, dtype, False, copy)


def _from_data(builder: Builder, data: Any, dtype: Any, device: Any, *_: Any) -> Any:
    """`torch.tensor` of numbers, some of which depend on the input."""
    if is_tensor(data):
        return _to(builder, data, device, dtype, False)
    if isinstance(data, list) and any(isinstance(each, values.Appended) for each in data):
        stacked_numbers = stack_of(builder, data)
        if dtype is None and fake_of(stacked_numbers).is_floating_point():
            dtype = ENUMERATIONS["ScalarType"].index(torch.get_default_dtype())
        return _to(builder, stacked_numbers, device, dtype, True)
    kind = number_type(next(leaf for _, leaf in values.leaves(data)))
    if dtype is not None:
        dtype = ENUMERATIONS["ScalarType"][dtype]
    elif kind is float:
        dtype = torch.get_default_dtype()
    tensors = values.map_leaves(data, lambda _, number: builder.tensor_of(number, dtype))

    def stacked(value: Any) -> Any:
        return builder.call(aten.stack.default, [stacked(each) for each in value]) if isinstance(value, list) else value

    result = stacked(tensors)
    return _to(builder, result, device, None, False) if device else result


def _join(builder: Builder, name: str, items: list[Any], axis: int) -> Any:
    if not any(isinstance(each, values.Appended) for each in items):
        return builder.call(getattr(aten, name).default, items, axis)
    stacked = stack_of(builder, items)
    rank = fake_of(stacked).dim()
    result_rank = rank if name == "stack" else rank - 1
    axis %= result_rank
    order = [*range(1, axis + 1), 0, *range(axis + 1, rank)]
    moved = builder.call(aten.permute.default, stacked, order)
    return moved if name == "stack" else builder.call(aten.flatten.using_ints, moved, axis, axis + 1)


def _broadcast_sizes(builder: Builder, first: list[Any], second: list[Any]) -> Any:
    blanks = [builder.call(aten.zeros.default, sizes) for sizes in (first, second)]
    return _sizes(builder, builder.call(aten.add.Tensor, *blanks))


def _twin(target: Operator) -> Callable[..., Any]:
    return lambda builder, *arguments: builder.call(target, *arguments)


# By TorchScript's name, or by name and overload.
BUILT_INS: dict[str, Callable[..., Any]] = {
    "size": _sizes,
    "shape": _sizes,
    "_shape_as_tensor": lambda builder, tensor: shadows.as_vector(builder, _sizes(builder, tensor)),
    "len.Tensor": lambda builder, tensor: builder.size(tensor, 0),
    "numel": lambda builder, tensor: functools.reduce(
        functools.partial(builder.call, operator.mul), _sizes(builder, tensor), 1
    ),
    "is_contiguous": rewrites.is_contiguous,
    **dict.fromkeys(("Int.Tensor", "Float.Tensor", "Bool.Tensor", "item"), Builder.number_in),
    **dict.fromkeys(("IntImplicit", "FloatImplicit", "ScalarImplicit", "is_nonzero"), Builder.number_in),
    "tolist": _to_list,
    "NumToTensor": Builder.tensor_of,
    "tensor": _from_data,
    "as_tensor": _from_data,
    "data": _twin(aten.detach.default),
    "requires_grad_": lambda _, tensor, *__: tensor,
    "cpu": lambda builder, tensor: _to(builder, tensor, torch.device("cpu"), None, False),
    "cuda": lambda builder, tensor: _to(builder, tensor, torch.device("cuda"), None, False),
    "to.prim_Device": lambda builder, tensor, device, dtype, _, copy: _to(builder, tensor, device, dtype, copy),
    "to.prim_dtype": lambda builder, tensor, dtype, _, copy: _to(builder, tensor, None, dtype, copy),
    "to.prim_other": lambda builder, tensor, _, copy: _to(builder, tensor, None, None, copy),
    **dict.fromkeys(("copy_.default", "copy_.Tensor", "copy_.int", "copy_.float"), rewrites.assign),
    "index.Tensor_hacked_twin": _twin(aten.index.Tensor),
    "index_put.hacked_twin": _twin(aten.index_put.default),
    "index_put_.hacked_twin": _twin(aten.index_put_.default),
    "split.default": _twin(aten.split_with_sizes.default),
    "_convolution": lambda builder, *arguments: builder.call(aten.convolution.default, *arguments[:9]),
    "stack.default": lambda builder, items, axis: _join(builder, "stack", items, axis),
    "cat.default": lambda builder, items, axis: _join(builder, "cat", items, axis),
    "grad.default": gradients,
    "_infer_size": _broadcast_sizes,
}
