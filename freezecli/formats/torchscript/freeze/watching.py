"""Run frozen methods with probes in them, for branch coverage and for blame."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from freezecli.core.model import Sample
from freezecli.core.results import fresh_copy
from freezecli.core.steps import Observation
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Graph, Module, Node
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import (
    add_node,
    always_raises,
    blocks_of,
    is_torch_code,
    module_path,
    outputs_of,
    walk,
)
from freezecli.formats.torchscript.loading import call_arguments, find_method


def is_models_branch(method: Method, node: Node) -> bool:
    """Not an assertion, not torch's own argument handling, and not one that a pass added."""
    if node.kind() != "prim::If" or any(map(always_raises, blocks_of(node))) or is_torch_code(node):
        return False
    return not any(value.unique() in method.added_branches for value in outputs_of(node))


def observe(
    methods: Sequence[Method],
    load: Callable[[Sequence[Method]], Module],
    calls: Sequence[tuple[str, Sample]],
    device: torch.device,
    *,
    outputs: bool,
) -> Observation:
    """`load` makes a module with the given methods and state of its own."""
    probes = {method.path: _Probe(method, outputs=outputs) for method in methods}
    module = load([probe.method for probe in probes.values()])
    observation = Observation(arms={label: False for probe in probes.values() for label in probe.arms})
    # A pass may have broken the graph, in which case blame can name the pass but no module.
    with contextlib.suppress(RuntimeError) if outputs else contextlib.nullcontext(), _torch.unoptimized():
        for path, sample in calls[:1] if outputs else calls:
            function: Any = find_method(module, path)
            result = function(*call_arguments(function, fresh_copy(sample, device)))
            if probe := probes.get(path):
                observation.arms.update({probe.arms[index]: True for index in result[0]})
                observation.module_outputs.update(zip(probe.modules, result[1], strict=True))
    return observation


class _Probe:
    """A copy of a method that returns the arms that it took and the last tensor of each module."""

    def __init__(self, method: Method, *, outputs: bool) -> None:
        graph = method.graph.copy()
        self.method = dataclasses.replace(method, graph=graph)
        self.arms: list[str] = []
        pairs = zip(walk(method.graph), walk(graph), strict=True)
        branches = [(method.place_of(node), copy) for node, copy in pairs if is_models_branch(method, node)]
        with graph.insert_point_guard(next(graph.nodes(), graph.return_node())):
            reached = add_node(graph, "prim::ListConstruct", [], _torch.list_type(_torch.INT))
        for place, branch in branches:
            for label, block in zip(("true", "false"), branch.blocks(), strict=True):
                with graph.insert_point_guard(block.returnNode()):
                    graph.insert("aten::append", [reached, graph.insertConstant(len(self.arms))])
                self.arms.append(f"the {label} arm in {place}")
        last = dict(_last_tensors(graph)) if outputs else {}
        self.modules = list(last)
        values = add_node(graph, "prim::ListConstruct", list(last.values()), _torch.list_type(torch.TensorType.get()))
        pair = _torch.tuple_type([reached.type(), values.type()])
        graph.eraseOutput(0)
        graph.registerOutput(add_node(graph, "prim::TupleConstruct", [reached, values], pair))


def _last_tensors(graph: Graph) -> Iterator[tuple[str, _torch.Value]]:
    last: dict[str, Node] = {}
    for node in graph.nodes():
        if node.kind().startswith("aten::") and node.outputsSize() == 1 and node.output().type().kind() == "TensorType":
            parts = module_path(node).split(".")
            for path in dict.fromkeys(".".join(parts[:length]) for length in range(len(parts), -1, -1)):
                last.pop(path, None)
                last[path] = node
    for path, node in last.items():
        with graph.insert_point_guard(node):
            copy = graph.insert("aten::clone", [node.output()]).node()
        copy.moveAfter(node)
        yield f"{path}@", copy.output()
