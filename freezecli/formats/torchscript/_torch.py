"""torch's private names for TorchScript. From 2.16 on there are no public ones."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import _C
from torch.jit import _recursive, _state

from freezecli.base._torch import Schema, unoptimized

Block: TypeAlias = _C.Block
Node: TypeAlias = _C.Node
Value: TypeAlias = _C.Value
# torch's stubs for these lack most of what we call, such as `containedTypes`, `qualified_name` and `getattr`.
Type: TypeAlias = Any
Module: TypeAlias = Any
Function: TypeAlias = Any

if TYPE_CHECKING:

    class Graph(_C.Graph):
        """torch's stub, with the methods that it leaves out."""

        def insert(self, kind: str, inputs: list[Value]) -> Value: ...
        def insertConstant(self, value: object) -> Value: ...
        def findAllNodes(self, kind: str) -> list[Node]: ...
        def createClone(self, node: Node, inputs: Callable[[Value], Value]) -> Node: ...
        def copy(self) -> "Graph": ...
else:
    Graph = _C.Graph

INT, STRING = _C.IntType.get(), _C.StringType.get()
DRAFT_MARK = rb"(___torch_mangle_\d+)_draft\d+"
_marks = itertools.count()
OPTIONAL_NUMBERS = _C.ListType(_C.OptionalType(_C.NumberType.get()))


def load(origin: Path | bytes, device: torch.device) -> tuple[Module, dict[str, Function]]:
    """A module, and every function and method of its file by qualified name."""
    unit: Any = _C.CompilationUnit()
    if isinstance(origin, bytes):
        module = _C.import_ir_module_from_buffer(unit, origin, device, {}, False)
    else:
        module = _C.import_ir_module(unit, str(origin), device, {}, False)
    return module, {function.qualified_name: function for function in unit.get_functions()}


def as_python_module(module: Module) -> torch.nn.Module:
    """What torch.jit.load returns: calling it runs the hooks too."""
    return _recursive.wrap_cpp_module(module)


def type_of(module: Module) -> Type:
    return module._type()


def is_module(value: object) -> bool:
    return isinstance(value, _C.ScriptModule)


def submodules(module: Module) -> dict[str, Module]:
    return dict(_C.ModuleDict(module).items())


def methods(module: Module) -> dict[str, Function]:
    return {name: module._get_method(name) for name in module._method_names()}


def hooks(module: Module) -> tuple[list[Function], list[Function]]:
    return list(module._get_forward_pre_hooks()), list(module._get_forward_hooks())


@functools.cache
def parse_schema(text: str) -> Schema | None:
    return None if text == "(no schema)" else _C.parse_schema(text)


def new_graph() -> Graph:
    return _C.Graph()


def list_type(element: Type) -> Type:
    return _C.ListType(element)


def tuple_type(elements: Sequence[Type]) -> Type:
    return _C.TupleType(list(elements))


def as_callable(graph: Graph) -> Callable[..., Any]:
    function = _C._create_function_from_graph("function", graph)

    def call(*arguments: Any) -> Any:
        with unoptimized():
            return function(*arguments)

    return call


def compile_graph(source: str) -> Graph:
    unit: Any = _C.CompilationUnit(source)
    [function] = unit.get_functions()
    return function.graph.copy()


def inline_calls(graph: Graph) -> None:
    _C._jit_pass_inline(graph)
    while graph.findAllNodes("prim::fork"):
        _C._jit_pass_inline_fork_wait(graph)
        _C._jit_pass_inline(graph)


def resolve_constant_branches(graph: Graph) -> None:
    _C._jit_pass_constant_propagation_immutable_types(graph)


def remove_dead_nodes(graph: Graph) -> None:
    _C._jit_pass_dce(graph)


def class_namer(taken: Iterable[str]) -> Callable[[str], str]:
    """Names for new classes that are the same in every process.

    torch would number a class by what else the process has defined. These names are unique in the process through a
    mark, which `save` removes.
    """
    used = [int(number) for name in taken for number in re.findall(r"___torch_mangle_(\d+)", name)]
    numbers = itertools.count(max(used, default=-1) + 1)
    mark = next(_marks)

    def qualified(name: str) -> str:
        *package, cls = name.removeprefix("__main__.").split(".")
        return ".".join(["__torch__", *package, f"___torch_mangle_{next(numbers)}_draft{mark}", cls])

    return qualified


def new_module(
    name: str, types: Mapping[str, Type], kinds: Mapping[str, str], children: Mapping[str, Module]
) -> Module:
    """Make a module of a class of its own. Its attributes have these types and kinds, and are left unset."""
    builder = _C.ConcreteModuleTypeBuilder(type("Frozen", (torch.nn.Module,), {"_jit_override_qualname": name}))
    for attribute, script_type in types.items():
        builder.add_attribute(attribute, script_type, kinds[attribute] == "parameter", kinds[attribute] == "buffer")
    builder.add_attribute("training", _C.BoolType.get(), False, False)
    for child_name, child in children.items():
        builder.add_module(child_name, _C.ConcreteModuleType.from_jit_type(child._type()))
    module = _C._create_module_with_type(builder.build().jit_type)
    for child_name, child in {"training": False, **children}.items():
        module.setattr(child_name, child)
    return module


def declare_method(module: Module, header: str, types: Mapping[str, Type]) -> Graph:
    """Add a method that has only a signature, and return its graph for filling in."""
    stand_ins = {name: type(name, (), {}) for name in types}
    names = {"torch": torch, "inf": math.inf, "nan": math.nan, "Exception": Exception, **stand_ins}
    # The compiler asks Python what an annotation means, and accepts any class that is registered as scripted.
    _state._script_classes.update({stand_ins[name]: script_type for name, script_type in types.items()})
    try:
        concrete_type = _C.ConcreteModuleType.from_jit_type(module._type())
        module._define(concrete_type, f"{header}\n  raise Exception()\n", names.get)
    finally:
        for stand_in in stand_ins.values():
            del _state._script_classes[stand_in]
    return module._get_method(module._method_names()[-1]).graph


def save(module: Module, extra_files: Mapping[str, bytes], path: Path) -> None:
    """Save without the debug records, which hold the author's source code and its paths."""
    folder = path.parent / "torchscript"
    folder.mkdir()
    # torch names the folder inside an archive after the file, so both files are called the same in every run.
    verbose, final = folder / "verbose", folder / "model"
    module.save(str(verbose), dict(extra_files))
    reader, writer = _C.PyTorchFileReader(str(verbose)), _C.PyTorchFileWriter(str(final))
    for name in reader.get_all_records():
        if not name.endswith((".debug_pkl", ".data/serialization_id")):
            data = reader.get_record(name)
            if name.startswith("code/") or name in ("data.pkl", "constants.pkl"):
                name = re.sub(DRAFT_MARK, rb"\1", name.encode()).decode()
                data = re.sub(DRAFT_MARK, rb"\1", data)
            writer.write_record(name, data, len(data))
    writer.write_end_of_file()
    del reader, writer
    final.replace(path)
    verbose.unlink()
    folder.rmdir()


def to_bytes(module: Module) -> bytes:
    return bytes(module.save_to_buffer())


def text_attributes(module: Module) -> list[str]:
    attributes = _C.ConcreteModuleType.from_jit_type(module._type()).get_attributes()
    return [name for name, (kind, _) in attributes.items() if kind.kind() == "StringType"]


def mkldnn_buffers(module: Module) -> dict[str, torch.Tensor]:
    return {name: each for name, each in _C.BufferDict(module).items() if getattr(each, "is_mkldnn", False)}
