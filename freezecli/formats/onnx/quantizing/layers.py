"""The layers whose weights can be stored as integers."""

import collections
import enum
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import TorchTensor
from torch import Tensor

from freezecli.base.names import lies_in
from freezecli.formats.onnx.passes.reading import fixed_tensor, made_by, operand, optional_input, permutation, rank_of
from freezecli.formats.onnx.translating.model import LARGEST_LITERAL

# For operators that have no integer form: the inputs that are weights, and the axis that gets a scale per entry.
OTHER_WEIGHTS = {"ConvTranspose": ((1,), 0), "Conv": ((1,), 0), "MatMul": ((0, 1), 0), "Gemm": ((1,), 0)}
OTHER_WEIGHTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), ((1, 2), 1))


class Kind(enum.Enum):
    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()
    OTHER = enum.auto()  # only its weight is stored in integers


@dataclass(eq=False)
class Layer:
    node: ir.Node
    position: int  # of the input that the weight arrives at
    weight: ir.Value
    kind: Kind
    channel_axis: int  # of the weight as it is stored
    # Other layers read the weight too. It is stored once, so it cannot be fitted to this layer's inputs.
    is_shared: bool = False
    # It is the one linear layer that reads a shared weight, as a language model's head reads the embedding.
    is_tied_head: bool = False

    @property
    def module(self) -> str:
        scope = self.node.meta.get("scope")
        return scope[-1].path if scope else ""

    @property
    def size(self) -> int:
        assert self.weight.const_value is not None
        return self.weight.const_value.size

    @property
    def is_watched(self) -> bool:
        """Whether calibration sees its input, which it cannot inside a branch or a loop."""
        return self.kind in (Kind.LINEAR, Kind.CONVOLUTION) and self.node.graph is self.weight.graph

    def tensor(self) -> Tensor:
        return as_tensor(self.weight)

    def matrix(self) -> Tensor:
        """The weight with a column for each channel."""
        return self.tensor().movedim(self.channel_axis, 0).flatten(1).t()

    def as_stored(self, matrix: Tensor) -> Tensor:
        shape = self.tensor().movedim(self.channel_axis, 0).shape
        return matrix.t().reshape(shape).movedim(0, self.channel_axis)


def as_tensor(constant: ir.Value) -> Tensor:
    tensor = fixed_tensor(constant)
    assert tensor is not None
    return tensor.raw.cpu() if isinstance(tensor, TorchTensor) else torch.tensor(tensor.numpy())


def find_layers(model: ir.Model, keep: Sequence[str] = ()) -> list[Layer]:
    """In the graph's order. `keep` has globs for the modules to leave alone."""
    layers = [layer for node in model.graph.all_nodes() if not node.domain for layer in _layers_in(node)]
    by_weight: dict[ir.Value, list[Layer]] = collections.defaultdict(list)
    for layer in layers:
        by_weight[layer.weight].append(layer)
    for weight, readers in list(by_weight.items()):
        is_kept = any(lies_in(layer.module, keep) for layer in readers)
        if is_kept or len({layer.channel_axis for layer in readers}) > 1 or _use_count(weight) > len(readers):
            del by_weight[weight]
        for layer in readers:
            layer.is_shared = len(readers) > 1
            layer.is_tied_head = layer.is_shared and [each for each in readers if each.kind is Kind.LINEAR] == [layer]
    return [layer for layer in layers if layer.weight in by_weight]


def _use_count(value: ir.Value) -> int:
    counts = (_use_count(user.outputs[0]) if user.op_type == "Transpose" else 1 for user, _ in value.uses())
    return sum(counts) + value.is_graph_output()


def _layers_in(node: ir.Node) -> list[Layer]:
    if node.op_type == "Gather":
        is_embedding = _is_weight(node.inputs[0]) and rank_of(node.inputs[0]) == 2
        is_by_row = not node.attributes.get_int("axis")
        return [Layer(node, 0, operand(node), Kind.EMBEDDING, 0)] if is_embedding and is_by_row else []
    if node.op_type not in OTHER_WEIGHTS:
        return []
    if linear := _linear(node):
        return [linear]
    bias = optional_input(node, 2)
    if node.op_type == "Conv" and _is_weight(node.inputs[1]) and (bias is None or fixed_tensor(bias) is not None):
        return [Layer(node, 1, operand(node, 1), Kind.CONVOLUTION, 0)]
    positions, axis = OTHER_WEIGHTS[node.op_type]
    return [
        Layer(node, each, operand(node, each), Kind.OTHER, axis) for each in positions if _is_weight(node.inputs[each])
    ]


def _linear(node: ir.Node) -> Layer | None:
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA"):
        return None
    if any(node.attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta")):
        return None
    weight, is_transposed = operand(node, 1), bool(node.attributes.get_int("transB"))
    if (transpose := made_by(weight, "Transpose")) and permutation(transpose) == [1, 0]:
        weight, is_transposed = operand(transpose), not is_transposed
    if not _is_weight(weight) or rank_of(weight) != 2 or fixed_tensor(node.inputs[0]) is not None:
        return None
    return Layer(node, 1, weight, Kind.LINEAR, 0 if is_transposed else 1)


def _is_weight(value: ir.Value | None) -> bool:
    tensor = fixed_tensor(value) if value is not None and value.is_initializer() else None
    if tensor is None or tensor.dtype is not ir.DataType.FLOAT:
        return False
    return len(tensor.shape) > 1 and tensor.size > LARGEST_LITERAL
