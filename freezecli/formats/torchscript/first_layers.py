"""Suggest shapes for a scripted model's input from the first layers that read it."""

import itertools
from collections.abc import Iterator, Mapping
from typing import cast

import torch

from freezecli.formats.torchscript._torch import Graph, Node, Value
from freezecli.formats.torchscript.graph import SHAPE_READERS, blocks_of, inputs_by_name, inputs_of, outputs_of, walk
from freezecli.formats.torchscript.tree import Holder, holders_in, slot_at, tensors_of
from freezecli.passes.affine import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS

Shape = tuple[int, ...]
Candidate = tuple[Shape, torch.dtype]
BATCH, LENGTH = 2, 8
LAYERS_CONSULTED = 3
# A convolution takes any size, but a linear layer after it takes one: try the customary sizes, then all small ones.
# Large images come first: in a small one the last maps shrink to one pixel, where pooling does nothing.
IMAGE_SIDES = tuple(dict.fromkeys((224, 256, 227, 299, 384, 512, 128, 112, 96, 64, 32, 28, *range(2, 65))))
SIGNAL_LENGTHS = tuple(dict.fromkeys((32, 512, 1024, 16000, 100, 128, 256, *range(2, 65))))
VOLUME_SIDES = (16, 32, 64, *range(2, 16))
ANY_SHAPES = ((BATCH, LENGTH), (BATCH, LENGTH, 16), (BATCH, 3, 224, 224), (BATCH, 3, 32, 32), (LENGTH,))
RECURRENT = {"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"}
WEIGHT_PREPARATION = {"prim::unchecked_cast", "prim::ListConstruct", "aten::t", "aten::to", "aten::_weight_norm"}
SEQUENCE_LAYERS = RECURRENT | {"aten::scaled_dot_product_attention", "aten::_native_multi_head_attention"}


def suggest_shapes(graph: Graph, root: Holder, arguments: Mapping[str, Value]) -> dict[str, list[Candidate]]:
    """Suggest shapes and dtypes for each argument of an inlined graph, the likeliest first."""
    nodes = list(walk(graph))
    holders = holders_in(graph, root)
    is_sequence_model = any(node.kind() in SEQUENCE_LAYERS for node in nodes)
    dtype = next((each.dtype for each in tensors_of(root) if each.is_floating_point()), torch.float32)
    evidence: dict[str, list[Candidate]] = {name: [] for name in arguments}
    for name, argument in arguments.items():
        for node, weight in itertools.islice(_weighted_readers(nodes, holders, argument), LAYERS_CONSULTED):
            if node.kind() in ("aten::embedding", "aten::embedding_bag"):
                evidence[name] += [(shape, torch.int64) for shape in ((BATCH, LENGTH), (BATCH,), (1, LENGTH))]
                break
            evidence[name] += [(shape, dtype) for shape in _shapes_for(node, weight, is_sequence_model)]
    # An input that meets no weight, such as a mask or a residual, is most often shaped like one that does.
    others = next(filter(None, evidence.values()), [])[:2] + [(shape, dtype) for shape in ANY_SHAPES]
    others += [((BATCH, LENGTH), torch.bool), ((BATCH, LENGTH), torch.int64)]
    return {name: _also_unbatched([*own[:1], *others[:2], *own, *others]) for name, own in evidence.items()}


def _also_unbatched(candidates: list[Candidate]) -> list[Candidate]:
    """Add the first candidates with a batch of one: a model that keeps state often takes one item at a time."""
    return list(dict.fromkeys([*candidates, *(((1, *shape[1:]), dtype) for shape, dtype in candidates[:8])]))


def _weighted_readers(
    nodes: list[Node], holders: dict[int, Holder], argument: Value
) -> Iterator[tuple[Node, torch.Tensor]]:
    """The nodes that combine something computed from the argument with a weight."""
    derived = {argument.unique()}
    weights: dict[int, torch.Tensor] = {}
    for node in nodes:
        if node.kind() in SHAPE_READERS:
            continue
        inputs = [value.unique() for value in inputs_of(node)]
        outputs = [value.unique() for value in outputs_of(node)]
        slot = slot_at(node, holders) if node.kind() == "prim::GetAttr" else None
        if slot and not slot.module:
            held = slot.value
        elif node.kind() == "prim::Constant" and node.output().type().kind() == "TensorType":
            held = node.output().toIValue()
        else:
            held = [weights.get(each) for each in inputs]
        weight = next((tensor for tensor in tensors_of(held) if tensor.dim()), None)
        if derived.intersection(inputs) or (node.kind() == "prim::If" and _returns_derived(node, derived)):
            derived.update(outputs)
            derived.update(value.unique() for block in blocks_of(node) for value in block.inputs())
            if weight is not None and node.kind().startswith("aten::"):
                yield node, weight
        elif weight is not None and (slot or not inputs or node.kind() in WEIGHT_PREPARATION):
            weights.update(dict.fromkeys(outputs, weight))


def _returns_derived(node: Node, derived: set[int]) -> bool:
    nodes = [each for block in blocks_of(node) for each in [*walk(block), block.returnNode()]]
    return any(value.unique() in derived for each in nodes for value in each.inputs())


def _shapes_for(node: Node, weight: torch.Tensor, is_sequence_model: bool) -> list[Shape]:
    kind = node.kind()
    if kind in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS:
        groups = cast(int | None, inputs_by_name(node)["groups"].toIValue()) or 1
        channels = weight.shape[0] if kind in TRANSPOSED_CONVOLUTIONS else weight.shape[1] * groups
        if weight.dim() == 3:
            layouts = [((BATCH, channels, n), (BATCH, n, channels), (BATCH, n)) for n in SIGNAL_LENGTHS]
            return [shape for shapes in layouts for shape in shapes]
        sides = IMAGE_SIDES if weight.dim() == 4 else VOLUME_SIDES
        return [(BATCH, channels, *[side] * (weight.dim() - 2)) for side in sides]
    if kind in ("aten::batch_norm", "aten::instance_norm", "aten::group_norm", "aten::prelu"):
        return [(BATCH, weight.shape[0], *sides) for sides in ((), (32,), (224, 224), (32, 32), (32, 32, 32))]
    features = weight.shape[0] if kind in ("aten::matmul", "aten::mm") else weight.shape[-1]
    flat, sequence = (BATCH, features), (BATCH, LENGTH, features)
    likeliest: list[Shape] = [sequence, flat] if is_sequence_model else [flat, sequence]
    return [*likeliest, (BATCH, *weight.shape[1:]), tuple(weight.shape)]
