"""Build the flat ONNX model for a program: its inputs, weights, state and outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import sympy
import torch
from torch import fx

from freezecli.base.errors import UnsupportedError
from freezecli.base.names import unused
from freezecli.core.model import FreeAxes
from freezecli.core.safeguards import OtherRoute
from freezecli.core.steps import Condition
from freezecli.formats.exported import _torch
from freezecli.formats.exported.conditions.emptiness import EmptyAxes
from freezecli.formats.exported.conditions.gathering import variables_of
from freezecli.formats.exported.functional.rewriting import final_writes
from freezecli.formats.exported.graph.nodes import SCALARS, fetch
from freezecli.formats.exported.graph.weights import weight_nodes, weights_of
from freezecli.formats.exported.program import Program
from freezecli.formats.exported.running import last_nodes
from freezecli.formats.onnx.tensors import as_onnx_tensor
from freezecli.formats.onnx.translating.conditions import Conditions
from freezecli.formats.onnx.translating.lowering import Lowering
from freezecli.formats.onnx.translating.translator import Translator, Values
from freezecli.passes.memory import view_key

IR_VERSION = 10
# A constant that the author never named is written into the graph if it is this small, not stored as a weight.
LARGEST_LITERAL = 64
# Key in the metadata of a weight that is preserved: no pass may fold or rearrange it.
IS_LIVE = "is_live"
STATE, NEXT_STATE = "state.", "next_state."


@dataclass
class Translation:
    model: ir.Model
    state: dict[str, torch.Tensor]  # initial values, by input name
    module_results: dict[str, ir.Value]  # the last value that each module call computes
    lowering: Lowering  # it knows each distinct operator call
    conditions: list[Condition]
    turning_points: list[sympy.Basic]


def translate_program(
    program: Program, free_axes: FreeAxes, opset: int, warn: Callable[[str], None], routes: Sequence[OtherRoute] = ()
) -> Translation:
    """Translate a program, which must be functional."""
    inputs = dict(zip(program.input_names, program.placeholders, strict=True))
    free = {
        size: inputs[name].meta["val"].shape[axis]
        for name, axes in free_axes.items()
        for axis, size in (axes.items() if name in inputs else ())
    }
    labelled = {f"axis '{label}'": size for label, size in free.items()}
    empty_axes = EmptyAxes(program.module, variables_of(program, free_axes))
    lowering = Lowering(opset, program.fake_mode, labelled, empty_axes)
    for route in routes:
        lowering = lowering.with_route(route)
    translator = Translator(lowering, _size_namer(free))
    conditions = Conditions(program, free_axes, warn)
    writes = final_writes(program.module)
    values: Values = {}
    graph_inputs = _user_inputs(inputs, translator, values)
    state, initializers = _weights(program.module, writes, translator, values)
    given = dict(values)  # before translation puts checks in front of some
    results = translator.program(program.module, values, skip=list(writes.values()))
    outputs = _named_results(program, results, {str(value.name) for value in graph_inputs})
    for name, node in inputs.items():
        if node in writes:
            warn(f"the model writes to its input '{name}'; an ONNX model leaves the caller's array as it is")
        elif isinstance(node.meta["val"], bool | int | float):
            warn(f"input '{name}' is fixed to {node.meta['val']}; the file fails on any other value")
    outputs |= {NEXT_STATE + name.removeprefix(STATE): values[writes[node].args[1]] for name, node in state.items()}  # type: ignore[index]
    graph_outputs: list[ir.Value] = []
    for name, value in outputs.items():
        producer = value.producer() if isinstance(value, ir.Value) else None
        is_own = producer is not None and producer.op_type != "Constant" and value not in graph_outputs
        graph_outputs.append(value if is_own else translator.own_copy(value))
        graph_outputs[-1].name = name
    for name, node in state.items():
        graph_inputs.append(given[node])
        translator.describe(graph_outputs[list(outputs).index(NEXT_STATE + name.removeprefix(STATE))], node.meta["val"])
    graph = ir.Graph(
        graph_inputs,
        graph_outputs,
        nodes=translator.nodes,
        initializers=initializers,
        opset_imports=lowering.opset_imports,
        name="main",
    )
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="freezecli")
    checked = [*conditions.enforce(model, values | given), *map(Condition, dict.fromkeys(translator.conditions))]
    initial = {name: fetch(program.module, node.target) for name, node in state.items()}
    last = {key: values[node] for key, node in last_nodes(program.module).items() if values.get(node)}
    return Translation(model, initial, last, lowering, checked, conditions.turning_points())


def _size_namer(free: dict[Any, Any]) -> Callable[[Any], int | str | None]:
    """Sizes in terms of the names of the free axes; None for one that depends on data."""
    labels = {_torch.expression_of(size): label for label, size in reversed(free.items())}
    names: dict[Any, int | str | None] = {}

    def name(size: Any) -> int | str | None:
        expression = _torch.expression_of(size)
        if not isinstance(expression, int) and expression not in names:
            renamed = expression.xreplace(labels)
            names[expression] = None if renamed.free_symbols & expression.free_symbols else str(renamed)
        return expression if isinstance(expression, int) else names[expression]

    return name


def _user_inputs(inputs: dict[str, fx.Node], translator: Translator, values: Values) -> list[ir.Value]:
    for name, node in inputs.items():
        fake = node.meta["val"]
        _refuse_complex(f"input '{name}'", fake)
        is_numeric = isinstance(fake, (torch.Tensor, *SCALARS))
        values[node] = translator.describe(ir.Value(name=name), fake) if is_numeric else fake
    return [values[node] for node in inputs.values() if isinstance(values[node], ir.Value)]


def _weights(
    module: fx.GraphModule, writes: dict[fx.Node, fx.Node], translator: Translator, values: Values
) -> tuple[dict[str, fx.Node], list[ir.Value]]:
    state: dict[str, fx.Node] = {}
    initializers: dict[Any, ir.Value] = {}
    taken = {value.name for value in values.values() if isinstance(value, ir.Value)}
    for node in weight_nodes(module):
        weight, tensor = weights_of(module)[str(node.target)], fetch(module, node.target)
        if node in writes:
            _refuse_complex(f"the state in '{weight.name}'", tensor)
            state[STATE + weight.name] = node
            values[node] = translator.describe(ir.Value(name=STATE + weight.name), node.meta["val"])
        elif not weight.named and tensor.numel() <= LARGEST_LITERAL:
            values[node] = translator.constant(tensor)
        else:
            if view_key(tensor) not in initializers:
                taken.add(name := unused(weight.name, taken))
                value = ir.Value(name=name, const_value=as_onnx_tensor(tensor, name))
                initializers[view_key(tensor)] = translator.describe(value, tensor)
            values[node] = initializers[view_key(tensor)]
            values[node].meta[IS_LIVE] = weight.live or values[node].meta.get(IS_LIVE)
    return state, list(initializers.values())


def _named_results(program: Program, results: list[Any], taken: set[str]) -> dict[str, Any]:
    taken = taken | {weight.name for weight in weights_of(program.module).values()}
    outputs: dict[str, Any] = {}
    for name, result, node in zip(program.output_names, results, program.results, strict=True):
        if isinstance(result, str):
            raise UnsupportedError(f"the result '{name}' is a string", "ONNX outputs are tensors and numbers.")
        if result is not None:
            _refuse_complex(f"the result '{name}'", node.meta["val"] if isinstance(node, fx.Node) else node)
            outputs[unused(name, taken | outputs.keys())] = result
    if not outputs:
        raise UnsupportedError("the model returns no tensor", "An ONNX model needs at least one output.")
    return outputs


def _refuse_complex(what: str, fake: Any) -> None:
    if isinstance(fake, torch.Tensor) and fake.is_complex():
        hint = "onnxruntime has no complex tensors. Pass pairs of reals, as torch.view_as_real makes them."
        raise UnsupportedError(f"{what} is complex", hint)
