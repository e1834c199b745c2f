"""Keep the digits of Python numbers that meet 64-bit tensors. The operator library rounds them to float32."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy
import onnx_ir as ir
import torch
from torch import fx

from freezecli.formats.onnx.copying import constant_node


def with_wide_numbers_as_inputs(original: fx.Graph) -> tuple[fx.Graph, dict[str, Any]]:
    """A copy of the graph that takes such numbers as further inputs, and their values by name. Call it in fake mode."""
    graph, numbers = fx.Graph(), {}
    graph.output(graph.graph_copy(original, {}))

    def as_input(dtype: torch.dtype, argument: Any) -> Any:
        kinds = (int, float) if dtype is torch.float64 else (int,)
        if type(argument) not in kinds or _fits_float32(argument):
            return argument
        node = graph.placeholder("number")
        node.meta["val"] = torch.empty((), dtype=dtype)
        numbers[node.name] = float(argument) if dtype is torch.float64 else argument
        return node

    for node in [node for node in graph.nodes if node.op == "call_function"]:
        dtypes = {getattr(each.meta.get("val"), "dtype", None) for each in [node, *node.all_input_nodes]}
        # The numbers of a view are positions.
        if dtypes & {torch.float64, torch.int64} and not getattr(node.target, "is_view", True):
            convert = functools.partial(as_input, torch.float64 if torch.float64 in dtypes else torch.int64)
            with graph.inserting_before(node):
                node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), convert)
    return graph, numbers


def with_constants_for(numbers: Mapping[str, Any], model: ir.Model) -> ir.Model:
    for value in [value for value in model.graph.inputs if value.name in numbers]:
        constant = constant_node(ir.tensor(numbers[str(value.name)], value.dtype))
        model.graph.insert_before(model.graph[0], constant)
        value.replace_all_uses_with(constant.outputs[0])
        model.graph.inputs.remove(value)
    return model


def _fits_float32(number: float) -> bool:
    return not math.isfinite(number) or (abs(number) < 1e38 and float(numpy.float32(number)) == number)
