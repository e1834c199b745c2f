"""Print a program with chosen module calls cut out as submodules, and its branch and loop bodies nested below."""

import itertools
import operator
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from freezecli.base.names import listing, unused
from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import ModuleCall, fetch, is_scalar, operator_name, scope_of

Within = Callable[[Sequence[ModuleCall]], tuple[ModuleCall, ...]]


def outlined_code(module: fx.GraphModule, within: Within) -> str:
    """`within` keeps, of the calls that a node lies in, those to cut out."""
    return f"class Model:\n{textwrap.indent(_Outliner(module, within).whole(depth=0), '    ')}"


class _Outliner:
    def __init__(self, module: fx.GraphModule, within: Within) -> None:
        self._module = module
        self._within = within

    def whole(self, depth: int) -> str:
        graph = self._module.graph
        nodes = [node for node in graph.nodes if node.op == "call_function" and node.target not in _torch.ASSERTIONS]
        needed = set(graph.output_node().all_input_nodes)
        for node in reversed(nodes):
            if node in needed or not is_scalar(node):
                needed.update([node, *node.all_input_nodes])
        inputs = {node: node.name for node in graph.find_nodes(op="placeholder")}
        return self._code([node for node in nodes if node in needed], inputs, graph.output_node().args[0], depth)

    def _code(
        self, nodes: list[fx.Node], inputs: dict[fx.Node, str], results: Any, depth: int, prefix: str = ""
    ) -> str:
        """A `forward` for these nodes, then a class for each distinct submodule and body that it calls."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(name) for node, name in inputs.items()}
        nested: dict[str, tuple[str, list[str]]] = {}

        def class_for(code: str, name: str, user: str) -> None:
            users = nested.setdefault(code, (unused(name, [taken for taken, _ in nested.values()]), []))[1]
            users.extend({user} - {name, *users})

        def copy_of(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.create_node("get_attr", node.target)
                if isinstance(body := fetch(self._module, node.target), fx.GraphModule):
                    class_for(_Outliner(body, self._within).whole(depth), str(node.target), str(node.target))
            return copies[node]

        for call, group in itertools.groupby(nodes, key=lambda node: self._within(scope_of(node))[depth : depth + 1]):
            members = list(group)
            if not call:
                for node in members:
                    args: Any = fx.node.map_arg((node.args, node.kwargs), copy_of)
                    copies[node] = graph.create_node("call_function", node.target, args[0], args[1], _short_name(node))
                continue
            reads, leaving = self._border(members, call[0], set(nodes))
            path = call[0].path.removeprefix(prefix)
            code = self._code(members, reads, tuple(leaving), depth + 1, call[0].path + ".")
            class_for(code, call[0].cls.rpartition(".")[2], path)
            node = graph.create_node("call_module", path, tuple(map(copy_of, reads)))
            copies |= {each: graph.call_function(operator.getitem, (node, index)) for index, each in enumerate(leaving)}
        graph.output(fx.node.map_arg(results, copy_of))
        forward = re.sub(r";  \w[\w =]* = None", "", graph.python_code("self").src.strip())
        classes = [
            f"class {name}:{f'  # {listing(users, 3)}' if users else ''}\n{textwrap.indent(code, '    ')}"
            for code, (name, users) in nested.items()
        ]
        return "\n\n".join([forward, *classes])

    def _border(
        self, members: list[fx.Node], call: ModuleCall, shown: set[fx.Node]
    ) -> tuple[dict[fx.Node, str], list[fx.Node]]:
        """What a call reads, activations before weights, each with a name; and what it returns."""
        inside = set(members)
        outside = dict.fromkeys(each for node in members for each in node.all_input_nodes if each not in inside)
        reads = {node: "value" for node in outside if node.op != "get_attr"}
        for node in outside:
            if node.op == "get_attr" and not isinstance(fetch(self._module, node.target), fx.GraphModule):
                reads[node] = str(node.target).removeprefix(call.path + ".")
        names = [re.sub(r"\W", "_", name) for name in reads.values()]
        for index, name in enumerate(names):
            names[index] = unused(f"_{name}" if name[0].isdigit() else name, names[:index])
        leaving = [node for node in members if any(user not in inside and _is_real(user, shown) for user in node.users)]
        return dict(zip(reads, names, strict=True)), leaving


def _short_name(node: fx.Node) -> str:
    return operator_name(node).rpartition("::")[2]


def _is_real(user: fx.Node, shown: set[fx.Node]) -> bool:
    return user in shown or not (is_scalar(user) or user.target in _torch.ASSERTIONS)
