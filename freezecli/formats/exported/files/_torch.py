"""torch's private names for reading and writing exported programs: its deserialiser, and its registry of types."""

import contextlib
import functools
import re
import types
import typing
from collections.abc import Container, Hashable, Iterator
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import sympy
import torch
from torch import fx
from torch._export.serde import schema, serialize
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.export import ExportedProgram

from freezecli.base._torch import pytree
from freezecli.formats.exported.files.document import Json, graphs_in, module_stack
from freezecli.formats.exported.files.schema import converter_for


def dtype_from_code(code: int) -> torch.dtype:
    return serialize.deserialize_scalar_type(code)


def deserialize(
    document: Json, state_dict: dict[str, Any], constants: dict[str, Any], examples: Any
) -> ExportedProgram:
    """Build a program from the JSON of an archive. Its graph modules must be compiled before they are called."""
    stacks = _take_module_stacks(document)
    program = converter_for(schema.ExportedProgram)(document)
    graph = program.graph_module.graph
    inputs = {id(graph.tensor_values[each.as_tensor.name]) for each in graph.inputs if each.type == "as_tensor"}
    # torch 2.11 to 2.16 compile each graph twice while loading, with no way to ask them not to. Few are ever called.
    with _repeats_parsed_once(inputs), mock.patch.object(fx.GraphModule, "recompile", lambda _: None):
        exported = serialize.ExportedProgramDeserializer().deserialize(program, state_dict, constants, examples)
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            for number in node.meta.pop("nn_module_stack", ()):
                node.meta["nn_module_stack"] = dict(module_stack(stacks[int(number)]))
    return exported


def _take_module_stacks(document: Json) -> list[str]:
    """Put a number in place of each node's module stack: torch parses them slowly, and fails on some names."""
    stacks: dict[str, int] = {}
    for graph in graphs_in(document["graph_module"]["graph"]):
        for metadata in (node["metadata"] for node in graph["nodes"]):
            metadata.pop("from_node", None)
            if text := metadata.get("nn_module_stack"):
                metadata["nn_module_stack"] = f"{stacks.setdefault(text, len(stacks))},path,class"
    return list(stacks)


def save_program(program: ExportedProgram, file: Path | BinaryIO, extra_files: dict[str, str] | None = None) -> None:
    """torch.export.save."""
    # Most of the time of torch 2.11 to 2.16 goes to sorting a copy of the graph as a test of themselves, to printing
    # the graph for a log that is off, and to spelling out the same few sizes.
    with (
        mock.patch.object(serialize, "canonicalize", lambda *_, **__: None),
        mock.patch.object(fx.GraphModule, "print_readable", lambda *_, **__: ""),
        mock.patch.object(sympy.printing.repr, "srepr", functools.lru_cache(None, typed=True)(sympy.srepr)),
    ):
        torch.export.save(program, file, extra_files=extra_files)


def load_with_torch(file: BinaryIO) -> ExportedProgram:
    """torch.export.load. Every node, tensor and weight is made by torch's own code."""
    # torch 2.11 to 2.16 read the schema's annotations anew for each value in the file, and parse each size anew.
    type_hints = functools.cache(lambda cls: typing.get_type_hints(cls, vars(schema)))
    hints = types.SimpleNamespace(**vars(typing) | {"get_type_hints": lambda cls, **_: type_hints(cls)})
    with _sizes_parsed_once(), mock.patch.object(serialize, "typing", hints):
        return torch.export.load(file)


def _sizes_parsed_once() -> contextlib.AbstractContextManager[object]:
    parser = serialize.GraphModuleDeserializer
    return mock.patch.object(parser, "_parse_sym_expr", functools.cache(parser._parse_sym_expr))


@contextlib.contextmanager
def _repeats_parsed_once(unshared: Container[int]) -> Iterator[None]:
    """Cache the sizes and fake tensors that repeated layers describe again and again.

    torch 2.11 to 2.16 have no such cache, and make their parser themselves from a class that cannot be subclassed.
    Equal fake tensors share memory, but for those whose descriptions have their id in `unshared`.
    """
    parser = serialize.GraphModuleDeserializer
    read_tensor = parser.deserialize_tensor_meta
    fakes: dict[Hashable, FakeTensor] = {}

    def tensor(self: Any, meta: Any) -> FakeTensor:
        if id(meta) in unshared:
            return read_tensor(self, meta)
        sizes = [
            getattr(size.value, "expr_str", size.value) for size in (*meta.sizes, *meta.strides, meta.storage_offset)
        ]
        key = meta.dtype, meta.layout, meta.requires_grad, meta.device.type, meta.device.index, *sizes
        if key not in fakes:
            fakes[key] = read_tensor(self, meta)
        with in_kernel_invocation_manager(self.fake_tensor_mode):
            return FakeTensor(self.fake_tensor_mode, fakes[key].detach(), fakes[key].fake_device)

    with (
        _sizes_parsed_once(),
        mock.patch.object(parser, "deserialize_tensor_meta", tensor),
    ):
        yield


def is_type_registered(name: str) -> bool:
    return name in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


def register_namedtuple(cls: type, name: str) -> None:
    pytree._register_namedtuple(cls, serialized_type_name=name)


def is_harmless_operator(name: str) -> bool:
    """For `torch.ops.namespace.operator.overload`: each step is what it should be, and no argument names a file.

    torch looks the name up attribute by attribute, which could also lead to a method such as `load_library`. A name
    that leads nowhere is harmless: loading then reports an unknown operator.
    """
    namespace, operator, *overload = name.split(".")[2:]
    space = getattr(torch.ops, namespace, None)
    if namespace != "higher_order" and not isinstance(space, torch._ops._OpNamespace):
        return False
    found = getattr(space, operator, None)
    if not isinstance(found, torch._ops.OpOverloadPacket):
        return found is None or (isinstance(found, torch._ops.HigherOrderOperator) and not overload)
    if overload and overload[0] not in found.overloads():
        return not hasattr(found, overload[0])
    arguments = [each for name in found.overloads() for each in getattr(found, name)._schema.arguments]
    texts = [each.name for each in arguments if "str" in str(each.type)]
    return operator != "load_tensor" and not any(re.search("file|path|dir", each) for each in texts)
