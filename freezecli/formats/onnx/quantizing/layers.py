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
from freezecli.formats.onnx.passes.experts import GroupedProduct, grouped_product
from freezecli.formats.onnx.passes.reading import (
    fixed_tensor,
    integers,
    made_by,
    operand,
    optional_input,
    permutation,
    rank_of,
)
from freezecli.formats.onnx.translating.model import LARGEST_LITERAL

# For operators that have no integer form: the inputs that are weights, and the axis that gets a scale per entry.
OTHER_WEIGHTS = {"ConvTranspose": ((1,), 0), "Conv": ((1,), 0), "MatMul": ((0, 1), 0), "Gemm": ((1,), 0)}
OTHER_WEIGHTS |= dict.fromkeys(("LSTM", "GRU", "RNN"), ((1, 2), 1)) | {"Einsum": ((0, 1), 0)}
# What may lie between an expert's matrix and its product.
REARRANGING = ("Gather", "Transpose", "Reshape", "Squeeze", "Unsqueeze")
# What may lie between a router's scores and the choice of the best.
SCORING = (
    *("Softmax", "LogSoftmax", "Sigmoid", "Softplus", "Tanh", "Exp", "Sqrt"),
    *("Add", "Sub", "Mul", "Div", "Where", "Cast", "Reshape", "Identity"),
)
# A layer with more scores than this chooses words, not experts.
MOST_EXPERTS = 1024


class Kind(enum.Enum):
    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    EMBEDDING = enum.auto()
    EXPERTS = enum.auto()  # a stack of matrices, as [experts, inputs, channels]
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
    # For experts: the loop that hands each its rows, if they are computed that way.
    grouped: GroupedProduct | None = None

    @property
    def module(self) -> str:
        return module_of(self.grouped.loop if self.grouped else self.node)

    @property
    def name(self) -> str:
        return self.module or str(self.weight.name)

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.weight.const_value is not None
        return tuple(self.weight.const_value.shape.numpy())

    @property
    def width(self) -> int:
        """The numbers that each channel reads."""
        if self.kind is Kind.EXPERTS:
            return self.shape[1]
        return self.size // self.shape[self.channel_axis]

    @property
    def size(self) -> int:
        assert self.weight.const_value is not None
        return self.weight.const_value.size

    @property
    def watched(self) -> list[ir.Value]:
        """Its input and, for experts, whose each row is. Calibration cannot see inside a branch or a loop."""
        if self.grouped and self.grouped.loop.graph is self.weight.graph:
            return [self.grouped.rows, self.grouped.owners]
        if self.kind in (Kind.LINEAR, Kind.CONVOLUTION) and self.node.graph is self.weight.graph:
            return [operand(self.node)]
        return []

    def tensor(self) -> Tensor:
        return as_tensor(self.weight)

    def matrix(self) -> Tensor:
        """The weight with a column for each channel."""
        return self.tensor().movedim(self.channel_axis, 0).flatten(1).t()

    def as_stored(self, matrix: Tensor) -> Tensor:
        others = [size for axis, size in enumerate(self.shape) if axis != self.channel_axis]
        return matrix.t().reshape(-1, *others).movedim(0, self.channel_axis)


def module_of(node: ir.Node) -> str:
    scope = node.meta.get("scope")
    return str(scope[-1].path) if scope else ""


def as_tensor(constant: ir.Value) -> Tensor:
    tensor = ir.convenience.get_const_tensor(constant)
    assert tensor is not None
    return tensor.raw.detach().cpu() if isinstance(tensor, TorchTensor) else torch.tensor(tensor.numpy())


def find_layers(model: ir.Model, keep: Sequence[str] = ()) -> list[Layer]:
    """In the graph's order. `keep` has globs for the modules to leave alone. Routers are left alone too."""
    routers = find_routers(model)
    layers = [layer for layer in _all_layers(model) if layer.weight not in routers]
    by_weight: dict[ir.Value, list[Layer]] = collections.defaultdict(list)
    for layer in layers:
        by_weight[layer.weight].append(layer)
    for weight, readers in list(by_weight.items()):
        is_kept = any(lies_in(layer.module, keep) for layer in readers)
        layouts = {(layer.channel_axis, layer.kind is Kind.EXPERTS) for layer in readers}
        if is_kept or len(layouts) > 1 or _use_count(weight) > len(readers):
            del by_weight[weight]
        multipliers = [layer for layer in readers if layer.kind is not Kind.EMBEDDING]
        for layer in readers:
            layer.is_shared = len(readers) > 1
            layer.is_tied_head = layer.is_shared and layer.kind is Kind.LINEAR and multipliers == [layer]
    return [layer for layer in layers if layer.weight in by_weight]


