"""Fold batch norm and constant arithmetic into the convolution or linear layer before them.

    batch_norm(conv(x, w, b))    ->    conv(x, w * scale, b * scale + shift)
    linear(x, w, b) * 2          ->    linear(x, w * 2, b * 2)

Beyond the conditions in `passes.affine`:
1. the layer's weight and bias are constants that nothing writes and no other operator reads;
2. nothing but the folded operator reads the layer's values, and both lie in one block and one grad mode;
3. for batch norm: it is in eval mode, its statistics are constants, and the layer's channels are on axis 1.

Scripted code often leaves the last point open, since it depends on the input's rank. Then the fold is made with a
branch that corrects the result for any other rank, provided that the correction loses no precision to speak of.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch

from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Node, Value
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.evaluation import remove_dead_nodes
from freezecli.formats.torchscript.freeze.grad_mode import GradMode
from freezecli.formats.torchscript.freeze.literals import insert_literal
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.freeze.passes.ranks import infer_ranks
from freezecli.formats.torchscript.graph import SHAPE_READERS, Unknown, constant_of, inputs_by_name, walk
from freezecli.passes import affine
from freezecli.passes.affine import Affine, Layer
from freezecli.passes.memory import storage_key

LARGEST_CORRECTABLE_SHIFT = 100
# It does not ask `y.dim()`: torch's executor assumes that every convolution returns a batch. And it has few
# steps, since torch's loader takes time in proportion to the whole file for each variable of a branch.
FOR_OTHER_RANKS = """
def for_other_ranks(y: Tensor, rank: int, axis: int, scale: Tensor, shift: Tensor) -> Tensor:
    if y.unsqueeze(0).dim() != rank + 1:
        y = torch.addcmul(shift, ((y - shift) / scale).transpose(1, axis), scale).transpose(1, axis)
    return y
