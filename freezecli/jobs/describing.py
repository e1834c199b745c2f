"""What the report says of a written file: its signature, the sizes of its modules, and its row for onnxruntime."""

import collections
from collections.abc import Mapping, Sequence

import torch

from freezecli.base.names import ancestors
from freezecli.core.model import Inputs, Results, Sample, Source
from freezecli.recipe.runtime_table import ONNXRUNTIME
from freezecli.report.data import ModuleRecord, RuntimeRecord, Signature, TensorRecord, Verification
from freezecli.report.verdict import verdict_of
from freezecli.verify.inputs.samples import dtype_name, symbol_sizes

Size = int | str | None


def observed_signature(inputs: Inputs, answers: Sequence[tuple[Sample, Results]]) -> Signature:
    """For a torch file. An output's axis has a number or a name only if every call bore that out."""
    signature = Signature()
    for name, value in inputs.samples[0].items():
        sizes: list[Size] = list(_shape(value))
        for axis, label in inputs.free_axes.get(name, {}).items():
            sizes[axis] = str(label)
        signature.inputs.append(_record(name, value, sizes))
    if not answers:
        return signature
    labels = _labels_by_sizes(inputs, [sample for sample, _ in answers])
    _, first_results = answers[0]
    for name, value in first_results.values.items():
        shapes = [_shape(results.values.get(name)) for _, results in answers]
        sizes = []
        for seen in zip(*shapes, strict=False):
            is_fixed = len(set(seen)) == 1
            sizes.append(seen[0] if is_fixed else labels.get(seen))
        signature.outputs.append(_record(name, value, sizes))
    return signature


def _labels_by_sizes(inputs: Inputs, samples: Sequence[Sample]) -> dict[tuple[int | None, ...], str]:
    """The name of each free axis, by the sizes that it had in these calls. Of two that kept step, the first."""
    calls = [symbol_sizes(sample, inputs.free_axes) for sample in samples]
    labels: dict[tuple[int | None, ...], str] = {}
    for symbol in calls[0]:
        labels.setdefault(tuple(call.get(symbol) for call in calls), str(symbol))
    return labels


def _shape(value: object) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) else ()


def _record(name: str, value: object, sizes: list[Size]) -> TensorRecord:
    if isinstance(value, torch.Tensor):
        return TensorRecord(name, dtype_name(value.dtype), sizes)
    return TensorRecord(name, type(value).__name__, None)


def module_records(source: Source, written: Mapping[str, int] | None) -> list[ModuleRecord]:
    """`written` has the bytes of the file's weights by name, if it names them."""
    before = _by_module(source.weight_bytes())
    after = _by_module(written or {})
    records = []
    for path, cls in source.module_classes().items():
        bytes_after = None if written is None else after[path]
        records.append(ModuleRecord(path, cls, before[path], bytes_after))
    return records


def _by_module(weights: Mapping[str, int]) -> collections.Counter[str]:
    sizes = collections.Counter[str]()
    for name, size in weights.items():
        for path in {"", *ancestors(name)}:
            sizes[path] += size
    return sizes


def onnxruntime_record(verification: Verification) -> RuntimeRecord:
    """Every check so far has run there, but for that of the further runtimes."""
    import onnxruntime  # only jobs that write ONNX load it

    verdict, reason = verdict_of([check for check in verification.checks if check.name != "runtimes"])
    record = RuntimeRecord(ONNXRUNTIME, onnxruntime.__version__, "not_run", reason)
    if verdict != "skipped":
        record.status = verdict
    record.calls = verification.calls
    record.worst = verification.worst
    record.operators = verification.operators
    return record
