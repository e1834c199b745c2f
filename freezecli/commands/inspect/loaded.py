"""The facts of a TorchScript or ONNX file, which must be loaded for them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from freezecli.base.file_formats import Format
from freezecli.base.names import join
from freezecli.base.operator_libraries import UnknownOperator, standing_in
from freezecli.commands.inspect.exported import exported_facts
from freezecli.commands.inspect.facts import Attribute, Facts, Input
from freezecli.core.model import Source
from freezecli.formats.torchscript import _torch
from freezecli.formats.torchscript.archive import Archive
from freezecli.formats.torchscript.freeze.selection import BOOKKEEPING
from freezecli.formats.torchscript.source import ScriptSource
from freezecli.formats.torchscript.tree import tensors_of
from freezecli.jobs.choose import load_source
from freezecli.jobs.comparing.files import input_types
from freezecli.passes.memory import total_bytes
from freezecli.recipe.schema import Recipe
from freezecli.verify.inputs.samples import dtype_name


@contextlib.contextmanager
def opened(path: Path, source_format: Format, settings: Recipe) -> Iterator[Source]:
    """The source, only to look at. Operators that nothing has registered are declared for as long as that takes."""
    with contextlib.ExitStack() as stand_ins:
        declared: list[str] = []
        while True:
            try:
                source = load_source(path, source_format, settings.model_copy(update={"device": "cpu"}))
                break
            except UnknownOperator as error:
                if source_format is not Format.TORCHSCRIPT or error.operator in declared:
                    raise
                declared.append(error.operator)
                stand_ins.enter_context(standing_in(error.operator, Archive(path).result_count(error.operator)))
        yield source


def gather_facts(source: Source) -> Facts:
    if source.format is Format.EXPORTED:
        archive = source.archive  # type: ignore[attr-defined]  # a captured model's is a temporary file
        facts = exported_facts(archive.path)
        if archive.path == source.path:
            return facts
        return dataclasses.replace(
            facts,
            path=source.path,
            files=source.files,
            summary=dataclasses.replace(facts.summary, parameters=source.summary().parameters),
            methods={"forward": inputs_of(source, "forward")},
        )
    if isinstance(source, ScriptSource):
        names = [name for name in _torch.methods(source.loaded.module) if not name.startswith("__")]
        attributes, functions = list(_script_attributes(source)), []
    else:
        model = source.model  # type: ignore[attr-defined]  # importing OnnxSource would load onnx for every format
        names = ["forward"]
        attributes = [_initializer(name, value.const_value) for name, value in model.graph.initializers.items()]
        functions = [(function.name, function.domain) for function in model.functions.values()]
    methods = {name: inputs_of(source, name) for name in names}
    return Facts(source.path, source.format, source.summary(), methods, source.module_classes(), attributes, functions)


def inputs_of(source: Source, method: str) -> list[Input]:
    optional = {argument.name for argument in source.signature(method) or [] if not argument.required}
    return [Input(name, text, required=name not in optional) for name, text in input_types(source, method).items()]


def _script_attributes(source: ScriptSource) -> Iterator[Attribute]:
    for name, slot in source.root.attributes():
        if name.rpartition(".")[2] not in BOOKKEEPING:
            yield _attribute(name, slot.kind, slot.value, slot.type.annotation_str)
    for path, holder in source.root.modules():
        if not holder.class_name.startswith("torch.nn."):
            yield from (_attribute(join(path, name), "constant", value) for name, value in holder.constants.items())


def _initializer(name: str, tensor: Any) -> Attribute:
    sizes = list(tensor.shape)
    return Attribute(name, "initializer", f"{tensor.dtype.numpy().name}{sizes}", math.prod(sizes), tensor.nbytes)


def _attribute(name: str, kind: str, value: object, declared: str = "") -> Attribute:
    tensors = list(tensors_of(value))
    text = declared
    if isinstance(value, torch.Tensor):
        text = f"{dtype_name(value.dtype)}{list(value.shape)}"
    elif not tensors and isinstance(value, int | float | str | tuple | list | None):
        text = f"{value!r:.60}"
    return Attribute(name, kind, text, sum(tensor.numel() for tensor in tensors), total_bytes(tensors))