def find_routers(model: ir.Model) -> set[ir.Value]:
    """The weights of layers whose scores choose what later layers do. A small error there changes the choice."""
    layers = _all_layers(model)
    places = {node: place for place, node in enumerate(model.graph.all_nodes())}
    routers = set()
    for layer in layers:
        if layer.kind is Kind.LINEAR and layer.size // layer.width <= MOST_EXPERTS:
            choice = _choice_from(layer.node.outputs[0])
            if choice is not None and places[choice] < places[layers[-1].node]:
                routers.add(layer.weight)
    return routers


def _choice_from(scores: ir.Value) -> ir.Node | None:
    reached = {scores}
    pending = [scores]
    while pending:
        for node in pending.pop().consumers():
            if node.op_type in ("TopK", "ArgMax"):
                return node
            if node.op_type in SCORING and node.outputs[0] not in reached and not _joins_a_stream(node):
                reached.add(node.outputs[0])
                pending.append(node.outputs[0])
    return None


def _joins_a_stream(node: ir.Node) -> bool:
    """A sum with another computed value, such as a residual one, holds no scores of this layer alone."""
    return node.op_type == "Add" and all(fixed_tensor(value) is None for value in node.inputs)


def _all_layers(model: ir.Model) -> list[Layer]:
    layers = [layer for node in model.graph.all_nodes() if not node.domain for layer in _layers_in(node)]
    by_node = {layer.node: layer for layer in layers}
    for product in filter(None, map(grouped_product, model.graph.all_nodes())):
        if product.lookup in by_node:
            by_node[product.lookup].grouped = product
    return layers


def _use_count(value: ir.Value) -> int:
    counts = (_use_count(user.outputs[0]) if user.op_type == "Transpose" else 1 for user, _ in value.uses())
    return sum(counts) + value.is_graph_output()


def _layers_in(node: ir.Node) -> list[Layer]:
    if node.op_type in ("Gather", "GatherND"):
        return _lookup(node)
    if node.op_type not in OTHER_WEIGHTS:
        return []
    if linear := _linear(node):
        return [linear]
    if node.op_type == "MatMul" and _is_weight(node.inputs[1]) and rank_of(node.inputs[1]) == 3:
        return [Layer(node, 1, operand(node, 1), Kind.EXPERTS, 2)]
    bias = optional_input(node, 2)
    if node.op_type == "Conv" and _is_weight(node.inputs[1]) and (bias is None or fixed_tensor(bias) is not None):
        return [Layer(node, 1, operand(node, 1), Kind.CONVOLUTION, 0)]
    positions, axis = OTHER_WEIGHTS[node.op_type]
    weighted = [position for position in positions if _is_weight(optional_input(node, position))]
    return [Layer(node, position, operand(node, position), Kind.OTHER, axis) for position in weighted]


def _lookup(node: ir.Node) -> list[Layer]:
    table = operand(node)
    if not _is_weight(table) or not _picks_along_first_axis(node):
        return []
    if rank_of(table) == 2 and node.op_type == "Gather":
        return [Layer(node, 0, table, Kind.EMBEDDING, 0)]
    if rank_of(table) == 3 and _is_multiplied(node.outputs[0]):
        return [Layer(node, 0, table, Kind.EXPERTS, 2)]
    return []


def _picks_along_first_axis(node: ir.Node) -> bool:
    if node.op_type == "Gather":
        return not node.attributes.get_int("axis")
    single = made_by(node.inputs[1], "Unsqueeze")
    return single is not None and integers(single, 1, "axes") == [-1] and not node.attributes.get_int("batch_dims")


def _is_multiplied(matrices: ir.Value) -> bool:
    for node in matrices.consumers():
        if node.op_type == "MatMul" or (node.op_type in REARRANGING and _is_multiplied(node.outputs[0])):
            return True
    return False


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
