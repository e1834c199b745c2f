"""An ONNX graph as the draft of a job."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common

from freezecli.base.errors import UsageError, cause_of, is_out_of_memory
from freezecli.base.names import did_you_mean, listing
from freezecli.core.model import Sample
from freezecli.core.raw_pictures import RawPicture
from freezecli.core.steps import Condition, LoadedPass, Observation, Written
from freezecli.formats.onnx import files
from freezecli.formats.onnx.raw_pictures import take_raw
from freezecli.formats.onnx.running.runner import OnnxRunner
from freezecli.formats.onnx.safeguards import remove_checks
from freezecli.formats.onnx.tidy import tidy
from freezecli.formats.onnx.translating.lowering import Lowering
from freezecli.formats.onnx.translating.model import NEXT_STATE, STATE
from freezecli.recipe.pass_table import Level


@dataclass
class OnnxDraft:
    model: ir.Model
    state: Mapping[str, Any]  # initial values, by input name
    device: torch.device
    scratch: Path
    # The last value that each module call computes, for blame.
    module_results: Mapping[str, ir.Value] = field(default_factory=dict)
    conditions: list[Condition] = field(default_factory=list)
    turning_points: Sequence[sympy.Basic] = ()
    lowering: Lowering | None = None  # what the graph was translated with
    level: Level = Level.ONNX
    renames: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._signature = _signature(self.model)
        # The checker is slow, and sees the file anyway. Between passes it is run only after a user's own.
        self._is_unchecked = False

    def apply(self, loaded: LoadedPass) -> int:
        if not loaded.is_custom:
            return int(loaded.function(self.model))
        self._is_unchecked = True
        tidy(self.model)  # the library's passes need unique names
        before = _wiring(self.model)
        result = loaded.function(self.model)
        if isinstance(result, ir.passes.PassResult):
            result = result.model
        if isinstance(result, ir.Model):
            self.model = result
        elif not isinstance(result, int | None):
            raise loaded.cannot_return(result, "nothing, a count, an onnx_ir.Model or a PassResult")
        self.model.graph.sort()
        if type(result) is int:
            return result
        after = _wiring(self.model)
        return max(len(before - after), len(after - before))

    def rename(self, renames: Mapping[str, str]) -> None:
        graph = self.model.graph
        state = {*self.state, *(NEXT_STATE + name.removeprefix(STATE) for name in self.state)}
        values = {str(each.name): each for each in (*graph.inputs, *graph.outputs) if not each.is_initializer()}
        names = [name for name in values if name not in state]
        for old in renames:
            if old not in names:
                hint = f"{did_you_mean(old, names)}Those that can be renamed: {listing(names, 12)}."
                raise UsageError(f"--rename: the file has no input or output '{old}'", hint)
        taken = [*(renames.get(name, name) for name in values), *graph.initializers]
        for new in renames.values():
            if taken.count(new) > 1:
                raise UsageError(f"--rename: the name '{new}' would be used twice", "Choose another.")
        for old, new in renames.items():
            values[old].name = new
        self.renames, self._signature = renames, _signature(self.model)

    def make_optional(self, defaults: Sample) -> None:
        """An input that is an initializer too may be left out. Passes would fold it, so this comes after them."""
        inputs = {value.name: value for value in self.model.graph.inputs}
        for name, default in defaults.items():
            value = inputs[self.renames.get(name, name)]
            value.const_value = ir.tensor(default.numpy(), name=value.name)
            self.model.graph.register_initializer(value)

    def problems(self) -> list[str]:
        problems = []
        try:
            if self._is_unchecked:
                self._is_unchecked = False
                tidy(self.model)
                common.CheckerPass()(self.model)
        except Exception as error:  # a user's pass may have broken whatever the library counts on
            problems.append(f"the graph is malformed: {cause_of(error)}")
        if (signature := _signature(self.model)) != self._signature:
            problems.append(f"the signature changed: it was {self._signature} and is {signature}")
            self._signature = signature
        return problems

    def remove_checks(self) -> None:
        remove_checks(self.model)

    def take_raw(self, picture: RawPicture) -> None:
        take_raw(self.model, self.renames.get(picture.name, picture.name), picture)

    def runner(self) -> OnnxRunner:
        tidy(self.model)
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
            files.write_model(self.model, self.state, Path(folder, "draft.onnx"))
            return OnnxRunner(Path(folder, "draft.onnx"), self.device, self.renames, saves_memory=True)

    def has_branches(self) -> bool:
        """Branches are watched in the program that the graph was translated from."""
        return False

    def observe(self, calls: Sequence[tuple[str, Sample]], *, outputs: bool) -> Observation:
        """Run the first call with each module's result as a further output."""
        graph = self.model.graph
        tidy(self.model)
        watched = {key: value for key, value in self.module_results.items() if _is_computed_in(graph, value)}
        added = [value for value in dict.fromkeys(watched.values()) if not value.is_graph_output()]
        graph.outputs.extend(added)
        try:
            results = self.runner().call(*calls[0]).values
        except Exception as error:  # onnxruntime's, which share no class
            if is_out_of_memory(error):
                raise
            results = {}  # a graph that does not run has no module to blame
        for value in added:
            graph.outputs.remove(value)
        return Observation({key: results[str(value.name)] for key, value in watched.items() if value.name in results})

    def write(self, path: Path) -> Written:
        tidy(self.model)
        summary = files.summarize(self.model)
        files.write_model(self.model, self.state, path)
        files.check_model(path, is_translated=files.OWN_IR_VERSION not in self.model.meta)
        graph = self.model.graph
        return Written(
            path,
            summary,
            conditions=list(self.conditions),
            turning_points=self.turning_points,
            opset=self.model.opset_imports.get(""),
            signature=files.signature_of(graph),
            weight_bytes=files.weight_bytes(graph),
            renames=self.renames,
        )

    def copy(self) -> "OnnxDraft":
        """A draft with a graph of its own, and the same weights."""
        model = self.model.clone()
        model.meta.update(self.model.meta)
        return dataclasses.replace(self, model=model, module_results={}, conditions=list(self.conditions))


def _is_computed_in(graph: ir.Graph, value: ir.Value) -> bool:
    producer = value.producer()
    return producer is not None and producer.graph is graph


def _wiring(model: ir.Model) -> set[tuple[ir.Node, str, tuple[ir.Value | None, ...]]]:
    return {(node, node.op_type, tuple(node.inputs)) for node in model.graph.all_nodes()}


def _signature(model: ir.Model) -> str:
    sides = (model.graph.inputs, model.graph.outputs)
    return " -> ".join(", ".join(f"{value.name}: {value.dtype}" for value in side) for side in sides)
