"""`--device cuda`: say which nodes of an ONNX file onnxruntime leaves to the CPU. Each costs copies in every call."""

from freezecli.base.names import listing
from freezecli.formats.onnx.flat import SIZE_OPERATORS
from freezecli.formats.onnx.running.sessions import CUDA, file_session, nodes_on_cpu
from freezecli.jobs.checks.staged import Staged

# onnxruntime computes sizes, and the conditions on them, on the CPU by design.
ON_SIZES = SIZE_OPERATORS | {
    *("Shape", "Size", "Expand", "Mod", "Min", "Max", "ReduceMin", "ReduceProd", "Neg", "Where"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"),
}


def check_placement(staged: Staged) -> None:
    session = file_session(staged.written.path, staged.job.source.device, packs_weights=False)
    if CUDA not in session.get_providers():
        return  # opening the file has warned of that
    counts = nodes_on_cpu(session)
    staged.report.runtimes[0].nodes_on_cpu = counts
    costly = [f"{operator} ({count})" for operator, count in counts.items() if operator not in ON_SIZES]
    if costly:
        staged.report.warn(f"onnxruntime runs these nodes on the CPU, not the GPU: {listing(costly)}")
