"""Tell a cache from state. An attribute is a cache if filling it changes nothing that a later call computes."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.aliasing import written_by
from freezecli.formats.exported.graph.nodes import fetch, is_random, operator_name
from freezecli.formats.torchscript.lift import values
from freezecli.formats.torchscript.lift.builder import LARGEST_KNOWN, Builder
from freezecli.formats.torchscript.lift.values import fake_of, is_tensor
from freezecli.passes.memory import view_key

IDLE_IF_SHARED = {"aten::to", "aten::type_as", "aten::detach", "aten::alias", "aten::contiguous"}


def origin(value: Any) -> Any:
    """The tensor itself, behind casts and the like that hand it back as it is."""
    while isinstance(value, fx.Node) and operator_name(value) in IDLE_IF_SHARED:
        if _torch.fake_storage(fake_of(value)) != _torch.fake_storage(fake_of(value.args[0])):
            break
        value = value.args[0]
    return value


def are_caches(builder: Builder, result: Any, read: Callable[[], Any], call_again: Callable[[], Any]) -> bool:
    """After a first call that gave `result` and changed the attributes that `read` gives. It records a second."""
    first_calls, stored = builder.root.calls(), read()
    sources = _behind([leaf for _, leaf in values.leaves(stored) if isinstance(leaf, fx.Node)])
    if any(node.op == "placeholder" or is_random(node) for node in sources):
        return False
    written, builder.root.written = builder.root.written, set()
    later_result = call_again()
    weights = [node for node in sources if node.op == "get_attr"]
    if any(map(builder.root.writes_to, sources)) or any(
        _torch.fake_storage(fake_of(each)) in written for each in weights
    ):
        return False
    numbers = _Numbering(builder.root.module)
    first, later = first_calls, builder.root.calls()[len(first_calls) :]
    effects = [
        {numbers.of(node) for node in calls if written_by(node) and node not in sources} for calls in (first, later)
    ]
    return effects[0] == effects[1] and numbers.of([result, stored]) == numbers.of([later_result, read()])


def _behind(nodes: list[fx.Node]) -> set[fx.Node]:
    """The nodes and all that they are computed from, with whatever writes to one of those."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            is_view = [
                user for user in node.users if is_tensor(user) and is_tensor(node) and _shares_memory(user, node)
            ]
            pending += [*node.all_input_nodes, *is_view]
    return found


def _shares_memory(first: fx.Node, second: fx.Node) -> bool:
    return _torch.fake_storage(fake_of(first)) == _torch.fake_storage(fake_of(second))


class _Numbering:
    """Gives one number to nodes that compute the same from the same values."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._numbers: dict[fx.Node, int] = {}
        self._by_key: dict[Hashable, int] = {}
        self._add(module, is_body=False)

    def of(self, value: Any) -> str:
        return repr(
            values.map_leaves(value, lambda _, leaf: [self._numbers[leaf]] if isinstance(leaf, fx.Node) else leaf)
        )

    def _add(self, module: fx.GraphModule, *, is_body: bool) -> None:
        for position, node in enumerate(module.graph.nodes):
            if origin(node) is not node:
                self._numbers[node] = self._numbers[origin(node)]
                continue
            key: Hashable = (node.target, self.of([node.args, node.kwargs]))
            if node.op == "placeholder":
                key = is_body, position
            elif node.op == "get_attr":
                key = self._attribute_key(fetch(module, node.target))
            self._numbers[node] = self._by_key.setdefault(key, len(self._by_key))

    def _attribute_key(self, value: Any) -> Hashable:
        if not isinstance(value, fx.GraphModule):
            is_literal = value.numel() <= LARGEST_KNOWN
            return (value.dtype, value.shape, repr(value.tolist())) if is_literal else view_key(value)
        self._add(value, is_body=True)
        return tuple(self._numbers[node] for node in value.graph.nodes)