"""


def fold_batch_norm(methods: Sequence[Method]) -> int:
    return _fold(methods, {"aten::batch_norm"})


def fold_arithmetic(methods: Sequence[Method]) -> int:
    return _fold(methods, {f"aten::{name}{suffix}" for name in affine.ARITHMETIC for suffix in ("", "_")})


def _fold(methods: Sequence[Method], kinds: set[str]) -> int:
    for method in methods:
        remove_dead_nodes(method)
    layers = [node for method in methods for node in walk(method.graph) if node.kind() in affine.LAYERS]
    if not any(follower.kind() in kinds for follower in map(_only_reader, layers) if follower):
        return 0
    effects = Effects(methods)
    shared = _shared_storages(methods)
    return sum(_Folder(method, effects, shared).run(kinds) for method in methods)


def _shared_storages(methods: Sequence[Method]) -> set[int]:
    """The constant buffers that more than one operator reads."""
    uses: collections.Counter[int] = collections.Counter()
    for method in methods:
        for node in method.graph.findAllNodes("prim::Constant"):
            if isinstance(tensor := constant_of(node.output()), torch.Tensor):
                uses[storage_key(tensor)] += len(node.output().uses())
    return {storage for storage, count in uses.items() if count > 1}


class _Folder:
    def __init__(self, method: Method, effects: Effects, shared: set[int]) -> None:
        self._method = method
        self._effects = effects
        self._shared = shared
        self._grad_mode = GradMode(method.graph)
        self._reads_signs = any(method.graph.findAllNodes(kind) for kind in affine.SIGN_READERS)

    @functools.cached_property
    def _ranks(self) -> dict[int, int]:
        return infer_ranks(self._method.graph, {})

    @functools.cached_property
    def _example_ranks(self) -> dict[int, int]:
        return infer_ranks(self._method.graph, self._method.example_ranks)

    def run(self, kinds: set[str]) -> int:
        folded = 0
        for node in [node for node in walk(self._method.graph) if node.kind() in affine.LAYERS]:
            layer = self._own_layer(node)
            while layer and (follower := _only_reader(node)) and follower.kind() in kinds:
                if self._grad_mode.stretch_of(node) != self._grad_mode.stretch_of(follower):
                    break
                layer = self._absorb(node, follower, layer)
                if layer:
                    folded += 1
        return folded

    def _absorb(self, node: Node, follower: Node, layer: Layer) -> Layer | None:
        """Fold one operator into the layer at `node`, and return the new layer; None if that cannot be done."""
        is_norm = follower.kind() == "aten::batch_norm"
        step = self._batch_norm(node, follower, layer) if is_norm else self._arithmetic(node, follower, layer)
        if step is None or (combined := layer.followed_by(step)) is None:
            return None
        if self._reads_signs and step.negates_zeros:
            return None
        result = node.output()
        if is_norm and result.unique() in self._ranks:
            self._method.proven_ranks[result.unique()] = self._ranks[result.unique()]
        elif is_norm:
            result = self._corrected(follower, result, combined, step)
        self._set_layer(node, combined)
        follower.output().replaceAllUsesWith(result)
        follower.destroy()
        return combined

    def _constant(self, value: Value) -> Any:
        return Unknown if self._effects.is_written(self._method, value) else constant_of(value)

    def _own_layer(self, node: Node) -> Layer | None:
        arguments = {name: self._constant(value) for name, value in inputs_by_name(node).items()}
        weight, bias, groups = arguments["weight"], arguments["bias"], arguments.get("groups", 1)
        transposed = arguments.get("transposed", node.kind() in affine.TRANSPOSED_CONVOLUTIONS)
        if any(each is Unknown for each in (weight, bias, groups, transposed)) or storage_key(weight) in self._shared:
            return None
        layer = Layer(weight, bias, transposed, groups)
        return layer if layer.is_foldable else None

    def _batch_norm(self, node: Node, norm: Node, layer: Layer) -> Affine | None:
        inputs = inputs_by_name(norm)
        parts = [self._constant(inputs[name]) for name in ("running_mean", "running_var", "weight", "bias", "eps")]
        if constant_of(inputs["training"]) is not False or any(part is Unknown for part in parts):
            return None
        result = node.output().unique()
        if self._example_ranks.get(result, layer.batched_rank) != layer.batched_rank:
            return None
        step = affine.batch_norm_affine(layer, *parts)
        if step is None or result in self._ranks:
            return step
        return step if (step.shift.abs() < LARGEST_CORRECTABLE_SHIFT * step.scale.abs()).all() else None

    def _arithmetic(self, node: Node, follower: Node, layer: Layer) -> Affine | None:
        operation = follower.kind().removeprefix("aten::").removesuffix("_")
        inputs = inputs_by_name(follower)
        if inputs.keys() - {"self", "other", "alpha"}:
            return None
        alpha = constant_of(inputs["alpha"]) if "alpha" in inputs else 1
        result = node.output().unique()
        other = inputs["other"]
        if other.unique() == result and operation in ("add", "mul") and alpha == 1:
            other = inputs["self"]
        elif inputs["self"].unique() != result:
            return None
        operand = self._constant(other)
        if operand is Unknown or alpha is Unknown:
            return None
        return affine.arithmetic_affine(layer, operation, operand, alpha, self._ranks.get(result))

    def _set_layer(self, node: Node, layer: Layer) -> None:
        names = list(inputs_by_name(node))
        with self._method.graph.insert_point_guard(node):
            for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
                node.replaceInput(names.index(name), insert_literal(self._method.graph, tensor, torch.TensorType.get()))

    def _corrected(self, norm: Node, result: Value, layer: Layer, step: Affine) -> Value:
        graph = self._method.graph
        shape = [-1] + [1] * layer.trailing_axes
        scale, shift = (each.to(layer.weight.dtype).view(shape) for each in (step.scale, step.shift))
        with graph.insert_point_guard(norm):
            numbers = map(graph.insertConstant, (layer.batched_rank, -1 - layer.trailing_axes))
            constants = [*numbers, *(insert_literal(graph, each, torch.TensorType.get()) for each in (scale, shift))]
            [corrected] = graph.insertGraph(_torch.compile_graph(FOR_OTHER_RANKS), [result, *constants])
        self._method.added_branches.add(corrected.unique())
        return corrected


def _only_reader(node: Node) -> Node | None:
    readers = [use.user for use in node.output().uses() if use.user.kind() not in SHAPE_READERS]
    return readers[0] if len(readers) == 1 and readers[0].owningBlock() is node.owningBlock() else None
