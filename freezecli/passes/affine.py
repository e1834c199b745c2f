"""Fold a per-channel scale and shift into the convolution or linear layer before it.

    batch_norm(layer(x, w, b))    ->    layer(x, w * scale, b * scale + shift)

Each format checks its graph: that the layer's weights are constants which nothing else reads, and that nothing else
reads its result. The conditions on the numbers are here.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

CONVOLUTIONS = frozenset({"aten::conv1d", "aten::conv2d", "aten::conv3d", "aten::convolution", "aten::_convolution"})
TRANSPOSED_CONVOLUTIONS = frozenset({"aten::conv_transpose1d", "aten::conv_transpose2d", "aten::conv_transpose3d"})
LAYERS = CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS | {"aten::linear"}
ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
SIGN_READERS = frozenset({"aten::atan2", "aten::arctan2", "aten::angle", "aten::copysign", "aten::signbit"})
# In half precision a folded weight rounds differently enough to change the result.
EXACT_ENOUGH = (torch.float32, torch.float64)


@dataclass(frozen=True)
class Affine:
    """y * scale + shift, with one float64 number of each per channel."""

    scale: Tensor
    shift: Tensor

    @property
    def negates_zeros(self) -> bool:
        """Then a zero becomes -0.0, where the folded layer would give 0.0. Only `SIGN_READERS` can tell."""
        return bool(((self.scale < 0) & (self.shift == 0)).any())


@dataclass(frozen=True)
class Layer:
    weight: Tensor
    bias: Tensor | None
    transposed: bool = False
    groups: int = 1

    @property
    def channels(self) -> int:
        return self.weight.shape[1] * self.groups if self.transposed else self.weight.shape[0]

    @property
    def trailing_axes(self) -> int:
        """How many axes of the result follow the channel axis."""
        return self.weight.dim() - 2

    @property
    def batched_rank(self) -> int:
        """The one rank of result at which the channels are on axis 1, where batch norm expects them."""
        return self.weight.dim()

    @property
    def is_foldable(self) -> bool:
        has_plain_bias = self.bias is None or self.bias.shape == (self.channels,)
        return self.weight.dim() >= 2 and self.weight.dtype in EXACT_ENOUGH and has_plain_bias

    def followed_by(self, affine: Affine) -> "Layer | None":
        """One layer that does both, unless a weight would not be finite: inf * 0 is not what the model computes."""
        ones = [1] * self.trailing_axes
        if self.transposed:
            grouped = self.weight.unflatten(0, (self.groups, -1))
            weight = (grouped * affine.scale.view(self.groups, 1, -1, *ones)).flatten(0, 1)
        else:
            weight = self.weight * affine.scale.view(-1, 1, *ones)
        bias = affine.shift if self.bias is None else self.bias * affine.scale + affine.shift
        weight, bias = weight.to(self.weight.dtype), bias.to(self.weight.dtype)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            return None
        return Layer(weight, bias, self.transposed, self.groups)


def batch_norm_affine(
    layer: Layer, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Affine | None:
    """Batch norm in eval mode, if it has running statistics and one of each per channel of the layer."""
    if mean is None or variance is None or mean.shape != (layer.channels,):
        return None
    scale = (variance.double() + eps).rsqrt() * (1.0 if weight is None else weight.double())
    return Affine(scale, (0.0 if bias is None else bias.double()) - mean.double() * scale)


def arithmetic_affine(
    layer: Layer, operation: str, operand: Tensor | float, alpha: float, rank: int | None
) -> Affine | None:
    """`result <operation> alpha * operand`, where the layer's result has `rank` axes (None if unknown).

    1. The operand does not change the result's dtype.
    2. It adds no axes to the result.
    3. It varies along the channel axis only.
    """
    if torch.result_type(layer.weight, operand) != layer.weight.dtype:
        return None
    values = torch.as_tensor(operand, dtype=torch.float64, device=layer.weight.device)
    least_rank = layer.trailing_axes + 1
    if values.dim() > (rank or least_rank):
        return None
    if values.numel() != 1 and not (
        values.dim() >= least_rank and values.numel() == values.shape[-least_rank] == layer.channels
    ):
        return None
    values = values.flatten().expand(layer.channels) * alpha
    if operation in ("add", "sub"):
        return Affine(torch.ones_like(values), values if operation == "add" else -values)
    return Affine(values if operation == "mul" else 1 / values, torch.zeros_like(values))
