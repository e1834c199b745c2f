"""Fold batch norm and constant arithmetic into the convolution or linear layer before them.

    batch_norm(conv(x, w, b))    ->    conv(x, w * scale, b * scale + shift)

Beyond the conditions in `passes.affine`:
1. the layer's weight and bias are constants that no other operator reads, so no second copy is made;
2. nothing but the folded operator reads the layer's values;
3. both lie in the same ONNX function, or in none;
4. for batch norm: it is in eval mode, its statistics are constants, and the layer's channels are on axis 1.

Where a fold is right only for the recorded rank of the layer's result, the file checks the inputs that could change it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from freezecli.base.names import join
from freezecli.formats.exported.conditions.input_types import require_rank
from freezecli.formats.exported.graph.nesting import in_running_order, outermost, readers_of
from freezecli.formats.exported.graph.nodes import (
    all_calls,
    arguments_of,
    is_getitem,
    operator_name,
    replace,
    scope_of,
    set_argument,
)
from freezecli.formats.exported.graph.weights import add_constant_for, constant_value, shared_storages, store, weight_of
from freezecli.passes import affine
from freezecli.passes.affine import Affine, Layer
from freezecli.passes.memory import storage_key

BATCH_NORMS = {"aten::batch_norm", "aten::_native_batch_norm_legit_no_training"}
# The model itself never gave these another rank.
NORMS_OF_ONE_RANK = (".BatchNorm2d", ".BatchNorm3d")
Reader = Callable[[fx.GraphModule, fx.Node, fx.Node, Layer], Affine | None]


def fold_batch_norm(module: fx.GraphModule) -> int:
    return _fold(module, _batch_norm)


def fold_arithmetic(module: fx.GraphModule) -> int:
    return _fold(module, _arithmetic)


def _fold(module: fx.GraphModule, read_affine: Reader) -> int:
    shared = shared_storages(module)
    reads_signs = any(operator_name(node) in affine.SIGN_READERS for node in all_calls(module))
    folded = 0
    for node in [node for node in in_running_order(module.graph) if operator_name(node) in affine.LAYERS]:
        while (layer := _own_layer(module, node, shared)) and (follower := _only_reader(node)):
            step = read_affine(module, node, follower, layer)
            merged = step and layer.followed_by(step)
            if not step or not merged or (reads_signs and step.negates_zeros):
                break
            if _relies_on_rank(module, follower, layer):
                require_rank(module, node)
            _set_layer(module, node, merged)
            if isinstance(follower.meta["val"], tuple | list):
                for user in list(follower.users):
                    replace(user, node)
            replace(follower, node)
            folded += 1
    return folded


def _relies_on_rank(module: fx.GraphModule, follower: fx.Node, layer: Layer) -> bool:
    """Whether the operator would do something else than the fold to a result with other axes than recorded."""
    if operator_name(follower) in BATCH_NORMS:
        return not any(call.cls.endswith(NORMS_OF_ONE_RANK) for call in scope_of(follower)[-1:])
    constants = [constant_value(module, operand) for operand in follower.all_input_nodes]
    return any(constant is not None and constant.dim() > layer.trailing_axes + 1 for constant in constants)


def _own_layer(module: fx.GraphModule, node: fx.Node, shared: set[int]) -> Layer | None:
    arguments = arguments_of(node)
    for part in filter(None, (arguments["weight"], arguments["bias"])):
        value = constant_value(module, part)
        if (
            value is None
            or len(readers_of(outermost(module, part))) > 1
            or storage_key(value) in shared
            or part is arguments["input"]
        ):
            return None
    weight, bias = constant_value(module, arguments["weight"]), constant_value(module, arguments["bias"])
    transposed = arguments.get("transposed", operator_name(node) in affine.TRANSPOSED_CONVOLUTIONS)
    layer = None if weight is None else Layer(weight, bias, transposed, arguments.get("groups", 1))
    return layer if layer and layer.is_foldable else None


def _only_reader(node: fx.Node) -> fx.Node | None:
    readers = [user for user in node.users if user.target is not torch.ops.aten.sym_size.int]
    return readers[0] if len(readers) == 1 and readers[0].meta.get("function") == node.meta.get("function") else None


def _batch_norm(module: fx.GraphModule, node: fx.Node, norm: fx.Node, layer: Layer) -> Affine | None:
    arguments = arguments_of(norm)
    if operator_name(norm) not in BATCH_NORMS or arguments["input"] is not node or arguments.get("training"):
        return None
    if any(is_getitem(user) and user.args[1] != 0 and user.users for user in norm.users):
        return None
    parts = [arguments[name] for name in ("running_mean", "running_var", "weight", "bias")]
    mean, variance, weight, bias = values = [constant_value(module, part) for part in parts]
    if any(value is None and part is not None for value, part in zip(values, parts, strict=True)):
        return None
    if node.meta["val"].dim() != layer.batched_rank:
        return None
    return affine.batch_norm_affine(layer, mean, variance, weight, bias, arguments["eps"])


def _arithmetic(module: fx.GraphModule, node: fx.Node, follower: fx.Node, layer: Layer) -> Affine | None:
    operation = operator_name(follower).removeprefix("aten::").removesuffix("_")
    arguments = arguments_of(follower)
    if operation not in affine.ARITHMETIC or arguments.get("rounding_mode") or "out" in arguments:
        return None
    other, alpha = arguments["other"], arguments.get("alpha", 1)
    if other is node and operation in ("add", "mul") and alpha == 1:
        other = arguments["self"]
    elif arguments["self"] is not node:
        return None
    operand: Any = constant_value(module, other) if isinstance(other, fx.Node) else other
    if operand is None or isinstance(alpha, fx.Node):
        return None
    return affine.arithmetic_affine(layer, operation, operand, alpha, node.meta["val"].dim())


def _set_layer(module: fx.GraphModule, node: fx.Node, layer: Layer) -> None:
    arguments = arguments_of(node)
    store(module, str(outermost(module, arguments["weight"]).target), layer.weight)
    weight = weight_of(module, arguments["weight"])
    assert weight is not None and layer.bias is not None
    if arguments["bias"] is not None:
        store(module, str(outermost(module, arguments["bias"]).target), layer.bias)
        return
    name = join(weight.name.rpartition(".")[0], "bias")
    set_argument(node, "bias", add_constant_for(node, module, name, layer.bias, named=True))
