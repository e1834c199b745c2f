"""Script or trace a model and lift it, so that the program has the eager model's arguments and results."""

import re
import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError
from freezecli.base.names import is_within
from freezecli.core.model import Hints, Inputs, Runner, Sample
from freezecli.formats.exported.conditions.guard_text import input_paths
from freezecli.formats.exported.graph.weights import weight_nodes, weights_of
from freezecli.formats.exported.program import Program, to_exported
from freezecli.formats.python.eager import EagerRunner, call_arguments
from freezecli.formats.python.scripting.compiling import CannotScript, explained, scripted
from freezecli.formats.python.scripting.tracing import traced
from freezecli.formats.python.untrained import seeded
from freezecli.formats.torchscript.lift.lifter import lift
from freezecli.formats.torchscript.source import ScriptSource

CPU = torch.device("cpu")
# Enough to tell another path through the code from rounding. Verification is the judge of the rest.
TOLERANCE = 1e-2


@dataclass(frozen=True)
class Lifted:
    program: ExportedProgram
    input_names: list[str]
    # Then the dtypes and ranks that the code asked for are not known.
    is_traced: bool
    warnings: list[str]


@dataclass(frozen=True)
class Scripting:
    # A new copy of the model, as its author built it.
    load: Callable[[], nn.Module]
    # The same, with its results in plain containers.
    load_reference: Callable[[], nn.Module]
    hints: Hints
    # The Python variables that carry over from call to call. A trace would not see them.
    state: Collection[str] = field(default_factory=list)

    def lifted(self, *, for_onnx: bool, may_trace: bool) -> Lifted:
        """Raises CannotScript, with the reason of the smallest piece that was tried."""
        try:
            return self._lifted(scripted(self.load()), for_onnx, is_traced=False)
        except CannotScript as objection:
            if self.state or not may_trace:
                raise
            try:
                return self._lifted(traced(self.load, self.hints.sample), for_onnx, is_traced=True)
            except CannotScript as later:
                raise CannotScript(str(later) or str(objection)) from later

    def _lifted(self, module: Any, for_onnx: bool, *, is_traced: bool) -> Lifted:
        sample = self.hints.sample
        with tempfile.TemporaryDirectory() as folder, explained():
            path = Path(folder, "scripted.pt")
            module.save(str(path))
            # With weights of its own, since the file is about to go.
            source = ScriptSource(path, CPU, stays_unchanged=False)
            names = {name: name for name in sample}
            if is_traced:
                tensors = [name for name, value in sample.items() if isinstance(value, Tensor)]
                arguments = [argument.name for argument in source.signature("forward") or []]
                names = dict(zip(tensors, arguments, strict=True))
            own_sample = {own: sample[name] for name, own in names.items()}
            reference = self.load_reference()
            expected = _results(EagerRunner(reference, CPU), sample)
            if not _agree(expected, _results(source.runner(), own_sample)):
                raise CannotScript("it gives other results as TorchScript")
        free_axes = {names[name]: axes for name, axes in (self.hints.free_axes or {}).items()}
        warnings: list[str] = []
        try:
            program = lift(source, Inputs([own_sample], free_axes, "given"), warnings.append, for_onnx=for_onnx)
        except UnsupportedError as error:
            raise CannotScript(error.message) from error
        self._check_state(program)
        _take_arguments_like(reference, sample, names, program)
        _give_results_like(expected, program)
        exported = to_exported(program)
        if for_onnx:
            _keep_growing_axes(program, exported)
        return Lifted(exported, program.input_names, is_traced, warnings)

    def _check_state(self, program: Program) -> None:
        """Hooks and code under `is_scripting()` may be left out of TorchScript, and their state with them."""
        carried = [weight.name for weight in weights_of(program.module).values() if weight.kind != "constant"]
        for label in self.state:
            if not any(is_within(name, label) or name.startswith(f"{label}_") for name in carried):
                raise CannotScript(f"TorchScript does not keep {label}")


def _results(runner: Runner, sample: Sample) -> Any:
    with seeded(0), torch.no_grad():
        return runner.prepare("forward", sample)()


def _agree(expected: Any, found: Any) -> bool:
    wanted, given = ([leaf for leaf in pytree.tree_leaves(side) if leaf is not None] for side in (expected, found))
    if len(wanted) != len(given):
        return False
    for first, second in zip(wanted, given, strict=True):
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            if type(first) is not type(second):
                return False
        elif (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        elif first.is_floating_point() and first.numel():
            slack = TOLERANCE * float(first.nan_to_num(0, 0, 0).abs().mean())
            if not torch.allclose(first, second, rtol=TOLERANCE, atol=slack, equal_nan=True):
                return False
    return True


def _take_arguments_like(model: nn.Module, sample: Sample, names: Mapping[str, str], program: Program) -> None:
    """`names` has the program's name for each input that it takes. It is given the others as fixed values."""
    graph = program.module.graph
    old_paths = input_paths(program)
    nodes = dict(zip(program.input_names, program.placeholders, strict=True))
    args, kwargs = call_arguments(model, {name: name for name in sample})
    program.input_names = pytree.tree_leaves((args, kwargs))
    for name in reversed(program.input_names):
        first = next(iter(graph.nodes))
        if name not in names:
            with graph.inserting_before(first):
                node = graph.placeholder(name)
            node.target = node.name
            node.meta["val"] = sample[name]
        elif nodes[names[name]] is not first:
            first.prepend(nodes[names[name]])
    program.example_inputs = call_arguments(model, sample)
    program.in_spec = pytree.tree_structure(program.example_inputs)
    program.argument_names = [*(pytree.tree_leaves(argument)[0].partition(".")[0] for argument in args), *kwargs]
    if len(set(program.argument_names)) < len(program.argument_names):  # the parts of `*inputs`
        program.argument_names = [f"{name}_{position}" for position, name in enumerate(program.argument_names)]
    new_paths = input_paths(program)
    moved = {path: new_paths[node] for node, path in old_paths.items()}
    if moved:
        pattern = re.compile("|".join(map(re.escape, moved)))
        program.guards = [pattern.sub(lambda found: moved[found[0]], guard) for guard in program.guards]


def _give_results_like(expected: Any, program: Program) -> None:
    leaves, program.out_spec = pytree.tree_flatten(expected)
    values = iter([value for value in program.results if value is not None])
    results: list[fx.node.Argument] = []
    for leaf in leaves:
        results.append(None if leaf is None else next(values))
    program.module.graph.output_node().args = (tuple(results),)


def _keep_growing_axes(program: Program, exported: ExportedProgram) -> None:
    """State may grow from call to call. A translation must not take the size that it starts with."""
    values = {
        weights_of(program.module)[str(node.target)].name: node.meta["val"] for node in weight_nodes(program.module)
    }
    placeholders = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        if spec.kind is InputKind.BUFFER:
            node.meta["val"] = values.get(str(spec.target), node.meta["val"])
