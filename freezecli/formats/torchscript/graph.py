"""Questions about TorchScript graphs, and small edits."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from freezecli.base._torch import Schema
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Block, Graph, Node, Type, Value

# Operators that look at a tensor's shape or type but not at its values.
SHAPE_READERS = {"aten::dim", "aten::size", "aten::numel", "aten::len", "prim::dtype", "prim::device"}
MUTABLE_KINDS = {"TensorType", "ListType", "DictType", "ClassType", "InterfaceType", "AnyType", "FutureType"}
BLOCK_COUNTS = {"prim::If": 2, "prim::Loop": 1, "prim::RaiseException": 0, "prim::unchecked_cast": 0}
FORMALITIES = {"prim::Constant", "prim::GetAttr", "prim::ListConstruct", "prim::TupleConstruct"}


class Unknown:
    """The value of an argument that is not a constant."""


# torch's iterators end with a C++ exception, which costs many times more than all else that is done with a node.
def inputs_of(node: Node) -> list[Value]:
    return [node.inputsAt(index) for index in range(node.inputsSize())]


def outputs_of(node: Node) -> list[Value]:
    return [node.outputsAt(index) for index in range(node.outputsSize())]


def blocks_of(node: Node) -> list[Block]:
    kind = node.kind()
    if kind in FORMALITIES or kind.startswith("aten::"):
        return []
    return list(itertools.islice(node.blocks(), BLOCK_COUNTS.get(kind)))


def walk(block: Graph | Block) -> Iterator[Node]:
    """Every node in order, each before those in its blocks. The node just yielded may be destroyed if it has none."""
    for node in list(block.nodes()):
        blocks = blocks_of(node)
        yield node
        for inner in blocks:
            yield from walk(inner)


def blocks_in(graph: Graph) -> list[Block]:
    """The graph's own block, and those nested in it at any depth."""
    return [graph.block(), *(block for node in walk(graph) for block in blocks_of(node))]


def schema_of(node: Node) -> Schema | None:
    return _torch.parse_schema(node.schema())


def inputs_by_name(node: Node) -> dict[str, Value]:
    schema = schema_of(node)
    return {each.name: value for each, value in zip(schema.arguments, inputs_of(node), strict=False)} if schema else {}


def constant_of(value: Value) -> Any:
    """A constant's Python value, or Unknown."""
    if value.type().kind() == "NoneType":
        return None
    if value.node().kind() != "prim::Constant" or holds(value.type(), {"ClassType", "EnumType", "FunctionType"}):
        return Unknown
    return value.toIValue()


def constants_by_name(node: Node) -> dict[str, Any]:
    return {name: constant_of(value) for name, value in inputs_by_name(node).items()}


def holds(script_type: Type, kinds: set[str]) -> bool:
    """Whether a type is of one of these kinds, or contains one."""
    return script_type.kind() in kinds or any(holds(part, kinds) for part in script_type.containedTypes())


def is_mutable(script_type: Type) -> bool:
    return holds(script_type, MUTABLE_KINDS)


def always_raises(block: Block) -> bool:
    return any(
        node.kind() == "prim::RaiseException"
        or (node.kind() == "prim::If" and all(map(always_raises, blocks_of(node))))
        for node in block.nodes()
    )


def raised_message(raising: Node) -> str:
    """The words that a `raise` or `assert` gives its exception, with `{}` for what is filled in."""
    return " ".join(_words_of(raising.inputsAt(0)).removeprefix("AssertionError:").split())


def _words_of(text: Value) -> str:
    node = text.node()
    if node.kind() == "aten::format":
        return _words_of(node.inputsAt(0))
    if node.kind() == "aten::add":
        return "".join(map(_words_of, inputs_of(node)))
    constant = constant_of(text)
    if isinstance(constant, str):
        return constant
    return "{}"


def add_node(graph: Graph, kind: str, inputs: Sequence[Value], output: Type, name: str | None = None) -> Value:
    """Insert a node at the graph's insertion point, and return its output."""
    node = graph.create(kind, list(inputs), 1)
    if name is not None:
        node.s_("name", name)
    return graph.insertNode(node).output().setType(output)


def add_assignment(graph: Graph, owner: Value, name: str, value: Value) -> None:
    graph.insertNode(graph.create("prim::SetAttr", [owner, value], 0).s_("name", name))


def add_tuple(graph: Graph, parts: Sequence[Value]) -> Value:
    return add_node(graph, "prim::TupleConstruct", parts, _torch.tuple_type([part.type() for part in parts]))


def graph_taking(types: Sequence[Type]) -> tuple[Graph, list[Value]]:
    graph = _torch.new_graph()
    return graph, [graph.addInput().setType(script_type) for script_type in types]


def as_function(node: Node) -> Callable[..., list[Any]]:
    """One node as a Python function, with TorchScript's own meaning."""
    graph, inputs = graph_taking([value.type() for value in inputs_of(node)])
    remaining = iter(inputs)
    clone = graph.insertNode(graph.createClone(node, lambda _: next(remaining)))
    graph.registerOutput(add_tuple(graph, outputs_of(clone)))
    function = _torch.as_callable(graph)
    return lambda *arguments: list(function(*arguments))


def anchor_of(node: Node) -> Node:
    """The node that knows where this one stands in the code.

    A saved branch points at its last statement but its test at the `if`, and an assignment points nowhere.
    """
    if node.kind() not in ("prim::If", "prim::SetAttr"):
        return node
    operand = inputs_of(node)[-1].node()
    return operand if operand.kind().startswith(("aten::", "prim::GetAttr")) else node


def module_path(node: Node) -> str:
    """The module that an inlined node came from."""
    names = re.findall(r"(?:^|\.)([^.]+?)\(\w+\)", node.getModuleHierarchy())
    return ".".join(name for name in names if name not in ("UNKNOWN_INSTANCE", "SELF"))


def code_position(node: Node) -> tuple[str, int]:
    """The file and line in the archive's code."""
    found = re.findall(r'File "(code/[^"]+)", line (\d+)', str(node.sourceRange()))
    return (found[-1][0], int(found[-1][1])) if found else ("", 0)


def source_line(node: Node) -> str:
    """The line of TorchScript, as its author wrote it if the file still knows."""
    lines = re.findall(r"^(.*)\n\s*~+\.* ?<--- HERE", str(anchor_of(node).sourceRange()), re.MULTILINE)
    if lines:
        return str(lines[0].strip())
    return f"self.{node.s('name')} = ..." if node.kind() == "prim::SetAttr" else node.kind()


def is_torch_code(node: Node) -> bool:
    return code_position(node)[0].startswith("code/__torch__/torch/")


def plain_class_name(qualified: str) -> str:
    """`pkg.Block` for `__torch__.pkg.___torch_mangle_3.Block`. TorchScript leaves `__main__` out."""
    name = re.sub(r"___torch_mangle_\d+\.", "", qualified.removeprefix("__torch__."))
    return name if "." in name else f"__main__.{name}"
