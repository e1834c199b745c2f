"""Write an ONNX model with its companion files, and check it."""

import collections
import io
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnx_ir as ir

from freezecli.base.archives import DAMAGE, FETCH_AGAIN, checked_entries
from freezecli.base.errors import UsageError, VerificationError, cause_of
from freezecli.base.file_formats import data_path, state_path
from freezecli.formats.onnx.copying import subgraphs
from freezecli.formats.onnx.running import sessions
from freezecli.formats.onnx.translating.model import STATE
from freezecli.report.data import Signature, Summary, TensorRecord

# Beyond this, weights go to a file of their own, which is written and read without copies in memory.
MOST_INLINE_BYTES = 128 << 20
SMALLEST_EXTERNAL_BYTES = 1024
# A weight can be mapped only from the start of a page.
PAGE_BYTES = 4096
# The first with weights that are no inputs, and the first with functions.
OLDEST_IR_VERSION, FUNCTIONS_IR_VERSION = 4, 8
# Key in a model's metadata: the IR version of an ONNX source, which may use what came with it.
OWN_IR_VERSION = "own_ir_version"


def write_model(model: ir.Model, state: Mapping[str, Any], path: Path) -> None:
    model.ir_version = lowest_ir_version(model)
    weights = [value.const_value for value in model.graph.initializers.values() if value.const_value is not None]
    if sum(tensor.nbytes for tensor in weights) > MOST_INLINE_BYTES:
        layout = {"size_threshold_bytes": SMALLEST_EXTERNAL_BYTES, "alignment": PAGE_BYTES, "align_threshold": 0}
        ir.save(model, path, "protobuf", data_path(path).name, **layout)  # type: ignore[arg-type]
    else:
        ir.save(ir.external_data.load_to_model(model), path, "protobuf")
    if state:
        write_arrays(state, state_path(path))


def lowest_ir_version(model: ir.Model) -> int:
    """A runtime refuses a newer one than it knows, whatever the opset."""
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    features = FUNCTIONS_IR_VERSION if model.functions else OLDEST_IR_VERSION
    return max(
        onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True), features, model.meta.get(OWN_IR_VERSION, 0)
    )


def signature_of(graph: ir.Graph) -> Signature:
    def record(value: ir.Value) -> TensorRecord:
        dtype = value.dtype.numpy().name if isinstance(value.type, ir.TensorType) and value.dtype else str(value.type)
        shape = None if value.shape is None else [each if isinstance(each, int) else each.value for each in value.shape]
        return TensorRecord(str(value.name), dtype, shape)

    return Signature(
        [record(each) for each in graph.inputs if not each.is_initializer()], list(map(record, graph.outputs))
    )


def weight_bytes(graph: ir.Graph) -> dict[str, int]:
    sizes = {}
    for name, value in graph.initializers.items():
        if value.const_value is not None:
            sizes[name] = value.const_value.nbytes
    return sizes


def write_arrays(arrays: Mapping[str, Any], path: Path) -> None:
    """As numpy.savez, but without the time of day, so that two runs give the same bytes."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            buffer = io.BytesIO()
            numpy.save(buffer, sessions.as_array(array))
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), buffer.getvalue())


def check_model(path: Path, *, is_translated: bool) -> None:
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        hint = "Try another --opset. The fault may lie in the translation of the operator named."
        if not is_translated:
            hint = "The source may break the standard there, though onnxruntime runs it. Export from the torch model."
        raise VerificationError(f"the ONNX checker rejects the result: {cause_of(error)}", hint) from error


def summarize(model: ir.Model) -> Summary:
    """Operators are counted as they run: those of a function once for each call."""

    def count(graph: ir.Graph | ir.Function) -> collections.Counter[str]:
        operators: collections.Counter[str] = collections.Counter()
        for node in graph:
            if function := model.functions.get(node.op_identifier()):
                operators += count(function)
            elif node.op_type != "Constant":
                operators[node.op_type] += 1
            for body in subgraphs(node):
                operators += count(body)
        return operators

    return Summary(count(model.graph), sum(map(_parameters_in, model.graph.initializers.values())))


def _parameters_in(weight: ir.Value) -> int:
    """Integers count only where they are a quantized weight."""
    tensor = weight.const_value
    if tensor is None:
        return 0
    if tensor.dtype.is_floating_point() or tensor.dtype in (ir.DataType.INT8, ir.DataType.INT4, ir.DataType.UINT4):
        return tensor.size
    if tensor.dtype is not ir.DataType.UINT8:
        return 0
    return tensor.size * {"int4": 2, "int8": 1}.get(str(weight.name).rpartition("_")[2], 0)


def read_state(path: Path, inputs: Iterable[str | None]) -> dict[str, Any]:
    """A file of that name beside a model without state is somebody else's."""
    if not state_path(path).exists() or not any(str(name).startswith(STATE) for name in inputs):
        return {}
    checked_entries(state_path(path))
    try:
        with numpy.load(state_path(path)) as arrays:
            return dict(arrays)
    except DAMAGE as error:
        raise UsageError(f"cannot read {state_path(path)}: {cause_of(error)}", FETCH_AGAIN) from error
