"""The tensors inside a quantized layer's packed weights, as constants of the program."""

from typing import Any

import torch
from torch import Tensor, fx

from freezecli.base.names import join
from freezecli.formats.exported.graph.quantized import DEQUANTIZE
from freezecli.formats.exported.graph.weights import add_constant
from freezecli.formats.torchscript.lift.builder import Builder, aten
from freezecli.formats.torchscript.lift.values import CannotLift


class PackedWeights:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        # A layer that is called twice is stored once. The packed object is held so that no other takes its id.
        self._stored: dict[tuple[int, str], tuple[Any, fx.Node]] = {}

    def constant(self, packed: Any, name: str, tensor: Tensor) -> fx.Node:
        if (id(packed), name) not in self._stored:
            path = next(reversed(self._builder.stack.values()), [""])[0]
            node = add_constant(self._builder.root.module, join(path, name), tensor.detach().contiguous(), named=True)
            self._stored[id(packed), name] = packed, node
        return self._stored[id(packed), name][1]

    def integers(self, packed: Any, weight: Tensor, *, transposed: bool = False) -> list[fx.Node]:
        """The weight's integers, their scale and their zero point."""
        if not weight.is_quantized:
            raise CannotLift("a layer's packed weights are not integers")
        steps = weight.int_repr()
        scale, zero_point = _grid_of(weight)
        tensors = {
            "weight": steps.T if transposed else steps,
            "weight_scale": scale,
            "weight_zero_point": zero_point.to(steps.dtype),
        }
        return [self.constant(packed, name, tensor) for name, tensor in tensors.items()]

    def dynamic_layer(self, packed: Any) -> list[fx.Node]:
        weight, bias = packed.unpack()
        bias = torch.zeros(len(weight)) if bias is None else bias
        return [*self.integers(packed, weight, transposed=True), self.constant(packed, "bias", bias)]

    def static_layer(self, packed: Any, input_scale: fx.Node, *, is_1d: bool = False) -> tuple[fx.Node, fx.Node | None]:
        """The weight and the bias as floats. Runtimes fuse a layer whose bias is whole steps of its sums."""
        call, (weight, bias) = self._builder.call, packed.unpack()
        steps, scale, zero_point = self.integers(packed, weight)
        steps = call(aten.squeeze.dim, steps, 2) if is_1d else steps
        axis = weight.q_per_channel_axis() if scale.meta["val"].dim() else 0
        dequantized = call(DEQUANTIZE, steps, scale, zero_point, axis)
        if bias is None:
            return dequantized, None
        stored, known = self.constant(packed, "bias", bias), self._builder.known.get(input_scale)
        step = None if known is None or axis else known * _grid_of(weight)[0]
        # A weight of almost nothing has a step in which the bias does not fit 32 bits.
        if step is None or not ((bias / step).abs() < 2**30).all():
            return dequantized, stored
        sums = self._builder.constant((bias / step).round().int())
        zeros = self._builder.constant(torch.zeros_like(step, dtype=torch.int32))
        return dequantized, call(DEQUANTIZE, sums, self._builder.constant(step), zeros, 0)

    def embedding_rows(self, packed: Any, indices: fx.Node) -> Any:
        """Each row of the table has a scale and a fractional zero point of its own."""
        call, table = self._builder.call, packed.unpack()
        parts = {
            "weight": table.int_repr(),
            "weight_scale": table.q_per_channel_scales().float()[:, None],
            "weight_zero_point": table.q_per_channel_zero_points().float()[:, None],
        }
        steps, scale, zero_point = (
            call(aten.embedding.default, self.constant(packed, name, part), indices) for name, part in parts.items()
        )
        return call(
            aten.mul.Tensor, call(aten.sub.Tensor, call(aten.to.dtype, steps, torch.float32), zero_point), scale
        )


def _grid_of(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, or one of each for every channel."""
    if weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        return torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
    return weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
