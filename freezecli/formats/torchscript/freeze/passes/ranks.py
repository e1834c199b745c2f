"""How many axes the tensors in a graph have, as far as the graph itself shows. Scripted code records no shapes."""

import re
from collections.abc import Mapping

import torch

from freezecli.formats.torchscript._torch import Graph, Node, Value
from freezecli.formats.torchscript.graph import always_raises, blocks_of, constant_of, inputs_of, walk
from freezecli.passes.affine import LAYERS

SAME_RANK = {kind.removeprefix("aten::") for kind in LAYERS} | {
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "dropout", "softmax", "log_softmax", "pad"),
    *("relu", "relu6", "leaky_relu", "prelu", "elu", "gelu", "silu", "mish"),
    *("sigmoid", "tanh", "hardtanh", "hardswish"),
    *("transpose", "permute", "contiguous", "clone", "to", "slice", "max_pool1d", "max_pool2d", "max_pool3d"),
    *(f"{kind}_pool{axes}d" for kind in ("avg", "adaptive_avg") for axes in (1, 2, 3)),
}


def infer_ranks(graph: Graph, inputs: Mapping[int, int]) -> dict[int, int]:
    """Find the ranks that the graph shows, by value id, starting from those that `inputs` assumes."""
    ranks = dict(inputs)
    for node in walk(graph):
        if node.kind() == "prim::If":
            ranks |= _asserted_rank(node)
        elif node.kind() == "aten::batch_norm" and (rank := _declared_rank(node)):
            ranks |= dict.fromkeys((node.inputsAt(0).unique(), node.output().unique()), rank)
        elif node.outputsSize() == 1 and (rank := _result_rank(node, ranks)) is not None:
            ranks[node.output().unique()] = rank
    return ranks


def _declared_rank(norm: Node) -> int | None:
    """The one rank that a BatchNorm2d or BatchNorm3d takes. Inlining may already have removed its own check of it."""
    found = re.search(r"\(BatchNorm([23])d\)", norm.getModuleHierarchy())
    return int(found[1]) + 2 if found and norm.inputsAt(0).node().owningBlock() is norm.owningBlock() else None


def _asserted_rank(node: Node) -> dict[int, int]:
    """The rank that `if x.dim() != 4: raise` proves, by value id. It must stand in the block that computes x."""
    test = node.input().node()
    if test.kind() != "aten::ne" or not always_raises(blocks_of(node)[0]):
        return {}
    reader, rank = test.inputsAt(0).node(), constant_of(test.inputsAt(1))
    if reader.kind() != "aten::dim" or not isinstance(rank, int):
        return {}
    return {reader.input().unique(): rank} if reader.input().node().owningBlock() is node.owningBlock() else {}


def _result_rank(node: Node, ranks: Mapping[int, int]) -> int | None:
    def rank_of(value: Value) -> int | None:
        return 0 if value.type().kind() in ("IntType", "FloatType") else ranks.get(value.unique())

    name = node.kind().partition("::")[2].removesuffix("_")
    inputs = inputs_of(node)
    if name == "Constant":
        tensor = constant_of(node.output())
        return tensor.dim() if isinstance(tensor, torch.Tensor) else None
    if name in ("_convolution", "convolution"):
        return rank_of(inputs[1])  # these take batches only
    if name in ("view", "reshape") and inputs[1].node().kind() == "prim::ListConstruct":
        return inputs[1].node().inputsSize()
    if name == "flatten" and constant_of(inputs[2]) == -1 and isinstance(start := constant_of(inputs[1]), int):
        return start + 1 if start >= 0 else None
    first = rank_of(inputs[0]) if inputs else None
    if first is not None and name in ("add", "sub", "mul", "div") and (second := rank_of(inputs[1])) is not None:
        return max(first, second)
    return first if name in SAME_RANK else None
