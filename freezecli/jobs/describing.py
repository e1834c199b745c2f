"""What the report says of a written file: its signature, and the sizes of its modules."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from freezecli.base.file_formats import Format
from freezecli.base.names import ancestors
from freezecli.core.model import Inputs, Results, Sample, Source
from freezecli.report.data import ModuleRecord, Signature, TensorRecord
from freezecli.verify.inputs.samples import dtype_name, symbol_sizes


def observed_signature(inputs: Inputs, answers: Sequence[tuple[Sample, Results]]) -> Signature:
    """For a torch file. An output's axis has a number or a name only if every call bore that out."""
    signature = Signature()
    for name, value in inputs.samples[0].items():
        free = inputs.free_axes.get(name, {})
        sizes = [str(free[axis]) if axis in free else size for axis, size in enumerate(getattr(value, "shape", ()))]
        signature.inputs.append(_record(name, value, sizes))
    calls = [symbol_sizes(sample, inputs.free_axes) for sample, _ in answers]
    labels = {tuple(call.get(symbol) for call in calls): str(symbol) for symbol in reversed(calls[0] if calls else {})}
    for name, value in answers[0][1].values.items() if answers else ():
        shapes = [tuple(getattr(results.values.get(name), "shape", ())) for _, results in answers]
        sizes = [seen[0] if len(set(seen)) == 1 else labels.get(seen) for seen in zip(*shapes, strict=False)]
        signature.outputs.append(_record(name, value, sizes))
    return signature


def _record(name: str, value: Any, sizes: list[Any]) -> TensorRecord:
    if isinstance(value, torch.Tensor):
        return TensorRecord(name, dtype_name(value.dtype), sizes)
    return TensorRecord(name, type(value).__name__, None)


def module_records(source: Source, written: Mapping[str, int] | None) -> list[ModuleRecord]:
    """`written` has the bytes of the file's weights by name, if it names them."""
    before, after = _by_module(_weight_bytes(source)), _by_module(written or {})
    return [
        ModuleRecord(path, cls, before[path], None if written is None else after[path])
        for path, cls in source.module_classes().items()
    ]


def _weight_bytes(source: Any) -> dict[str, int]:
    if source.format is Format.ONNX:  # whose weights would be read whole
        return {name: each.const_value.nbytes for name, each in source.model.graph.initializers.items()}
    tensors = source.weights().items()
    return {name: each.numel() * each.element_size() for name, each in tensors if isinstance(each, torch.Tensor)}


def _by_module(weights: Mapping[str, int]) -> collections.Counter[str]:
    sizes = collections.Counter[str]()
    for name, size in weights.items():
        for path in {"", *ancestors(name)}:
            sizes[path] += size
    return sizes
