"""Which dtypes and ranks in a program are as recorded on every input that it accepts.

An ONNX file has both in its signature. A .pt2 checks neither: it compares the sizes of the axes that it knows of, and
runs its operators on whatever it is given. A pass that relies on either asks here, and has the file check it.
"""

from collections.abc import Iterable

import torch
from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nesting import callers_in, in_running_order, outermost
from freezecli.formats.exported.graph.nodes import (
    STAYS_IN_TORCH,
    all_calls,
    arguments_of,
    insert_call,
    is_scalar,
    operator_name,
)
from freezecli.passes import affine


def _aten(*names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names)


CASTS = _aten("to", "type_as")
# Their result's dtype is that of their first operand, whatever the others have.
LOOK_UPS = _aten("embedding", "index", "index_select", "gather", "masked_fill", "index_put")
# They reject operands of different dtypes.
PRODUCTS = affine.LAYERS | _aten("matmul", "mm", "bmm", "addmm")
OF_ONE_DTYPE = _aten(
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "argmax", "argmin", "argsort", "nonzero"),
    *("logical_and", "logical_or", "logical_xor", "logical_not", "sym_size", "sym_numel"),
)
OF_ONE_RANK = _aten(
    *("view", "reshape", "_unsafe_view", "expand", "permute", "repeat", "mm", "bmm", "addmm"),
    *("convolution", "_convolution", "new_zeros", "new_ones", "new_full"),
)


def is_idle_cast(node: fx.Node) -> bool:
    """Whether it returns its argument itself, for the recorded dtype."""
    if operator_name(node) not in CASTS:
        return False
    arguments = arguments_of(node)
    if arguments.get("copy") or arguments.get("memory_format") not in (None, torch.preserve_format):
        return False
    before = arguments["self"].meta["val"]
    after = node.meta["val"]
    return bool(before.dtype == after.dtype and before.device == after.device)


class Dtypes:
    """Knows the values whose dtype no input can change, be it thanks to a check."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._can_vary: set[fx.Node] = set()
        # The checks of a dtype that cannot fail.
        self.idle_checks: list[fx.Node] = []
        for node in in_running_order(module.graph):
            if node.target is _torch.ASSERT_METADATA:
                self._note_check(node)
            elif module.meta.get(STAYS_IN_TORCH) and self._follows_an_input(node):
                self._can_vary.add(node)

    def is_certain(self, value: fx.Node) -> bool:
        return value not in self._can_vary

    def require(self, value: fx.Node, reader: fx.Node) -> None:
        """Have the file check the value's dtype before this reader runs, unless it is certain."""
        if self.is_certain(value):
            return
        with reader.graph.inserting_before(reader):
            insert_call(reader, _torch.ASSERT_METADATA, (value, None, None, value.meta["val"].dtype), None)
        self._can_vary.remove(value)

    def _note_check(self, check: fx.Node) -> None:
        arguments = arguments_of(check)
        value = arguments["a"]
        if arguments["dtype"] is not None and not self.is_certain(value):
            self._can_vary.remove(value)
        elif arguments["size"] is None and arguments["stride"] is None:
            self.idle_checks.append(check)

    def _follows_an_input(self, node: fx.Node) -> bool:
        if node.op == "placeholder":
            outer = outermost(self._module, node)
            return not is_scalar(node) and (outer is node or not self.is_certain(outer))
        name = operator_name(node)
        if node.op != "call_function" or name in OF_ONE_DTYPE or arguments_of(node).get("dtype") is not None:
            return False
        operands = node.all_input_nodes
        if name in PRODUCTS:
            return not any(self.is_certain(operand) for operand in operands if not is_scalar(operand))
        if name in LOOK_UPS:
            operands = operands[:1]
        elif name == "aten::type_as":
            operands = operands[-1:]
        return not all(map(self.is_certain, operands))


def drop_checks_before_casts(module: fx.GraphModule) -> None:
    """Remove the check that torch.export puts before each cast. The cast then stays, and takes any dtype."""
    for node in all_calls(module):
        if node.target is _torch.ASSERT_METADATA and "layout" in node.kwargs and operator_name(node.next) in CASTS:
            node.graph.erase_node(node)


def require_rank(module: fx.GraphModule, value: fx.Node) -> None:
    """Have the file check the rank of each input that could change this value's."""
    if not module.meta.get(STAYS_IN_TORCH):
        return
    behind = _inputs_behind_rank(module, value)
    for placeholder in module.graph.find_nodes(op="placeholder"):
        if placeholder in behind and not checks_of(placeholder, "size"):
            _assert_sizes(placeholder)


def checks_of(value: fx.Node, what: str) -> list[fx.Node]:
    """The calls that check a value's "size" or "dtype"."""
    checks = [user for user in value.users if user.target is _torch.ASSERT_METADATA]
    return [check for check in checks if arguments_of(check)[what] is not None]


def _inputs_behind_rank(module: fx.GraphModule, value: fx.Node) -> set[fx.Node]:
    found = set()
    # Each with whether it could have more axes than recorded. A convolution takes a batch, or one axis less.
    pending = [(value, True)]
    seen = set(pending)
    while pending:
        node, may_have_more = pending.pop()
        if node.op == "placeholder" and node.graph is module.graph:
            if may_have_more or not _last_axis_is_fixed(node):
                found.add(node)
            continue
        may_have_more = may_have_more and not _convolves_a_batch(node)
        steps = {(operand, may_have_more) for operand in _rank_operands(module, node) if not is_scalar(operand)}
        pending += steps - seen
        seen |= steps
    return found


def _rank_operands(module: fx.GraphModule, node: fx.Node) -> Iterable[fx.Node]:
    """The values on whose rank a node's may depend."""
    if node.op == "placeholder":
        outer = outermost(module, node)
        caller = callers_in(module.graph).get(node.graph)
        if outer is node and caller is not None:
            return caller.all_input_nodes
        return [outer]
    name = operator_name(node)
    arguments = arguments_of(node)
    if name == "aten::flatten" and arguments["start_dim"] >= 0 and arguments["end_dim"] == -1:
        return []
    if name in OF_ONE_RANK and node.target is not torch.ops.aten.view.dtype:
        return []
    return node.all_input_nodes


def _convolves_a_batch(node: fx.Node) -> bool:
    if operator_name(node) not in affine.CONVOLUTIONS | affine.TRANSPOSED_CONVOLUTIONS:
        return False
    return bool(node.meta["val"].dim() == arguments_of(node)["weight"].meta["val"].dim())


def _last_axis_is_fixed(placeholder: fx.Node) -> bool:
    """Then torch reads that axis to check it, which fails for an input with fewer."""
    shape = placeholder.meta["val"].shape
    return not shape or isinstance(_torch.expression_of(shape[-1]), int)


def _assert_sizes(placeholder: fx.Node) -> None:
    """torch has no check of the rank alone, so this one compares the input with its own free sizes."""
    graph = placeholder.graph
    sizes: list[int | fx.Node] = []
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for axis, size in enumerate(placeholder.meta["val"].shape):
            if isinstance(_torch.expression_of(size), int):
                sizes.append(int(size))
            else:
                sizes.append(insert_call(placeholder, torch.ops.aten.sym_size.int, (placeholder, axis), size))
        insert_call(placeholder, _torch.ASSERT_METADATA, (placeholder, sizes), None)
