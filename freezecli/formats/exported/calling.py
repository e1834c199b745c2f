"""Call exported programs: an output as its users will, and a source without the cost of `module()`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export import graph_signature as spec

from freezecli.base._torch import pytree
from freezecli.base.names import join
from freezecli.core.model import Results, Sample
from freezecli.core.results import fresh_copy
from freezecli.formats.exported import _torch
from freezecli.formats.exported.files.structure import in_containers
from freezecli.formats.exported.program import weight_for


class ExportedRunner:
    """Calls a program through `module()`, which checks the inputs."""

    def __init__(self, exported: ExportedProgram, input_names: Sequence[str], device: torch.device) -> None:
        self._module = exported.module()
        self._call_spec = exported.call_spec
        self._input_names = input_names
        self._device = device

    def bind(self, method: str, arguments: Sample) -> Callable[[], Any]:
        """The call gives its results flat."""
        args, kwargs = pytree.tree_unflatten(map(arguments.get, self._input_names), self._call_spec.in_spec)
        return lambda: pytree.tree_leaves(self._module(*args, **kwargs))

    def prepare(self, method: str, sample: Sample) -> Callable[[], Any]:
        return self.bind(method, fresh_copy(sample, self._device))

    def call(self, method: str, sample: Sample) -> Results:
        with torch.no_grad():
            leaves = self.prepare(method, sample)()
        return Results.of(in_containers(self._call_spec.out_spec, iter(leaves)))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        modules = self._module.named_modules(remove_duplicate=False)
        return {join(path, name): each for path, module in modules for name, each in _torch.own_tensors(module).items()}


def input_checker(exported: ExportedProgram, input_names: Sequence[str], device: torch.device) -> ExportedRunner:
    """A program with the same inputs and guards that computes nothing, so that torch's own checks come cheap."""
    graph = fx.Graph()
    pairs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    inputs = [(node, each) for node, each in pairs if each.kind is spec.InputKind.USER_INPUT]
    for node, _ in inputs:
        graph.node_copy(node).name = node.name
    graph.output(())
    real = exported.module_call_graph[0].signature
    assert real is not None
    signature = torch.export.ModuleCallSignature(
        [], [], real.in_spec, pytree.tree_structure(()), real.forward_arg_names
    )
    checker = _torch.assemble(
        _torch.guards_of(exported),
        root=torch.nn.Module(),
        graph=graph,
        graph_signature=spec.ExportGraphSignature([each for _, each in inputs], []),
        state_dict={},
        constants={},
        range_constraints=exported.range_constraints,
        module_call_graph=[torch.export.ModuleCallEntry("", signature)],
        example_inputs=exported.example_inputs,
    )
    return ExportedRunner(checker, input_names, device)


class LiftedRunner:
    """Calls a program's compiled graph with its weights as arguments, and stores the new values that it returns."""

    def __init__(
        self, exported: ExportedProgram, input_names: Sequence[str], checker: ExportedRunner, device: torch.device
    ) -> None:
        self._exported = exported
        self._input_names = input_names
        self._checker = checker
        self._device = device
        self._weights: dict[str, Any] = {**exported.constants, **exported.state_dict}
        self._input_specs = exported.graph_signature.input_specs
        for each in self._input_specs:
            if each.kind is not spec.InputKind.USER_INPUT:
                weight_for(each)  # refuses script objects and effect tokens

    def bind(self, method: str, arguments: Sample) -> Callable[[], Any]:
        return lambda: self._run(arguments)

    def prepare(self, method: str, sample: Sample) -> Callable[[], Any]:
        return self.bind(method, fresh_copy(sample, self._device))

    def call(self, method: str, sample: Sample) -> Results:
        self._checker.call(method, sample)
        with torch.no_grad():
            results = self._run(fresh_copy(sample, self._device))
        return Results.of(in_containers(self._exported.call_spec.out_spec, iter(results)))

    def _run(self, values: Sample) -> list[Any]:
        given = map(values.get, self._input_names)
        arguments: list[Any] = [
            next(given) if each.kind is spec.InputKind.USER_INPUT else self._weights[str(each.target)]
            for each in self._input_specs
        ]
        written = {
            each.target or each.arg.name: value for each, value in zip(self._input_specs, arguments, strict=True)
        }
        results = []
        outputs = self._exported.graph_module(*arguments)
        for value, output in zip(outputs, self._exported.graph_signature.output_specs, strict=True):
            if output.kind.name.endswith("_MUTATION"):
                written[str(output.target)].copy_(value)
            else:
                results.append(value)
        return results

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._weights
