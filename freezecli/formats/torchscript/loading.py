"""Load a TorchScript file for inference on one device, and call it."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from freezecli.base.archives import FETCH_AGAIN
from freezecli.base.errors import UsageError, cause_of
from freezecli.base.operator_libraries import KNOWN_MODULES, UnknownOperator, import_known
from freezecli.core.model import Results, Sample
from freezecli.core.results import fresh_copy
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript._torch import Function, Module, Type

# Those that `_convolution` has before its switches for cuDNN.
CONVOLUTION_ARGUMENTS = 9
UNKNOWN_NAME = re.compile(r"Unknown (?:builtin op: |type name '__torch__\.torch\.classes\.)(\w+)(?:::|\.)(\w+)")


@dataclass(frozen=True)
class Loaded:
    module: Module
    functions: dict[str, Function]
    was_training: bool


def load(path: Path, device: torch.device) -> Loaded:
    module, functions = _with_libraries(path, device)
    _move_device_constants(functions, device)
    if device.type == "cuda":
        follow_precision_settings(functions)
    training = [each for each in modules_in(module) if each.hasattr("training") and each.getattr("training")]
    _move_named_devices(module, device)
    for each in training:
        each.setattr("training", False)
    return Loaded(module, functions, bool(training))


def _with_libraries(path: Path, device: torch.device, tried: Sequence[str] = ()) -> tuple[Module, dict[str, Function]]:
    try:
        return _torch.load(path, device)
    except Exception as error:  # a damaged file raises many kinds
        if not (unknown := UNKNOWN_NAME.search(str(error))):
            hint = f"{FETCH_AGAIN} If a newer torch than {torch.__version__} wrote it, use that one."
            raise UsageError(f"cannot load {path}: {cause_of(error)}", hint) from error
        namespace, name = unknown.groups()
        if namespace in tried or namespace not in KNOWN_MODULES:
            raise UnknownOperator(path, f"{namespace}::{name}") from error
    import_known([namespace])
    return _with_libraries(path, device, [*tried, namespace])


def modules_in(module: Module) -> Iterator[Module]:
    yield module
    for child in _torch.submodules(module).values():
        yield from modules_in(child)


def _move_device_constants(functions: Mapping[str, Function], device: torch.device) -> None:
    """torch's loader moves weights only. A GPU model's deliberate CPU tensors stay on the CPU."""
    constants = [
        node
        for function in functions.values()
        for node in function.graph.findAllNodes("prim::Constant")
        if node.output().type().kind() == "DeviceObjType"
    ]
    for node in [node for node in constants if node.s("value") != "cpu"] or constants:
        node.s_("value", str(device))
    if device.type == "cpu":
        for function in functions.values():
            for node in function.graph.findAllNodes("aten::cuda"):
                node.output().replaceAllUsesWith(node.input())
                node.destroy()


def _move_named_devices(module: Module, device: torch.device) -> None:
    """An attribute such as `self.device = "cuda"`, from which the code makes a device."""
    for each in modules_in(module):
        for name in _torch.text_attributes(each):
            if re.fullmatch(r"cuda(:\d+)?", each.getattr(name)) and each.getattr(name) != device.type:
                each.setattr(name, str(device))


def follow_precision_settings(functions: Mapping[str, Function]) -> None:
    """A traced `_convolution` carries the `allow_tf32` of the day. `convolution` asks torch's settings in each call."""
    for function in functions.values():
        for node in function.graph.findAllNodes("aten::_convolution"):
            with function.graph.insert_point_guard(node):
                result = function.graph.insert("aten::convolution", list(node.inputs())[:CONVOLUTION_ARGUMENTS])
            result.node().copyMetadata(node)
            result.setType(node.output().type())
            node.output().replaceAllUsesWith(result)
            node.destroy()


def find_method(module: Module, dotted: str) -> Function | None:
    *path, name = dotted.split(".")
    for part in path:
        module = _torch.submodules(module).get(part)
        if module is None:
            return None
    return _torch.methods(module).get(name)


def call_arguments(method: Function, sample: Sample) -> list[Any]:
    """A method's arguments in order, nested ones put together from their parts."""
    by_argument: dict[str, Sample] = defaultdict(dict)
    for name, value in sample.items():
        by_argument[name.partition(".")[0]][name] = value
    return [
        nested(each.name, each.type, by_argument[each.name]) if each.name in by_argument else each.default_value
        for each in method.schema.arguments[1:]
    ]


def nested(name: str, script_type: Type, sample: Sample) -> Any:
    kind, parts = script_type.kind(), script_type.containedTypes()
    keys = list(
        dict.fromkeys(each[len(name) + 1 :].partition(".")[0] for each in sample if each.startswith(name + "."))
    )
    if not keys:
        value = sample.get(name)
        wants_number = kind in ("IntType", "FloatType", "BoolType")
        return value.item() if wants_number and isinstance(value, torch.Tensor) else value
    if kind == "OptionalType":
        return nested(name, parts[0], sample)
    if kind == "DictType":
        key_type = int if parts[0].kind() == "IntType" else str
        return {key_type(key): nested(f"{name}.{key}", parts[1], sample) for key in keys}
    if kind == "TupleType":
        return tuple(nested(f"{name}.{index}", part, sample) for index, part in enumerate(parts))
    return [nested(f"{name}.{index}", parts[0], sample) for index in range(len(keys))]


def computes_gradients(graphs: Iterable[_torch.Graph]) -> bool:
    return any(graph.findAllNodes(kind) for graph in graphs for kind in ("aten::grad", "aten::backward"))


class ScriptRunner:
    """`functions` are all those of the module's file, and `entry` is the method that stands in for `forward`."""

    def __init__(
        self, module: Module, functions: Mapping[str, Function], device: torch.device, entry: str = "forward"
    ) -> None:
        self._module = module
        self._entry = entry
        self._python_module = _torch.as_python_module(module)
        self._device = device
        self._computes_gradients = computes_gradients(function.graph for function in functions.values())

    def bind(self, method: str, arguments: Sample) -> Callable[[], Any]:
        method = self._entry if method == "forward" else method
        function = find_method(self._module, method)
        # Calling the module itself runs its hooks too.
        target = self._python_module if method == "forward" or function is None else function
        return functools.partial(target, *call_arguments(function, arguments))

    def prepare(self, method: str, sample: Sample) -> Callable[[], Any]:
        arguments = fresh_copy(sample, self._device)
        if not self._computes_gradients:
            return self.bind(method, arguments)
        # Such a model, a force field for one, needs grad mode, and may count on its caller to mark the inputs.
        for value in arguments.values():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                value.requires_grad_()
        return torch.enable_grad()(self.bind(method, arguments))

    def call(self, method: str, sample: Sample) -> Results:
        with torch.no_grad():
            return Results.of(self.prepare(method, sample)())

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self._python_module.state_dict(keep_vars=True)
