"""A TorchScript file as the source of a job."""

import collections
import copy
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from freezecli.base import mapping
from freezecli.base._torch import pytree
from freezecli.base.errors import UnsupportedError, UsageError
from freezecli.base.file_formats import Format
from freezecli.base.names import did_you_mean, join, listing, module_label
from freezecli.core.model import TORCHSCRIPT, UNNAMED, Argument, Decoder, Hints, Runner
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Graph, Type
from freezecli.formats.torchscript.archive import Archive
from freezecli.formats.torchscript.dense import make_dense
from freezecli.formats.torchscript.first_layers import suggest_shapes
from freezecli.formats.torchscript.graph import FORMALITIES, constant_of, constants_by_name, module_path, walk
from freezecli.formats.torchscript.loading import Loaded, ScriptRunner, find_method, load
from freezecli.formats.torchscript.paging import page_out
from freezecli.formats.torchscript.tree import Holder, read_tree, tensors_of
from freezecli.passes.effects import follows_training_mode, training_operator
from freezecli.passes.memory import bytes_by_name, element_count, view_key
from freezecli.report.data import Summary

ARGUMENT_KINDS = {
    "TensorType": "tensor",
    "IntType": "int",
    "FloatType": "float",
    "BoolType": "bool",
    "StringType": "str",
}
TRAINING_OPERATORS = ("dropout", "batch_norm")


