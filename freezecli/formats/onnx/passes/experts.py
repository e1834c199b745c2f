"""A mixture's experts, in onnxruntime's `MoE`.

    Loop(down, SiLU(gate) * up), with gate, up = Split(Loop(gate_up, rows))    ->    MoE(rows, one_hot(owners), ...)

1. Each loop is the form of a grouped product: it multiplies each row with the matrix of the expert that owns it.
2. The routing stays as it is, and the operator is told one expert for each row. So any router will do.
3. The installed onnxruntime answers a small case rightly. Older ones lack the operator on a CPU, or read it otherwise.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy
import onnx_ir as ir
from onnx_ir.passes import common

from freezecli.formats.onnx.copying import with_nested
from freezecli.formats.onnx.passes import patterns
from freezecli.formats.onnx.passes.editing import RUNTIME_DOMAIN, Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import (
    Array,
    fixed_tensor,
    literal,
    made_beside,
    made_by,
    only_reader,
    operand,
    other_operand,
    region,
)
from freezecli.formats.onnx.running import sessions

FLOAT = ir.DataType.FLOAT
SETTINGS: dict[str, int | float | str] = {
    "k": 1,
    "normalize_routing_weights": 1,
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
}
# The score of a row's own expert. After a softmax, the others' are nothing beside it.
CERTAIN = 100.0
TRIAL_EXPERTS = 3
TRIAL_WIDTH = 64


@dataclass(frozen=True)
class GroupedProduct:
    loop: ir.Node
    # In the loop's body: it takes one expert's matrix from a stack of [experts, inputs, outputs].
    lookup: ir.Node
    rows: ir.Value
    # Each row's expert. A row that has none has the number of experts, and gives zeros.
    owners: ir.Value

    @property
    def stack(self) -> ir.Value:
        return operand(self.lookup)


@dataclass(frozen=True)
class Mixture:
    gate_up: GroupedProduct
    down: GroupedProduct


def fuse_experts(model: ir.Model) -> int:
    if not patterns.may_use_runtime(model):
        return 0
    fused = rewrite(model, {"Loop": [_as_one_operator]}.get)
    if fused:
        remove_unread_loops(model)
    return fused


def remove_unread_loops(model: ir.Model) -> None:
    """The library's pass removes such a loop, but its body goes on counting as a reader of the weights."""
    for node in reversed(list(model.graph)):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in list(with_nested([node])):
                for position in range(len(inner.inputs)):
                    inner.replace_input_with(position, None)
            model.graph.remove(node)
    common.RemoveUnusedNodesPass()(model)


def _as_one_operator(loop: ir.Node) -> Change | None:
    mixture = mixture_ending_in(loop)
    if mixture is None or not _runs_floats_rightly():
        return None

    def change(edit: Edit) -> ir.Value:
        first = edit.weight(f"{mixture.gate_up.stack.name}_paired", _by_output(mixture.gate_up.stack, paired))
        second = edit.weight(f"{mixture.down.stack.name}_by_output", _by_output(mixture.down.stack, numpy.asarray))
        return replace_mixture(edit, mixture, "MoE", [first, None, second], {})

    return change


def _by_output(stack: ir.Value, arrange: Callable[[Array], Array]) -> ir.TensorProtocol:
    tensor = fixed_tensor(stack)
    assert tensor is not None
    experts, inputs, outputs = tensor.shape.numpy()
    shape = ir.Shape([experts, outputs, inputs])
    return ir.LazyTensor(lambda: ir.Tensor(arrange(tensor.numpy().transpose(0, 2, 1))), FLOAT, shape)


