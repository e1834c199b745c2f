"""The error for a fault that nothing mends, and the files that go into a bug report."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy
import onnx_ir as ir

from freezecli.base.destination import companions
from freezecli.base.errors import VerificationError
from freezecli.base.file_formats import Format
from freezecli.base.names import counted, listing, module_label
from freezecli.base.staging import is_same_file, publish, staged
from freezecli.formats.onnx import files
from freezecli.formats.onnx.translating.emitter import OPERATOR
from freezecli.jobs.porting.locating import Fault
from freezecli.jobs.porting.trials import Symptom, Trials
from freezecli.report.data import RuntimeRecord
from freezecli.runtimes.further import Array
from freezecli.verify.compare import Tolerance

MOST_NAMED_OPERATORS = 6


def module_of(node: ir.Node) -> str | None:
    """None where the graph does not say."""
    scope = node.meta.get("scope")
    if scope is None:
        return None
    return str(scope[-1].path) if scope else ""


def fault_error(fault: Fault, module: str | None, operator: str | None = None) -> VerificationError:
    node = fault.node
    operator = operator or node.meta.get(OPERATOR)
    what = f"`{operator}` (ONNX's {node.op_type})" if operator else f"`{node.op_type}`"
    place = f"node '{node.name}'" if module is None else module_label(module)
    counts = collections.Counter(inner.op_type for inner in fault.model.graph if inner.op_type != "Constant")
    graph = f"{counted(counts.total(), 'node')}: {listing(list(counts), MOST_NAMED_OPERATORS)}"
    return VerificationError(
        f"{fault.runtime} {fault.failure.symptom} {what} in {place}: {fault.failure.detail}",
        f"The smallest graph that shows it has {graph}.",
    )


def advice_on(fault: Fault) -> str:
    ways = ["another --opset"]
    has_free_axes = any(value.shape and not value.shape.is_static() for value in fault.model.graph.inputs)
    if has_free_axes and fault.failure.symptom is not Symptom.OBJECTS:
        ways.insert(0, "fixed sizes in --input")
    return f"No other form of it passes. Try {' or '.join(ways)}, or replace the operator in the model."


def save_fault(
    fault: Fault, trials: Trials, record: RuntimeRecord, reports: Sequence[Path], read: Sequence[Path]
) -> str:
    """Save the graph and its inputs beside the first report. Returns a sentence that says so."""
    if not reports:
        return "Add --report FILE to have it saved beside that, with its inputs."
    path = reports[0].with_name(f"{reports[0].stem}.{fault.runtime}-fault.onnx")
    if any(is_same_file(path, other) for other in read):
        return f"It was not saved, since that would overwrite {path}."
    made_up = _with_made_up_floats(fault, trials)
    shown = made_up or fault
    arrays = dict(shown.feeds)
    expected = trials.in_onnxruntime(shown.model, shown.feeds) or []
    for value, array in zip(shown.model.graph.outputs, expected, strict=False):
        arrays[f"expected.{value.name}"] = array
        value.type = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        value.shape = ir.Shape([None] * array.ndim)
    inputs_path = path.with_suffix(".npz")
    with staged(path) as stage:
        files.write_model(shown.model, {}, stage)
        files.write_arrays(arrays, stage.with_name(inputs_path.name))
        publish(stage, path, [inputs_path, *companions(path, Format.ONNX)])
    record.smallest_graph = [str(path), str(inputs_path)]
    saved = f"It is saved as {path}, with its inputs and onnxruntime's results in {inputs_path.name}"
    if made_up:
        return f"{saved}. Its floats are made up."
    return f"{saved}. They hold values from your model and inputs, so look before you share them."


def _with_made_up_floats(fault: Fault, trials: Trials) -> Fault | None:
    """A bug report is public, and the weights and inputs may not be. None if only the real ones show the failure."""
    generator = numpy.random.default_rng(0)

    def made_up(array: Array) -> Array:
        if array.dtype.kind != "f":
            return array
        return numpy.asarray(generator.standard_normal(array.shape), array.dtype)

    model = fault.model.clone()
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.const_value = ir.tensor(made_up(value.const_value.numpy()), name=value.name)
    feeds = {name: made_up(array) for name, array in fault.feeds.items()}
    failure = trials.failure(model, feeds, Tolerance())
    if failure is None or not failure.is_like(fault.failure):
        return None
    return Fault(fault.runtime, failure, model, feeds, fault.node)