class ScriptSource:
    format = Format.TORCHSCRIPT
    engine = TORCHSCRIPT
    decoder: Decoder | None = None
    maps_its_loads = False

    def __init__(self, path: Path, device: torch.device, *, stays_unchanged: bool = True) -> None:
        self.path = path
        self.files = [path]
        self.device = device
        # Jobs read this load and build on its tensors, but never run it.
        self.loaded: Loaded = load(path, device)
        make_dense(self.loaded)
        self.archive = Archive(path)
        self.root: Holder = read_tree(self.loaded.module, self.archive)
        # The method that stands in for `forward`.
        self.entry = "forward"
        self._inlined: dict[str, Graph] = {}
        if stays_unchanged and device.type == "cpu" and path.stat().st_size >= mapping.LARGE_MODEL_BYTES:
            page_out(tensors_of(self.root), path)

    def entered_at(self, method: str) -> "ScriptSource":
        """The same load, with another method as its `forward`."""
        if find_method(self.loaded.module, method) is None:
            names = [join(path, name) for path, holder in self.root.modules() for name in _torch.methods(holder.handle)]
            own = listing([name for name in names if "." not in name and not name.startswith("__")]) or "none"
            raise UsageError(
                f"{self.path} has no method '{method}'", f"{did_you_mean(method, names)}Its methods: {own}."
            )
        twin = copy.copy(self)
        twin.entry = method
        return twin

    def _named(self, method: str) -> str:
        return self.entry if method == "forward" else method

    def signature(self, method: str) -> list[Argument] | None:
        function = find_method(self.loaded.module, self._named(method))
        if function is None:
            return None
        return [_argument(each.name, each.type, each.has_default_value()) for each in function.schema.arguments[1:]]

    def hints(self, method: str) -> Hints:
        arguments = self.signature(method) or []
        traced = self.archive.traced_inputs(self._named(method))
        if traced is not None and len(traced) == len(arguments):
            leaves: list[tuple[str, torch.Tensor]] = []
            for argument, value in zip(arguments, traced, strict=True):
                leaves += _named_tensors(argument.name, value)
            return Hints(candidates={name: [(tuple(tensor.shape), tensor.dtype)] for name, tensor in leaves})
        graph = self.inlined(method)
        owner = dict(self.root.modules())[self._named(method).rpartition(".")[0]]
        pairs = zip(arguments, list(graph.inputs())[1:], strict=True)
        tensors = {argument.name: value for argument, value in pairs if argument.kind == "tensor" and argument.required}
        return Hints(candidates=suggest_shapes(graph, owner, tensors), guessed=True)

    def runner(self) -> Runner:
        loaded = load(self.path, self.device)
        return ScriptRunner(loaded.module, loaded.functions, self.device, self.entry)

    reference = runner

    def weight_bytes(self) -> dict[str, int]:
        return bytes_by_name(self.weights())

    def summary(self) -> Summary:
        parameters = [slot.value for _, slot in self.root.attributes() if slot.kind == "parameter"]
        return summarize(map(self.inlined, self._entry_methods()), parameters)

    def module_classes(self) -> dict[str, str]:
        """Freezing leaves modules only to hold attributes. Without methods they are no hierarchy."""
        modules = dict(self.root.modules())
        is_frozen = not any(_torch.methods(holder.handle) for path, holder in modules.items() if path)
        return {path: holder.class_name for path, holder in modules.items() if not (path and is_frozen)}

    def for_passes(self, may_write: bool) -> "ScriptSource":
        """A custom pass may write to tensors, so it gets a load of its own."""
        if not may_write:
            return self
        own = ScriptSource(self.path, self.device, stays_unchanged=False)
        own.entry = self.entry
        return own

    def checker(self) -> None:
        return None

    def weights(self) -> dict[str, torch.Tensor]:
        """The constants in the code have no names, and are numbered."""
        named = {
            f"{name}.{index}" if index else name: tensor
            for name, slot in self.root.attributes()
            for index, tensor in enumerate(tensors_of(slot.value))
        }
        graphs = map(self.inlined, self._entry_methods())
        constants = (constant_of(node.output()) for each in graphs for node in each.findAllNodes("prim::Constant"))
        distinct = {view_key(each): each for each in constants if isinstance(each, torch.Tensor)}
        return named | {f"{UNNAMED}{index}": tensor for index, tensor in enumerate(distinct.values())}

    def _entry_methods(self) -> list[str]:
        return ["forward"] if self.signature("forward") is not None else list(_torch.methods(self.loaded.module))

    def extra_files(self) -> dict[str, bytes]:
        return self.archive.extra_files

    @property
    def is_traced(self) -> bool:
        return self.archive.traced_inputs("forward") is not None

    def inlined(self, method: str) -> Graph:
        """A method's graph with its calls inlined, for reading only."""
        method = self._named(method)
        if method not in self._inlined:
            function = find_method(self.loaded.module, method)
            assert function is not None
            self._inlined[method] = function.graph.copy()
            _torch.inline_calls(self._inlined[method])
        return self._inlined[method]

    def check_mode(self, warn: Callable[[str], None]) -> None:
        """A trace keeps for good what the model did while it was recorded; scripted code asks `self.training`."""
        found: dict[str, str] = {}
        traced_in_training = self.is_traced and self.loaded.was_training
        nodes = [] if self.signature("forward") is None else self.inlined("forward").nodes()
        for node in nodes:
            if any(word in node.kind() for word in TRAINING_OPERATORS):
                classes = re.findall(r"\((?!UNKNOWN)(\w+)\)", node.getModuleHierarchy())
                is_proof = traced_in_training or any(map(follows_training_mode, classes[-1:]))
                if is_proof and (description := training_operator(node.kind(), constants_by_name(node))):
                    found.setdefault(description, module_path(node))
        if found:
            operators = ", ".join(f"{description} in {module_label(path)}" for description, path in found.items())
            hint = "Trace it again in eval mode: torch.jit.trace(model.eval(), example_inputs)"
            raise UnsupportedError(f"{self.path} was traced in training mode: it has {operators}", hint)
        if self.loaded.was_training and not self.is_traced:
            warn("the model was saved in training mode and has been switched to eval")


def _argument(name: str, script_type: Type, has_default: bool) -> Argument:
    is_optional = script_type.kind() == "OptionalType"
    inner = script_type.containedTypes()[0] if is_optional else script_type
    kind: Any = ARGUMENT_KINDS.get(inner.kind(), "nested")
    return Argument(name, kind, required=not (has_default or is_optional))


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in an argument, named as in a sample: `state.0` or `features.image`."""
    for path, leaf in pytree.tree_leaves_with_path(value):
        if isinstance(leaf, torch.Tensor):
            yield ".".join([name, *map(_step_name, path)]), leaf


def _step_name(step: object) -> str:
    """A traced input is unpickled into lists, tuples and dictionaries only."""
    if isinstance(step, pytree.SequenceKey):
        return str(step.idx)
    assert isinstance(step, pytree.MappingKey)
    return str(step.key)


def summarize(graphs: Iterable[Graph], parameters: Iterable[Any]) -> Summary:
    kinds = (node.kind() for graph in graphs for node in walk(graph))
    operators = collections.Counter(kind.partition("::")[2] for kind in kinds if kind not in FORMALITIES)
    return Summary(operators, element_count(each for each in parameters if isinstance(each, torch.Tensor)))
