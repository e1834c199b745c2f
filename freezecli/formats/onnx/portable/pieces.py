"""Cut a piece out of a flat graph, as a model of its own."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from freezecli.formats.onnx.copying import with_nested
from freezecli.formats.onnx.passes.reading import Array
from freezecli.formats.onnx.translating.model import IR_VERSION


def reads(node: ir.Node) -> list[ir.Value]:
    """The values of its own graph that a node reads, also from inside its bodies."""
    operands = [value for inner in with_nested([node]) for value in inner.inputs if value is not None]
    return [value for value in dict.fromkeys(operands) if value.graph is node.graph]


def producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in reads(node) if (producer := value.producer()) is not None]


def with_ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    found = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += producers(node)
    return found


def results_of(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.outputs if value.uses() or value.is_graph_output()]


def is_tensor(value: ir.Value) -> bool:
    return value.type is None or isinstance(value.type, ir.TensorType)


def inputs_of(nodes: Collection[ir.Node]) -> list[ir.Value]:
    """What these nodes read that is neither a weight nor computed by one of them."""
    values = {value for node in nodes for value in reads(node)}
    outer = [value for value in values if value.producer() not in nodes and not value.is_initializer()]
    return sorted(outer, key=lambda value: str(value.name))


def cut_out(
    model: ir.Model, nodes: Collection[ir.Node], outputs: Sequence[ir.Value], arrays: Mapping[str, Array]
) -> ir.Model:
    """`arrays` has the values of the piece's inputs, by name. Weights are shared with `model`."""
    inputs = inputs_of(nodes)
    ordered = [node for node in model.graph if node in nodes]
    weights = [value for node in ordered for value in reads(node) if value.is_initializer()]
    view = ir.GraphView(
        inputs,
        outputs,
        nodes=ordered,
        initializers=list(dict.fromkeys(weights)),
        opset_imports=dict(model.opset_imports),
        name="piece",
    )
    graph = view.clone()
    labels: dict[str, str] = {}
    for original, value in zip(inputs, graph.inputs, strict=True):
        if not original.is_graph_input():
            _describe(value, arrays[str(value.name)], labels)
    if labels:  # the sizes that are noted further on are in terms of names that are gone
        for value in [value for node in graph for value in node.outputs if value.shape is not None]:
            value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape or ()])
    return ir.Model(graph, ir_version=IR_VERSION, producer_name="freezecli")


def _describe(value: ir.Value, array: Array, labels: dict[str, str]) -> None:
    """An input's free sizes must be plain names, where an inner value may have formulas."""
    sizes: list[int | str] = list(array.shape)
    for axis, size in enumerate(value.shape or ()):
        if isinstance(size, int):
            continue
        text = size.value or f"{value.name} {axis}"
        sizes[axis] = text if text.isidentifier() else labels.setdefault(text, f"size_{len(labels)}")
    value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
    value.shape = ir.Shape(sizes)
