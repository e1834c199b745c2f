"""--keep-output for a TorchScript method: leave it only some of its results."""

from collections.abc import Callable, Sequence

from freezecli.base.errors import UnsupportedError
from freezecli.core.results import choose_results
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Graph, Value
from freezecli.formats.torchscript.freeze.evaluation import remove_dead_nodes
from freezecli.formats.torchscript.freeze.methods import Method

HINT = "Write it with `convert` or `export-onnx`."


def keep_outputs(method: Method, patterns: Sequence[str]) -> None:
    graph = method.graph
    [result] = graph.outputs()
    names: list[str] = []

    def note(name: str) -> bool:
        names.append(name)
        return True

    _only(graph, result, "", note)
    remove_dead_nodes(method)  # that walk was only for the names
    chosen = choose_results(names, patterns)
    if chosen != names:
        reduced = _only(graph, result, "", chosen.__contains__)
        assert reduced is not None
        graph.return_node().replaceInput(0, reduced)
    remove_dead_nodes(method)


def _only(graph: Graph, value: Value, name: str, is_kept: Callable[[str], bool]) -> Value | None:
    """None if nothing of the value is kept. The names are those of `named_leaves`."""
    kind = value.type().kind()
    if kind == "TupleType":
        return _of_tuple(graph, value, name, is_kept)
    if kind == "DictType":
        return _of_dictionary(graph, value, name, is_kept)
    if kind == "ListType" and not name:
        raise UnsupportedError("--keep-output: a TorchScript list cannot do without some of its tensors", HINT)
    return value if is_kept(name or "output") else None


def _of_tuple(graph: Graph, value: Value, name: str, is_kept: Callable[[str], bool]) -> Value | None:
    if not value.type().annotation_str.startswith("Tuple["):
        raise UnsupportedError("--keep-output: a TorchScript named tuple cannot do without some of its fields", HINT)
    kept = []
    for index, part in enumerate(_parts_of(graph, value)):
        kept.append(_only(graph, part, f"{name or 'output'}_{index}", is_kept))
    # None holds the place of a result that is gone.
    return graphs.add_tuple(graph, [graph.insertConstant(None) if part is None else part for part in kept])


def _parts_of(graph: Graph, value: Value) -> list[Value]:
    if value.node().kind() == "prim::TupleConstruct":
        return graphs.inputs_of(value.node())
    parts = []
    for index, element in enumerate(value.type().elements()):  # type: ignore[attr-defined]
        parts.append(graphs.add_node(graph, "prim::TupleIndex", [value, graph.insertConstant(index)], element))
    return parts


def _of_dictionary(graph: Graph, value: Value, name: str, is_kept: Callable[[str], bool]) -> Value | None:
    entries = graphs.inputs_of(value.node())
    keys = entries[::2]
    is_literal = value.node().kind() == "prim::DictConstruct" and len(value.uses()) == 1
    if not is_literal or any(key.node().kind() != "prim::Constant" for key in keys):
        raise UnsupportedError("--keep-output: the keys of this TorchScript dictionary show only when it runs", HINT)
    kept = []
    for key, part in zip(keys, entries[1::2], strict=True):
        if is_kept(f"{name}.{key.toIValue()}" if name else str(key.toIValue())):
            kept += [key, part]
    if not kept:
        return None
    return graphs.add_node(graph, "prim::DictConstruct", kept, value.type())
