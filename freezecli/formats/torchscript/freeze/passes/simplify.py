"""Remove what does nothing, or has a result that nothing reads."""

from collections.abc import Callable, Sequence

from freezecli.formats.torchscript._torch import Node
from freezecli.formats.torchscript.freeze.effects import Effects
from freezecli.formats.torchscript.freeze.evaluation import remove_dead_nodes
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import FORMALITIES, constants_by_name, walk
from freezecli.passes.effects import DROPOUTS, is_idle_dropout


def remove_dropout(methods: Sequence[Method]) -> int:
    """`dropout(x, p, train=False)` -> `x`. Dropout with train=True stays: the model is random on purpose."""
    return _bypass(methods, _is_idle_dropout)


def _is_idle_dropout(node: Node) -> bool:
    return node.kind() in DROPOUTS and is_idle_dropout(node.kind(), constants_by_name(node))


def remove_no_ops(methods: Sequence[Method]) -> int:
    """`alias(x)` -> `x`, and `Int(NumToTensor(n))` -> `n`: tracing records such trips of a size through a tensor."""
    removed = _bypass(methods, lambda node: node.kind() == "aten::alias")
    effects = Effects(methods)
    for method in methods:
        for node in method.graph.findAllNodes("aten::Int"):
            wrapper = node.input().node()
            is_round_trip = wrapper.kind() == "prim::NumToTensor" and wrapper.input().type().kind() == "IntType"
            if is_round_trip and not effects.is_written(method, node.input()):
                node.output().replaceAllUsesWith(wrapper.input())
                node.destroy()
                removed += 1
    return removed


def _bypass(methods: Sequence[Method], is_idle: Callable[[Node], bool]) -> int:
    idle = [node for method in methods for node in walk(method.graph) if is_idle(node)]
    for node in idle:
        node.output().replaceAllUsesWith(node.inputsAt(0))
        node.destroy()
    return len(idle)


def remove_dead_code(methods: Sequence[Method]) -> int:
    """`y = relu(x); return x` -> `return x`."""
    before = _size(methods)
    for method in methods:
        remove_dead_nodes(method)
    return before - _size(methods)


def _size(methods: Sequence[Method]) -> int:
    return sum(node.kind() not in FORMALITIES for method in methods for node in walk(method.graph))
