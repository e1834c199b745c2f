"""Quantized tensors, held as the floats that they stand for. Each operator is its float twin, rounded to a grid.

quantized::conv2d_relu(x, packed, scale, zero_point)    ->    dequantize(quantize(relu(conv2d(x, weight, bias))))
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from freezecli.base._torch import Schema
from freezecli.formats.exported.graph.dynamic_quantization import DYNAMIC_LINEAR, DYNAMIC_RECURRENCE
from freezecli.formats.exported.graph.quantized import DEQUANTIZE, QUANTIZE
from freezecli.formats.torchscript.lift import values
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.packed_weights import PackedWeights
from freezecli.formats.torchscript.lift.tensors import ENUMERATIONS
from freezecli.formats.torchscript.lift.values import CannotLift, is_tensor

INTEGERS = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
# Operators of `aten` whose result lies on the grid of their first operand.
KEEP_THE_GRID = re.compile(
    r"view|reshape|(un)?flatten|(un)?squeeze|permute|transpose|t|slice|select|narrow|expand|contiguous|clone|detach|to"
    r"|chunk|split(_with_sizes)?|unbind|cat|stack|flip|repeat|channel_shuffle|pixel_(un)?shuffle|(constant_)?pad(_nd)?"
    r"|dropout|relu6?|hardtanh|clamp|mean|(adaptive_)?(avg|max)_pool\dd|_*upsample\w*|__interpolate"
)
# The scale, and the zero point among unsigned integers.
OWN_GRIDS = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (1 / 128, 128)}
NEED_NO_GRID = {"size", "shape", "dim", "numel", "len", "device", "is_cuda", "is_cpu", "is_nested", "append", "format"}
# Operators of `quantized` that end in a scale and a zero point, with their twins and how many arguments those take.
TWINS = {
    **{name: (getattr(aten, name).Tensor, 2) for name in ("add", "mul")},
    **{name: (getattr(aten, name).default, 1) for name in ("hardswish", "sigmoid")},
    **{name: (getattr(aten, name).default, 2) for name in ("cat", "matmul", "leaky_relu", "prelu")},
    "softmax": (aten.softmax.int, 2),
    "layer_norm": (aten.layer_norm.default, 5),
    "group_norm": (aten.group_norm.default, 5),
}


@dataclass(frozen=True)
class Grid:
    scale: fx.Node
    zero_point: fx.Node
    dtype: torch.dtype


class Quantized:
    def __init__(self, builder: Builder, *, for_onnx: bool) -> None:
        self._builder = builder
        self._for_onnx = for_onnx
        self._weights = PackedWeights(builder)
        self._grids: dict[fx.Node, Grid] = {}

    def holds(self, value: Any) -> bool:
        return isinstance(value, fx.Node) and value in self._grids

    def concerns(self, kind: str, arguments: list[Any]) -> bool:
        if kind.startswith(("quantized::", "aten::quantize", "aten::dequantize")):
            return True
        has_grid = bool(self._grids) and any(self.holds(leaf) for _, leaf in values.leaves(arguments[:1]))
        return has_grid and kind.partition("::")[2] not in NEED_NO_GRID and kind != "aten::__getitem__"

    def operate(self, kind: str, schema: Schema, arguments: list[Any], on_floats: Callable[[], Any]) -> Any:
        """`on_floats` records the operator as it is."""
        if not self._for_onnx:
            raise CannotLift("a .pt2 cannot hold quantized tensors, though ONNX can")
        namespace, _, name = kind.partition("::")
        if name in ("quantized_lstm", "quantized_gru") and schema.overload_name == "input":
            return self._recurrence(name.removeprefix("quantized_"), *arguments[:9])
        if name == "quantize_per_tensor" and is_tensor(arguments[0]):
            x, scale, zero_point, dtype = arguments
            return self._rounded(x, self._grid(scale, zero_point, ENUMERATIONS["ScalarType"][dtype]))
        if namespace != "quantized":
            return self._of_aten(name, arguments, on_floats)
        if "dynamic" in name or name.startswith("embedding"):
            return self._from_floats(name, *arguments)
        if name == "dropout":
            return arguments[0]  # it does nothing, in training too
        if name == "relu6":
            return self._rounded(self._builder.call(aten.relu6.default, arguments[0]), self._grid_of(arguments[0]))
        return self._requantized(name, arguments)

    def _of_aten(self, name: str, arguments: list[Any], on_floats: Callable[[], Any]) -> Any:
        x, plain = arguments[0], name.removesuffix("_")
        grid = self._grid_of(x)
        if name == "dequantize":
            return self._builder.call(aten.clone.default, x)
        if name == "is_quantized":
            return True
        if name == "dtype":
            return ENUMERATIONS["ScalarType"].index(grid.dtype)
        if name in ("q_scale", "q_zero_point"):
            return self._builder.number_in(grid.scale if name == "q_scale" else grid.zero_point)
        if name == "int_repr":
            return self._integers(x, grid)
        if plain in OWN_GRIDS:
            scale, zero_point = OWN_GRIDS[plain]
            grid = self._grid(scale, zero_point + torch.iinfo(INTEGERS[grid.dtype]).min, grid.dtype)
        elif not KEEP_THE_GRID.fullmatch(plain):
            raise CannotLift(f"`{name}` is not supported on a quantized tensor")
        result = on_floats()
        if result is not x:
            return values.map_leaves(result, lambda _, part: self._rounded(part, grid))
        if name != plain:
            self._builder.rebind(x, self._rounded(x, grid))
            self._grids[x] = grid
        return x

    def _requantized(self, name: str, arguments: list[Any]) -> fx.Node:
        call, grid, (*operands, scale, zero_point) = self._builder.call, self._grid_of(arguments[0]), arguments
        plain = name if name == "leaky_relu" else name.removesuffix("_relu")
        if plain in TWINS and len(operands) >= TWINS[plain][1]:
            result = call(TWINS[plain][0], *operands[: TWINS[plain][1]])
        elif plain == "linear":
            result = call(aten.linear.default, operands[0], *self._weights.static_layer(operands[1], grid.scale))
        elif re.fullmatch(r"conv(_transpose)?\dd", plain):
            result = self._convolution(operands[0], operands[1], grid, is_1d=plain.endswith("1d"))
        elif plain.startswith("batch_norm"):
            result = call(aten.batch_norm.default, *operands[:5], False, 0.0, operands[5], False)
        else:
            raise CannotLift(f"`quantized::{name}` is not supported")
        result = result if plain == name else call(aten.relu.default, result)
        return self._rounded(result, grid if scale is None else self._grid(scale, zero_point, grid.dtype))

    def _convolution(self, x: fx.Node, packed: Any, grid: Grid, *, is_1d: bool) -> Any:
        """torch packs a layer of one axis as one of two."""
        weight, bias = self._weights.static_layer(packed, grid.scale, is_1d=is_1d)
        settings = (packed.stride(), packed.padding(), packed.dilation(), packed.output_padding())
        stride, padding, dilation, extra = (each[is_1d:] for each in settings)
        layout = (stride, padding, dilation, packed.transpose(), extra, packed.groups())
        return self._builder.call(aten.convolution.default, x, weight, bias, *layout)

    def _from_floats(self, name: str, *arguments: Any) -> Any:
        call, plain = self._builder.call, name.replace("_relu", "")
        if name == "embedding_byte":
            return self._weights.embedding_rows(*arguments[:2])
        if plain == "linear_dynamic":
            x, packed, has_seven_bits = arguments
            result = call(DYNAMIC_LINEAR, x, self._weights.dynamic_layer(packed), _highest(has_seven_bits))
        elif plain == "linear_dynamic_fp16":
            x, packed = arguments
            tensors = zip(("weight", "bias"), packed.unpack(), strict=True)
            result = call(
                aten.linear.default,
                x,
                *(self._weights.constant(packed, *each) for each in tensors if each[1] is not None),
            )
        else:
            raise CannotLift(f"`quantized::{name}` is not supported")
        return result if plain == name else call(aten.relu.default, result)

    def _recurrence(self, cell: str, x: fx.Node, hidden: Any, parameters: list[Any], *settings: Any) -> list[Any]:
        call, (*_, bidirectional, batch_first) = self._builder.call, settings
        states = [each.__getstate__()[0] for each in parameters]
        layers = [tensor for *_, pair in states for packed in pair for tensor in self._weights.dynamic_layer(packed)]
        x = call(aten.transpose.int, x, 0, 1) if batch_first else x
        hidden = list(hidden) if isinstance(hidden, list | tuple) else [hidden]
        output, *last = call(DYNAMIC_RECURRENCE, x, hidden, layers, cell, bidirectional, _highest(any(states[0][3])))
        return [call(aten.transpose.int, output, 0, 1) if batch_first else output, *last]

    def _grid_of(self, value: Any) -> Grid:
        first = value[0] if isinstance(value, list) else value
        if not self.holds(first):
            raise CannotLift("the scale of a quantized tensor is not known, since it comes from a branch or a loop")
        return self._grids[first]

    def _grid(self, scale: Any, zero_point: Any, dtype: torch.dtype) -> Grid:
        if dtype not in INTEGERS:
            raise CannotLift(f"{dtype} is not supported")
        return Grid(self._parameter(scale, torch.float32), self._parameter(zero_point, INTEGERS[dtype]), dtype)

    def _parameter(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, fx.Node):
            return self._builder.constant(torch.tensor(value, dtype=dtype))
        # Scripted layers read theirs from a buffer, which can be folded where the number in it cannot.
        tensor = value.args[0] if value.target is aten.item.default else self._builder.as_tensor(value)
        return self._builder.call(aten.to.dtype, self._builder.call(aten.reshape.default, tensor, []), dtype)

    def _integers(self, x: fx.Node, grid: Grid) -> Any:
        limits = torch.iinfo(INTEGERS[grid.dtype])
        return self._builder.call(QUANTIZE, x, grid.scale, grid.zero_point, 0, limits.min, limits.max)

    def _rounded(self, x: fx.Node, grid: Grid) -> fx.Node:
        result: fx.Node = self._builder.call(DEQUANTIZE, self._integers(x, grid), grid.scale, grid.zero_point, 0)
        self._grids[result] = grid
        return result


def _highest(has_seven_bits: bool) -> int:
    """Of the integers that a dynamic layer rounds its input to. ARM's kernels always take eight bits."""
    return 127 if has_seven_bits and torch.backends.quantized.engine != "qnnpack" else 255
