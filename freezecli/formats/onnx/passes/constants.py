"""Compute what depends on constants alone.

    Mul(x, Sqrt(Cast(64)))    ->    Mul(x, 8.0)

1. The result is no larger than the constants that it frees, plus `max_growth` bytes. So quantized and half-precision
   weights stay as small as they are.
2. onnxruntime computes it, so that it is what the file would have computed.
3. Transposing a weight is left to `transpose_weights`, which needs no copy in memory.
"""

import math
from collections.abc import Hashable

import numpy
import onnx_ir as ir

from freezecli.formats.onnx.flat import is_literal
from freezecli.formats.onnx.passes.duplicates import NEVER_MERGED
from freezecli.formats.onnx.passes.editing import Change, Edit, rewrite
from freezecli.formats.onnx.passes.reading import Array, fixed_tensor, literal, opset_of
from freezecli.formats.onnx.running.sessions import small_session
from freezecli.formats.onnx.tidy import attribute_key
from freezecli.formats.onnx.translating.model import IR_VERSION, LARGEST_LITERAL
from freezecli.passes.spilling import spilled_array

# Runtimes look for the first two around a layer, to run it in integers.
NEVER_FOLDED = {"QuantizeLinear", "DequantizeLinear", "Identity", *NEVER_MERGED}
# Their results can be of any size, so they are run only once it is known.
GROWING = {"ConstantOfShape", "Expand", "Tile", "Range", "OneHot", "Pad", "Resize", "EyeLike"}
MOST_OPERAND_BYTES = 64 << 20


def fold_onnx_constants(model: ir.Model, max_growth: float = 1024) -> int:
    folder = _Folder(opset_of(model), max_growth)
    return rewrite(model, lambda operator: None if operator in NEVER_FOLDED else [folder.fold])


class _Folder:
    def __init__(self, opset: int, max_growth: float) -> None:
        self._opset = opset
        self._max_growth = max_growth
        self._is_cut_up: dict[ir.Value, bool] = {}
        self._results: dict[Hashable, Array | None] = {}

    def fold(self, node: ir.Node) -> Change | None:
        operands = [value for value in node.inputs if value is not None]
        if node.domain or len(node.outputs) != 1 or not operands or None in map(fixed_tensor, operands):
            return None
        sizes = {value: tensor.nbytes for value in operands if (tensor := fixed_tensor(value)) is not None}
        weights = [value for value in operands if value.is_initializer() and not is_literal(value)]
        if sum(sizes.values()) > MOST_OPERAND_BYTES or (weights and node.op_type == "Transpose"):
            return None
        allowed = self._max_growth + sum(size for value, size in sizes.items() if self._frees(node, value))
        expected = _bytes_of(node.outputs[0])
        if (node.op_type in GROWING if expected is None else expected > allowed) or node.outputs[0].is_graph_output():
            return None
        array = self._compute(node)
        if array is None or array.nbytes > allowed:
            return None

        def change(edit: Edit) -> ir.Value:
            if not weights and array.size <= LARGEST_LITERAL:
                return edit.constant(array)
            origin = str(weights[0].name).partition("_folded")[0] if weights else node.op_type.lower()
            return edit.weight(f"{origin}_folded", ir.Tensor(spilled_array(array)))

        return change

    def _frees(self, node: ir.Node, value: ir.Value) -> bool:
        """It is the only reader, or one of several slices that together are no larger, as of a recurrent weight."""
        readers, tensor = value.consumers(), fixed_tensor(value)
        if set(readers) == {node}:
            return True
        if tensor is None or any(each.op_type != "Slice" or None in map(fixed_tensor, each.inputs) for each in readers):
            return False
        if value not in self._is_cut_up:
            pieces = [self._run(reader) for reader in readers] if value.is_initializer() else [None]
            sizes = [math.inf if piece is None else piece.nbytes for piece in pieces]
            self._is_cut_up[value] = sum(sizes) <= tensor.nbytes
        return self._is_cut_up[value]

    def _compute(self, node: ir.Node) -> Array | None:
        literals = [literal(value) for value in node.inputs]
        if any(each is None for each in literals):
            return self._run(node)
        operands = tuple((each.dtype, each.shape, each.tobytes()) for each in literals if each is not None)
        key = node.op_type, operands, frozenset((name, attribute_key(each)) for name, each in node.attributes.items())
        if key not in self._results:
            self._results[key] = self._run(node)
        return self._results[key]

    def _run(self, node: ir.Node) -> Array | None:
        """None if onnxruntime fails on it. The node then stays, and fails only where a run reaches it."""
        inputs, feeds = list[ir.Value | None](), {}
        for position, tensor in enumerate(map(fixed_tensor, node.inputs)):
            name = f"operand_{position}"
            inputs.append(None if tensor is None else ir.val(name, tensor.dtype, tensor.shape.numpy()))
            if tensor is not None:
                feeds[name] = tensor.numpy()
        if node.op_type in ("Div", "Mod") and not feeds["operand_1"].all():
            return None  # dividing an integer by zero would end the process
        call = ir.Node("", node.op_type, inputs, node.attributes.values(), outputs=[ir.Value(name="result")])
        given = [value for value in inputs if value is not None]
        graph = ir.Graph(given, call.outputs, nodes=[call], opset_imports={"": self._opset}, name="constant")
        try:
            [result] = small_session(ir.Model(graph, ir_version=IR_VERSION)).run(None, feeds)
        except Exception:  # onnxruntime's errors share no class; the node then stays in the graph, unfolded
            return None
        return result if isinstance(result, numpy.ndarray) and result.dtype.kind != "O" else None


def _bytes_of(value: ir.Value) -> float | None:
    if value.shape is None or value.dtype is None or not value.shape.is_static():
        return None
    return math.prod(value.shape.numpy()) * value.dtype.itemsize
