"""A .pt2 file as the source of a job."""

import collections
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from freezecli.base._torch import pytree
from freezecli.base.errors import check_nesting
from freezecli.base.file_formats import Format
from freezecli.core.model import TORCH, Argument, Decoder, FreeAxes, Hints, Runner
from freezecli.formats.exported import _torch
from freezecli.formats.exported.calling import ExportedRunner, LiftedRunner, input_checker
from freezecli.formats.exported.conditions.settled import reopen_assertions
from freezecli.formats.exported.files.archive import Archive, OutsideWeights
from freezecli.formats.exported.files.structure import leaf_names
from freezecli.formats.exported.graph.nodes import (
    STAYS_IN_TORCH,
    all_calls,
    graph_modules,
    is_getitem,
    operator_name,
    scope_of,
)
from freezecli.formats.exported.passes.freeze import refuse_training_mode
from freezecli.formats.exported.passes.gradients import stop_gradients
from freezecli.formats.exported.program import Program, unlift
from freezecli.formats.exported.wrappers import inline_wrappers
from freezecli.passes.memory import bytes_by_name, element_count
from freezecli.report.data import Summary
from freezecli.verify.inputs.samples import axis_symbol


class ExportedSource:
    format = Format.EXPORTED
    engine = TORCH
    decoder: Decoder | None = None
    maps_its_loads = False

    def __init__(
        self, path: Path, device: torch.device, *, trust: bool = False, outside: OutsideWeights | None = None
    ) -> None:
        self.path = path
        self.files = [path]
        self.device = device
        self.archive = Archive(path, device, trust=trust, outside=outside)
        self.exported = self.archive.load()
        for entry in self.exported.module_call_graph:
            check_nesting(entry.fqn)
        self._is_compiled = False
        self._inputs = _user_inputs(self.exported)
        self._free_axes = _free_axes(self._inputs)

    def signature(self, method: str) -> list[Argument] | None:
        if method != "forward":
            return None
        return [self._argument(name, value) for name, value in self._inputs.items() if value is not None]

    def _argument(self, name: str, value: Any) -> Argument:
        if not isinstance(value, torch.Tensor):
            kind: Any = type(value).__name__.removeprefix("Sym").lower()
            return Argument(name, kind)
        free = self._free_axes.get(name, {})
        shape = tuple(free[axis] if axis in free else int(size) for axis, size in enumerate(value.shape))
        return Argument(name, "tensor", dtype=value.dtype, shape=shape)

    def hints(self, method: str) -> Hints:
        if self.exported.example_inputs:
            args, kwargs = self.exported.example_inputs
            ordered = {name: kwargs[name] for name in self.exported.call_spec.in_spec.child(1).context}
            examples = zip(self._inputs, pytree.tree_leaves((args, ordered)), strict=True)
            return Hints({name: _on_cpu(value) for name, value in examples if value is not None}, self._free_axes)
        sample, candidates = {}, {}
        for name, value in self._inputs.items():
            if isinstance(value, torch.Tensor):
                candidates[name] = [(tuple(map(_torch.example_of, value.shape)), value.dtype)]
            elif value is not None:
                sample[name] = _torch.example_of(value) if isinstance(value, torch.SymInt) else value
        return Hints(sample, self._free_axes, candidates)

    def runner(self) -> Runner:
        if not self._is_compiled:
            for module in graph_modules(self.exported.graph_module):
                module.recompile()
            self._is_compiled = True
        return LiftedRunner(self._separate_load(stays_unchanged=False), list(self._inputs), self.checker(), self.device)

    def reference(self) -> Runner:
        exported = self.archive.load_with_torch()
        if exported is None:
            return self.runner()
        names = list(self._inputs)
        return LiftedRunner(exported, names, input_checker(exported, names, self.device), self.device)

    def output_names(self) -> list[str]:
        return leaf_names(self.exported.call_spec.out_spec)

    def checker(self) -> ExportedRunner:
        return input_checker(self.exported, list(self._inputs), self.device)

    def weights(self) -> dict[str, torch.Tensor]:
        return {**self.exported.state_dict, **self.exported.constants}

    def weight_bytes(self) -> dict[str, int]:
        return bytes_by_name(self.weights())

    def summary(self) -> Summary:
        return summarize(self.exported)

    def module_classes(self) -> dict[str, str]:
        """By path. The file names a module's class only on the operators that ran inside it."""
        return dict(self._module_classes)

    @functools.cached_property
    def _module_classes(self) -> dict[str, str]:
        classes = dict.fromkeys((entry.fqn for entry in self.exported.module_call_graph if "@" not in entry.fqn), "")
        for node in all_calls(self.exported.graph_module):
            classes.update((call.path, call.cls) for call in scope_of(node))
        return classes

    def extra_files(self) -> dict[str, bytes]:
        return self.archive.document.records.extra_files()

    def check_mode(self, warn: Callable[[str], None]) -> None:
        refuse_training_mode(self.exported.graph_module, self.path)
        if self.archive.has_unread_examples:
            warn("the file's example inputs were not read: they are more than tensors, and need --trust")

    def program(self, *, for_custom_passes: bool = False, stays_in_torch: bool = False) -> Program:
        """A copy to work on. Built-in passes replace weights; only a custom one may write to them."""
        module = unlift(self._separate_load(stays_unchanged=not for_custom_passes))
        module.meta[STAYS_IN_TORCH] = stays_in_torch
        inline_wrappers(module)
        stop_gradients(module)
        if not stays_in_torch:
            reopen_assertions(module)
        signature = self.exported.module_call_graph[0].signature
        assert signature is not None
        return Program(
            module,
            input_names=list(self._inputs),
            output_names=leaf_names(signature.out_spec),
            in_spec=signature.in_spec,
            out_spec=signature.out_spec,
            argument_names=signature.forward_arg_names,
            example_inputs=self.exported.example_inputs,
            module_classes=self.module_classes(),
            range_constraints=self.exported.range_constraints,
            guards=_torch.guards_of(self.exported),
        )

    def _separate_load(self, *, stays_unchanged: bool) -> ExportedProgram:
        return _torch.with_tensors(self.exported, *self.archive.tensors(self.device, stays_unchanged=stays_unchanged))


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _user_inputs(exported: ExportedProgram) -> dict[str, Any]:
    """Each flat input's fake or constant value, by the name that the model's author gave it where that is known."""
    placeholders: list[fx.Node] = exported.graph.find_nodes(op="placeholder")
    pairs = zip(placeholders, exported.graph_signature.input_specs, strict=True)
    inputs = {
        node.name: getattr(spec.arg, "value", node.meta.get("val"))
        for node, spec in pairs
        if spec.kind is InputKind.USER_INPUT
    }
    signature = exported.module_call_graph[0].signature
    names = list(inputs)
    arguments = [argument for group in exported.call_spec.in_spec.children() for argument in group.children()]
    position = 0
    # Placeholders are named in lower case, and with a suffix where the name is one of Python's, such as `input`.
    for name, argument in zip((signature and signature.forward_arg_names) or [], arguments, strict=False):
        if argument.is_leaf() and name not in names:
            names[position] = name
        position += argument.num_leaves
    return dict(zip(names, inputs.values(), strict=True))


def _free_axes(inputs: Mapping[str, Any]) -> FreeAxes:
    sizes = {
        (name, axis): expression
        for name, value in inputs.items()
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ())
        if not isinstance(expression := _torch.expression_of(size), int)
    }
    names: dict[sympy.Symbol, sympy.Symbol] = {}
    for place, expression in sorted(sizes.items(), key=lambda item: not item[1].is_Symbol):
        for symbol in expression.free_symbols - names.keys():
            names[symbol] = axis_symbol(*place) if expression.is_Symbol else sympy.Symbol(f"{axis_symbol(*place)}_unit")
    free_axes: FreeAxes = collections.defaultdict(dict)
    for (name, axis), expression in sizes.items():
        free_axes[name][axis] = expression.xreplace(names)
    return dict(free_axes)


def summarize(exported: ExportedProgram) -> Summary:
    names = (operator_name(node) for node in all_calls(exported.graph_module) if not is_getitem(node))
    parameters = [exported.state_dict[name] for name in exported.graph_signature.parameters]
    return Summary(collections.Counter(name.removeprefix("aten::") for name in names), element_count(parameters))
