"""Run frozen methods with probes in them, for branch coverage and for blame."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from freezecli.base._torch import unoptimized
from freezecli.core.model import Sample
from freezecli.core.steps import Observation
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript import graph as graphs
from freezecli.formats.torchscript._torch import Graph, Node
from freezecli.formats.torchscript.freeze.methods import Method
from freezecli.formats.torchscript.graph import outputs_of, walk
from freezecli.formats.torchscript.loading import ScriptRunner


def is_models_branch(method: Method, node: Node) -> bool:
    """Whether a node is the model's own `if`: not an assertion, torch's argument handling, or one that a pass added."""
    if node.kind() != "prim::If" or any(map(graphs.always_raises, graphs.blocks_of(node))):
        return False
    if graphs.is_torch_code(node):
        return False
    return not any(value.unique() in method.added_branches for value in outputs_of(node))


def observe(
    methods: Sequence[Method],
    load: Callable[[Sequence[Method]], ScriptRunner],
    calls: Sequence[tuple[str, Sample]],
    *,
    outputs: bool,
) -> Observation:
    """Run the calls on probed copies of the methods. `load` runs a module with those and with state of its own."""
    probes = {method.path: _Probe(method, outputs=outputs) for method in methods}
    runner = load([probe.method for probe in probes.values()])
    observation = Observation(arms={label: False for probe in probes.values() for label in probe.arms})
    tolerated: list[type[Exception]] = []
    if outputs:
        calls = calls[:1]
        # A pass may have broken the graph, in which case blame can name the pass but no module.
        tolerated = [RuntimeError]
    with contextlib.suppress(*tolerated), unoptimized():
        for path, sample in calls:
            result = runner.prepare(path, sample)()
            if probe := probes.get(path):
                observation.arms.update({probe.arms[index]: True for index in result[0]})
                observation.module_outputs.update(zip(probe.modules, map(torch.detach, result[1]), strict=True))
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
            reached = graphs.add_node(graph, "prim::ListConstruct", [], _torch.list_type(_torch.INT))
        for place, branch in branches:
            for label, block in zip(("true", "false"), branch.blocks(), strict=True):
                with graph.insert_point_guard(block.returnNode()):
                    graph.insert("aten::append", [reached, graph.insertConstant(len(self.arms))])
                self.arms.append(f"the {label} arm in {place}")
        last = dict(_last_tensors(graph)) if outputs else {}
        self.modules = list(last)
        tensor_list = _torch.list_type(torch.TensorType.get())
        values = graphs.add_node(graph, "prim::ListConstruct", list(last.values()), tensor_list)
        graph.eraseOutput(0)
        graph.registerOutput(graphs.add_tuple(graph, [reached, values]))


def _last_tensors(graph: Graph) -> Iterator[tuple[str, _torch.Value]]:
    last: dict[str, Node] = {}
    for node in graph.nodes():
        if node.kind().startswith("aten::") and node.outputsSize() == 1 and node.output().type().kind() == "TensorType":
            parts = graphs.module_path(node).split(".")
            for path in dict.fromkeys(".".join(parts[:length]) for length in range(len(parts), -1, -1)):
                last.pop(path, None)
                last[path] = node
    for path, node in last.items():
        with graph.insert_point_guard(node):
            copy = graph.insert("aten::clone", [node.output()]).node()
        copy.moveAfter(node)
        yield f"{path}@", copy.output()
