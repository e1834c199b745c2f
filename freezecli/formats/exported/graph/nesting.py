"""Follow values into and out of the bodies of branches and loops, which are handed all that they read as operands."""

from collections.abc import Iterator

from torch import fx

from freezecli.formats.exported import _torch
from freezecli.formats.exported.graph.nodes import bodies_of, nodes_in

# Where each has the operands that stay the same in every turn. Its bodies take those last.
OPERANDS_AT = {_torch.COND: 3, _torch.WHILE_LOOP: 3, _torch.SCAN: 3, _torch.MAP: 2}


def in_running_order(graph: fx.Graph) -> Iterator[fx.Node]:
    """Every node, with those of a body before the call that runs it."""
    for node in list(graph.nodes):
        for body in bodies_of(node) if node.target in OPERANDS_AT else ():
            yield from in_running_order(body.graph)
        yield node


def callers_in(graph: fx.Graph) -> dict[fx.Graph, fx.Node]:
    """For each body, at any depth, the call that runs it. Outer bodies come first."""
    callers: dict[fx.Graph, fx.Node] = {}
    for call in (node for kind in OPERANDS_AT for node in graph.find_nodes(op="call_function", target=kind)):
        for body in bodies_of(call):
            callers |= {body.graph: call} | callers_in(body.graph)
    return callers


def _operands(call: fx.Node) -> list[fx.Node]:
    return list(call.args[OPERANDS_AT[call.target]])  # type: ignore[arg-type,index]


def _placeholders(call: fx.Node, body: fx.Graph) -> list[fx.Node]:
    """Those of a body's inputs that stand for the call's operands."""
    placeholders = list(body.find_nodes(op="placeholder"))
    return placeholders[len(placeholders) - len(_operands(call)) :]


def outermost(root: fx.GraphModule, node: fx.Node) -> fx.Node:
    """The value that an input of a body stands for. Any other node stands for itself."""
    if node.op != "placeholder" or node.graph is root.graph or (call := callers_in(root.graph).get(node.graph)) is None:
        return node
    operand = dict(zip(_placeholders(call, node.graph), _operands(call), strict=True)).get(node)
    return outermost(root, operand) if isinstance(operand, fx.Node) else node


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that use a value, inside the bodies that it is handed to."""
    readers = []
    for user in node.users:
        handed = _operands(user).count(node) if user.target in OPERANDS_AT else 0
        if not handed or nodes_in(user.args).count(node) > handed:
            readers.append(user)
        for body in bodies_of(user) if handed else ():
            pairs = zip(_placeholders(user, body.graph), _operands(user), strict=True)
            readers += [reader for inner, outer in pairs if outer is node for reader in readers_of(inner)]
    return readers


def place_in_root(root: fx.GraphModule, node: fx.Node) -> fx.Node:
    """The node of the main graph during which this one runs."""
    while node.graph is not root.graph:
        node = callers_in(root.graph)[node.graph]
    return node


def handed_to(root: fx.GraphModule, graph: fx.Graph, value: fx.Node) -> fx.Node:
    """A value of the main graph as a body sees it, with further operands where that takes them."""
    if graph is root.graph:
        return value
    call = callers_in(root.graph)[graph]
    outer = handed_to(root, call.graph, value)
    if outer not in _operands(call):
        for body in bodies_of(call):
            with body.graph.inserting_before(next(node for node in body.graph.nodes if node.op != "placeholder")):
                placeholder = body.graph.placeholder("operand")
            placeholder.target, placeholder.meta["val"] = placeholder.name, value.meta["val"]
        _set_operands(call, [*_operands(call), outer])
    return _placeholders(call, graph)[_operands(call).index(outer)]


def drop_unread_operands(call: fx.Node) -> None:
    columns = list(zip(_operands(call), *(_placeholders(call, body.graph) for body in bodies_of(call)), strict=True))
    kept = [operand for operand, *placeholders in columns if any(each.users for each in placeholders)]
    if len(kept) == len(columns):
        return
    for _, *placeholders in columns:
        for each in [] if any(each.users for each in placeholders) else placeholders:
            each.graph.erase_node(each)
    _set_operands(call, kept)


def _set_operands(call: fx.Node, operands: list[fx.Node]) -> None:
    position = OPERANDS_AT[call.target]  # type: ignore[index]
    call.update_arg(position, tuple(operands) if isinstance(call.args[position], tuple) else operands)


def compile_bodies(root: fx.GraphModule) -> None:
    """A body runs as Python code, which does not follow its graph by itself."""
    for graph in callers_in(root.graph):
        graph.owning_module.recompile()  # type: ignore[union-attr]
