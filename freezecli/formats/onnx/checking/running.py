"""Run one call in torch, and its ONNX form in onnxruntime."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from freezecli.base.errors import is_out_of_memory
from freezecli.formats.exported import _torch
from freezecli.formats.onnx.checking.operands import Operands
from freezecli.formats.onnx.running.sessions import prepared, small_session
from freezecli.formats.onnx.tidy import tidy
from freezecli.formats.onnx.translating.bfloat16 import compute_in_float32
from freezecli.formats.onnx.translating.calls import used_results
from freezecli.formats.onnx.translating.lowering import Lowering
from freezecli.formats.onnx.translating.model import IR_VERSION
from freezecli.formats.onnx.translating.numbers import dtype_of_number
from freezecli.formats.onnx.translating.translator import Translator

# Runs the model of one call on its inputs, by name.
FormRunner = Callable[[Mapping[str, Tensor]], Sequence[Tensor]]
# Loads such a model in some runtime. It is also given the program's call that the model stands for.
FormLoader = Callable[[ir.Model, fx.Node], FormRunner]


def in_torch(node: fx.Node, operands: Operands, widen: bool = False) -> Any:
    """The kernel's result, or None if it rejects the operands."""

    def argument(value: fx.node.Argument) -> Any:
        if isinstance(value, fx.Node):
            return operands[value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if widen and value is torch.float32:
            return torch.float64
        return value

    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), argument)
    try:
        return node.target(*args, **kwargs)  # type: ignore[operator]
    except Exception as error:  # only the kernel runs here, and each has its own class for bad operands
        if is_out_of_memory(error):
            raise
        return None


def as_tensors(node: fx.Node, result: object) -> list[Tensor]:
    """The results that the graph reads, as ONNX holds them."""
    return [_as_tensor(part) for part in _used_parts(node, result)]


def _used_parts(node: fx.Node, result: object) -> list[Any]:
    if isinstance(result, list | tuple):
        return [result[index] for index in used_results(node)]
    return [result]


def _as_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=dtype_of_number(value))
    if value.is_complex():
        return torch.view_as_real(value.resolve_conj())
    return value


def model_of(node: fx.Node, lowering: Lowering) -> ir.Model:
    """A model of just one call, with the very nodes that translation gives it."""
    translator = Translator(lowering, _fixed_size)
    inputs = {}
    for operand, name in _operand_names(node).items():
        inputs[operand] = translator.describe(ir.Value(name=name), operand.meta["val"])
    result = translator.call(node, dict(inputs))
    outputs = [translator.own_copy(part) for part in _used_parts(node, result)]
    for index, value in enumerate(outputs):
        value.name = f"result_{index}"
        value.shape = None
    graph = ir.Graph(
        list(inputs.values()), outputs, nodes=translator.nodes, opset_imports=lowering.opset_imports, name="call"
    )
    model = ir.Model(graph, ir_version=IR_VERSION)
    compute_in_float32(model)
    tidy(model)
    return model


def _operand_names(node: fx.Node) -> dict[fx.Node, str]:
    return {operand: f"operand_{index}" for index, operand in enumerate(node.all_input_nodes)}


def in_onnxruntime(model: ir.Model, _: fx.Node) -> FormRunner:
    session = small_session(model)
    return lambda feeds: prepared(session, feeds)()


class OnnxForm:
    """Runs the model of one call."""

    def __init__(self, node: fx.Node, runner: FormRunner) -> None:
        self._names = _operand_names(node)
        self._runner = runner

    def run(self, operands: Operands) -> Sequence[Tensor]:
        feeds = {name: _as_tensor(operands[operand]) for operand, name in self._names.items()}
        return self._runner(feeds)


def _fixed_size(size: object) -> int | None:
    expression = _torch.expression_of(size)
    if isinstance(expression, int):
        return expression
    return None