def paired(stack: Array) -> Array:
    """Of [experts, outputs, ...] with all gates first: each gate followed by its partner, as the operator has them."""
    halves = stack.reshape(len(stack), 2, stack.shape[1] // 2, -1)
    return halves.transpose(0, 2, 1, 3).reshape(stack.shape)


def replace_mixture(
    edit: Edit, mixture: Mixture, operator: str, weights: Sequence[ir.Value | None], settings: Mapping[str, int]
) -> ir.Value:
    """Returns what takes the place of the last loop's result."""
    stack = fixed_tensor(mixture.down.stack)
    assert stack is not None
    owners = edit.add("Unsqueeze", mixture.down.owners, [1], dtype=ir.DataType.INT64)
    is_own = edit.add("Equal", owners, range(stack.shape.numpy()[0]), dtype=ir.DataType.BOOL)
    one_hot = edit.add("Cast", is_own, to=FLOAT, dtype=FLOAT)
    inputs = [mixture.gate_up.rows, edit.add("Mul", one_hot, edit.number_like(one_hot, CERTAIN)), *weights]
    [result] = edit.add_node(f"{RUNTIME_DOMAIN}.{operator}", inputs, {**SETTINGS, **settings}).outputs
    has_owner = edit.add("ReduceSum", one_hot, [1])
    return edit.add("Mul", has_owner, result)


def grouped_product(loop: ir.Node | None) -> GroupedProduct | None:
    """The loop that `operators/layers.py` writes for one, with a constant float32 stack."""
    if loop is None or loop.op_type != "Loop" or len(loop.outputs) != 1:
        return None
    body = loop.attributes["body"].as_graph()
    scatter = made_by(body.outputs[-1], "ScatterND")
    product = scatter and made_by(scatter.inputs[2], "MatMul")
    if scatter is None or product is None or scatter.inputs[0] is not body.inputs[-1]:
        return None
    picking = made_by(product.inputs[0], "GatherND")
    lookup = _through(operand(product, 1), "Gather")
    test = _through(operand(scatter, 1), "Unsqueeze", "Reshape", "Transpose", "NonZero")
    test = test and made_by(test.inputs[0], "Equal")
    if picking is None or lookup is None or test is None:
        return None
    stack = fixed_tensor(lookup.inputs[0])
    if stack is None or stack.dtype is not FLOAT or len(stack.shape) != 3:
        return None
    found = GroupedProduct(loop, lookup, operand(picking), operand(test))
    return None if body in (found.rows.graph, found.owners.graph) else found


def _through(value: ir.Value, *operators: str) -> ir.Node | None:
    """The first of a chain of these operators that ends in the value."""
    first = None
    while node := made_by(value, *operators):
        first = node
        value = operand(node)
    return first


def mixture_ending_in(loop: ir.Node) -> Mixture | None:
    down = grouped_product(loop)
    gating = None if down is None else made_beside(loop, down.rows, "Mul")
    if down is None or gating is None or only_reader(down.rows, "GatherND") is None:
        return None
    for activated in (operand(gating), operand(gating, 1)):
        gate = _input_of_silu(loop, activated)
        split = made_beside(loop, gate, "Split")
        if split is None or list(split.outputs) != [gate, other_operand(gating, activated)] or not _halves(split):
            continue
        gate_up = grouped_product(only_reader(operand(split), "Split") and operand(split).producer())
        if gate_up and gate_up.owners is down.owners and region(gate_up.loop) == region(loop):
            mixture = Mixture(gate_up, down)
            return mixture if _keeps_width(mixture) else None
    return None


def _input_of_silu(beside: ir.Node, value: ir.Value) -> ir.Value | None:
    product = made_beside(beside, value, "Mul")
    for factor in product.inputs if product else ():
        sigmoid = made_by(factor, "Sigmoid")
        if product and factor and sigmoid and other_operand(product, factor) is sigmoid.inputs[0]:
            return sigmoid.inputs[0]
    return None


def _halves(split: ir.Node) -> bool:
    sizes = literal(split.inputs[1]) if len(split.inputs) > 1 else numpy.zeros(2)
    return split.attributes.get_int("axis") in (1, -1) and sizes is not None and bool(sizes[0] == sizes[1])


def _keeps_width(mixture: Mixture) -> bool:
    first = mixture.gate_up.stack.shape
    second = mixture.down.stack.shape
    return first is not None and second is not None and (first[0], first[1]) == (second[0], second[2])


@functools.cache
def _runs_floats_rightly() -> bool:
    chance = numpy.random.default_rng(0)
    gate_up = chance.standard_normal((TRIAL_EXPERTS, 2 * TRIAL_WIDTH, TRIAL_WIDTH), numpy.float32)
    down = chance.standard_normal((TRIAL_EXPERTS, TRIAL_WIDTH, TRIAL_WIDTH), numpy.float32)
    return runs_rightly("MoE", [paired(gate_up), None, down], {}, gate_up, down, tolerance=1e-4)


def runs_rightly(
    operator: str,
    weights: Sequence[Array | None],
    settings: Mapping[str, int],
    gate_up: Array,
    down: Array,
    tolerance: float,
) -> bool:
    """Whether the operator on these weights gives what the two stacks of [experts, outputs, inputs] do."""
    owners = numpy.arange(2 * len(down)) % len(down)
    rows = numpy.random.default_rng(0).standard_normal((len(owners), gate_up.shape[2]), numpy.float32)
    feeds = {"rows": rows, "scores": CERTAIN * numpy.eye(len(down), dtype=numpy.float32)[owners]}
    inputs = [ir.val(name, FLOAT, array.shape) for name, array in feeds.items()]
    stored = {
        index: ir.val(f"weight{index}", const_value=ir.Tensor(array))
        for index, array in enumerate(weights)
        if array is not None
    }
    operands = [*inputs, *map(stored.get, range(len(weights)))]
    node = ir.node(operator, operands, {**SETTINGS, **settings}, domain=RUNTIME_DOMAIN, outputs=[ir.val("y", FLOAT)])
    opsets = {"": 13, RUNTIME_DOMAIN: 1}
    graph = ir.Graph(inputs, node.outputs, nodes=[node], initializers=[*stored.values()], opset_imports=opsets)
    try:
        [found] = sessions.small_session(ir.Model(graph, ir_version=7)).run(None, feeds)
    except Exception:  # onnxruntime's, for an operator or a setting that it lacks; they share no class
        return False
    gate, up = numpy.split(numpy.einsum("ri,roi->ro", rows, gate_up[owners]), 2, axis=1)
    wanted = numpy.einsum("ri,roi->ro", gate * (1 + numpy.tanh(gate / 2)) / 2 * up, down[owners])
    return bool(numpy.linalg.norm(found - wanted) <= tolerance * numpy.linalg.norm(wanted))
