"""The facts of a TorchScript or ONNX file, which must be loaded for them."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from freezecli.base.file_formats import Format
from freezecli.base.names import join
from freezecli.commands.inspect.exported import exported_facts
from freezecli.commands.inspect.facts import Facts, arrange_facts
from freezecli.core.model import Source
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.freeze.selection import BOOKKEEPING
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import tensors_of
from freezecli.passes.memory import total_bytes
from freezecli.verify.inputs.given import wanted_by
from freezecli.verify.inputs.samples import dtype_name


def gather_facts(source: Source) -> Facts:
    if source.format is Format.EXPORTED:
        return exported_facts(source.path)
    summary = source.summary()
    functions = getattr(getattr(source, "model", None), "functions", {})
    return arrange_facts(
        source.path,
        source.format,
        summary.parameters,
        summary.operators,
        {method: inputs_of(source, method) for method in _methods(source)},
        source.module_classes(),
        list(_attributes(source)),
        [{"name": function.name, "domain": function.domain} for function in functions.values()],
    )


def _methods(source: Source) -> list[str]:
    if not isinstance(source, ScriptSource):
        return ["forward"]
    return [name for name in _torch.methods(source.loaded.module) if not name.startswith("__")]


def inputs_of(source: Source, method: str) -> list[Facts]:
    arguments = source.signature(method) or []
    types = {argument.name: wanted_by(argument) for argument in arguments}
    if isinstance(source, ScriptSource) and source.is_traced and not (hints := source.hints(method)).guessed:
        types = {
            name: f"{dtype_name(dtype)} of shape {list(shape)}" for name, [(shape, dtype)] in hints.candidates.items()
        }
    optional = {argument.name for argument in arguments if not argument.required}
    return [{"name": name, "type": text, "required": name not in optional} for name, text in types.items()]


def _attributes(source: Source) -> Iterator[Facts]:
    if isinstance(source, ScriptSource):
        for name, slot in source.root.attributes():
            if name.rpartition(".")[2] not in BOOKKEEPING:
                yield _attribute(name, slot.kind, slot.value, slot.type.annotation_str)
        for path, holder in source.root.modules():
            constants = {} if holder.class_name.startswith("torch.nn.") else holder.constants
            yield from (_attribute(join(path, name), "constant", value) for name, value in constants.items())
    else:
        for name, value in source.model.graph.initializers.items():  # type: ignore[attr-defined]
            tensor, sizes = value.const_value, list(value.const_value.shape)
            described = {
                "type": f"{tensor.dtype.numpy().name}{sizes}",
                "elements": math.prod(sizes),
                "bytes": tensor.nbytes,
            }
            yield {"name": name, "kind": "initializer", **described}


def _attribute(name: str, kind: str, value: Any, declared: str = "") -> Facts:
    tensors = list(tensors_of(value))
    if isinstance(value, torch.Tensor):
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
    else:
        text = (
            declared if tensors or not isinstance(value, int | float | str | tuple | list | None) else f"{value!r:.60}"
        )
    elements = sum(tensor.numel() for tensor in tensors)
    return {"name": name, "kind": kind, "type": text, "elements": elements, "bytes": total_bytes(tensors)}
