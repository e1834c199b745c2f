"""Fix the free axes of a flat ONNX file, and leave it only some of its outputs."""

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from freezecli.base.errors import UsageError
from freezecli.core.model import FreeAxes, Sample
from freezecli.core.results import choose_results
from freezecli.formats.onnx import flat
from freezecli.formats.onnx.translating.guards import REQUIRES
from freezecli.formats.onnx.translating.model import NEXT_STATE


def fix_axes(model: ir.Model, sample: Sample, still_free: FreeAxes) -> None:
    """Each free axis that is not in `still_free` gets the size that it has in the sample."""
    graph = model.graph
    sizes: dict[str | None, int] = {}
    for value in graph.inputs:
        name = str(value.name)
        if value.shape is None or name not in sample:
            continue
        shape = value.shape.copy()
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) and axis not in still_free.get(name, {}):
                shape[axis] = sizes[size.value] = sample[name].shape[axis]
        value.shape = shape
    if not sizes:
        return
    sizes.pop(None, None)
    for value in [*graph.inputs, *graph.outputs]:
        if value.shape is not None:
            value.shape = ir.Shape([sizes.get(getattr(size, "value", None), size) for size in value.shape])
    _fold_sizes(model)


def _fold_sizes(model: ir.Model) -> None:
    """Our own passes go over the graph once each, but a folded size gives the next shape, and that the next size."""
    from onnxscript import optimizer  # it is slow to import

    # They are left to our passes, which know those that are preserved.
    weights = {value for value in model.graph.initializers.values() if not flat.looks_literal(value)}

    def may_fold(node: ir.Node) -> bool | None:
        """None leaves it to the library."""
        return None if weights.isdisjoint(node.inputs) else False

    flat.infer_shapes_anew(model)
    while optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=may_fold).modified:
        common.RemoveUnusedNodesPass()(model)
        flat.infer_shapes_anew(model)


def keep_outputs(model: ir.Model, patterns: Sequence[str], *, may_lose_checks: bool) -> None:
    """State is always kept."""
    graph = model.graph
    names = [str(value.name) for value in graph.outputs if not str(value.name).startswith(NEXT_STATE)]
    dropped = set(names) - set(choose_results(names, patterns))
    checks = _checks_in(graph)
    for value in [value for value in graph.outputs if value.name in dropped]:
        graph.outputs.remove(value)
    common.RemoveUnusedNodesPass()(model)
    lost = sorted(checks - _checks_in(graph))
    if lost and not may_lose_checks:
        hint = "Give --keep-output when you export the model itself, or add --no-checks."
        raise UsageError(f"--keep-output: the file's check '{lost[0]}' hangs on an output that would go", hint)


def _checks_in(graph: ir.Graph) -> set[str]:
    return {node.name for node in graph.all_nodes() if node.name and node.name.startswith(REQUIRES)}
