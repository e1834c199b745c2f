"""A model file's modules, classes, inputs and attributes, as the plain data that `inspect --json` prints."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import torch

from freezecli.exported.source import ExportedSource
from freezecli.inputs.given import wanted_by
from freezecli.inputs.samples import dtype_name
from freezecli.model import Source
from freezecli.names import join
from freezecli.rewrites.memory import total_bytes
from freezecli.torchscript import _torch
from freezecli.torchscript.freeze.selection import BOOKKEEPING
from freezecli.torchscript.source import ScriptSource
from freezecli.torchscript.tree import tensors_of

Facts = dict[str, Any]


def gather_facts(source: Source) -> Facts:
    summary = source.summary()
    classes = source.module_classes()
    attributes = list(_attributes(source))
    parameters: collections.Counter[str] = collections.Counter()
    for attribute in (each for each in attributes if each["kind"] in ("parameter", "initializer")):
        parts = attribute["name"].split(".")
        parameters.update({".".join(parts[:length]): attribute["elements"] for length in range(len(parts))})
    functions = getattr(getattr(source, "model", None), "functions", {})
    return {
        "path": str(source.path),
        "format": str(source.format),
        "bytes": source.path.stat().st_size,
        "parameters": summary.parameters,
        "nodes": summary.nodes,
        "operators": summary.operators,
        "methods": {method: _inputs(source, method) for method in _methods(source)},
        "modules": [{"path": path, "class": cls, "parameters": parameters[path]} for path, cls in classes.items()],
        "classes": _classes(classes),
        "attributes": attributes,
        "functions": [{"name": function.name, "domain": function.domain} for function in functions.values()],
    }


def _methods(source: Source) -> list[str]:
    if not isinstance(source, ScriptSource):
        return ["forward"]
    return [name for name in _torch.methods(source.loaded.module) if not name.startswith("__")]


def _inputs(source: Source, method: str) -> list[Facts]:
    arguments = source.signature(method) or []
    types = {argument.name: wanted_by(argument) for argument in arguments}
    if isinstance(source, ScriptSource) and source.is_traced and not (hints := source.hints(method)).guessed:
        types = {
            name: f"{dtype_name(dtype)} of shape {list(shape)}" for name, [(shape, dtype)] in hints.candidates.items()
        }
    optional = {argument.name for argument in arguments if not argument.required}
    return [{"name": name, "type": text, "required": name not in optional} for name, text in types.items()]


def _classes(classes: dict[str, str]) -> list[Facts]:
    """A class is worth selecting as a function if it repeats and is more than one of torch's own layers."""
    counts = collections.Counter(cls for path, cls in classes.items() if path and cls)
    return [
        {
            "name": cls.rpartition(".")[2],
            "qualified_name": cls,
            "count": count,
            "worth_selecting": count > 1 and (not cls.startswith("torch.nn.") or ".transformer." in cls),
        }
        for cls, count in counts.most_common()
    ]


def _attributes(source: Source) -> Iterator[Facts]:
    if isinstance(source, ScriptSource):
        for name, slot in source.root.attributes():
            if name.rpartition(".")[2] not in BOOKKEEPING:
                yield _attribute(name, slot.kind, slot.value, slot.type.annotation_str)
        for path, holder in source.root.modules():
            constants = {} if holder.class_name.startswith("torch.nn.") else holder.constants
            yield from (_attribute(join(path, name), "constant", value) for name, value in constants.items())
    elif isinstance(source, ExportedSource):
        exported = source.exported
        kinds = dict.fromkeys(exported.graph_signature.buffers, "buffer")
        kinds |= dict.fromkeys(exported.graph_signature.parameters, "parameter")
        for name, tensor in {**exported.state_dict, **exported.constants}.items():
            yield _attribute(name, kinds.get(name, "constant"), tensor)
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
