"""Every onnxruntime session is opened here, so that all keep to the process's limit on threads."""

import collections
import ctypes
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx_ir.tensor_adapters import from_torch_dtype

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
RECORDS_PLACEMENT = "session.record_ep_graph_assignment_info"
# By onnxruntime's names.
BEYOND_NUMPY = {"tensor(bfloat16)": torch.bfloat16, "tensor(float8e4m3fn)": torch.float8_e4m3fn}


def file_session(
    path: Path,
    device: torch.device,
    *,
    packs_weights: bool = True,
    allows_tf32: bool = False,
    saves_memory: bool = False,
) -> onnxruntime.InferenceSession:
    """onnxruntime would start a thread for each core of the machine. torch heeds OMP_NUM_THREADS and the affinity."""
    providers: list[Any] = [CPU]
    options = _options(torch.get_num_threads())
    # A second call of the same sizes would get a further block for all of its tensors.
    options.enable_mem_pattern = not saves_memory
    if device.type == "cuda" and CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA, {"device_id": device.index or 0, "use_tf32": int(allows_tf32)}))
        options.add_session_config_entry(RECORDS_PLACEMENT, "1")
    if not packs_weights:
        options.add_session_config_entry("session.disable_prepacking", "1")
    # Folding the transpose of a tied head would copy it from its mapping, as packing does.
    left_out = ["ConstantFolding"] if saves_memory and not packs_weights else []
    # With its fallback, a failure on the GPU would silently be run again on the CPU, and pass.
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=0, disabled_optimizers=left_out)


def nodes_on_cpu(session: onnxruntime.InferenceSession) -> dict[str, int]:
    """By operator, the commonest first. For a session that records its placement, as one for a GPU does."""
    pieces = [piece for piece in session.get_provider_graph_assignment_info() if piece.ep_name == CPU]
    return dict(collections.Counter(node.op_type for piece in pieces for node in piece.get_nodes()).most_common())


def small_session(model: ir.Model) -> onnxruntime.InferenceSession:
    """For a few nodes, where starting threads would take longer than the work."""
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), _options(1), [CPU])


def piece_session(model: ir.Model) -> onnxruntime.InferenceSession:
    """For a piece of a graph. Several are open at once, so none holds on to the memory of its last call."""
    options = _options(torch.get_num_threads())
    options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options, [CPU])


def runs_opset(opset: int) -> bool:
    node = ir.node(
        "Identity", [x := ir.val("x", ir.DataType.FLOAT, [1])], outputs=[ir.val("y", ir.DataType.FLOAT, [1])]
    )
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": opset}, name="trial")
    try:
        small_session(
            ir.Model(graph, ir_version=onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
        )
    except Exception:  # neither library's errors share a class
        return False
    return True


def prepared(session: onnxruntime.InferenceSession, feeds: Mapping[str, Any]) -> Callable[[], list[torch.Tensor]]:
    """A call on tensors, arrays and numbers. The types that numpy lacks go as OrtValues."""
    if all(each.type not in BEYOND_NUMPY for each in (*session.get_inputs(), *session.get_outputs())):
        arrays = {name: as_array(value) for name, value in feeds.items()}
        return lambda: [torch.from_numpy(numpy.asarray(array)) for array in session.run(None, arrays)]
    values = {name: _as_value(value) for name, value in feeds.items()}
    return lambda: list(map(_as_tensor, session.run_with_ort_values(None, values)))


class BoundCall:
    """A call whose inputs are copied to the device once, and whose results stay there, as torch's do."""

    def __init__(self, session: onnxruntime.InferenceSession, feeds: Mapping[str, Any], device: torch.device) -> None:
        self._session = session
        self._inputs = {name: _as_value(value) for name, value in feeds.items()}
        self._binding = session.io_binding()
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            self._binding.bind_output(output.name, device.type, device.index or 0)

    def __call__(self) -> list[onnxruntime.OrtValue]:
        self._session.run_with_iobinding(self._binding)
        return list(self._binding.get_outputs())


def as_array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, torch.Tensor) else numpy.asarray(value)


def _as_value(value: Any) -> onnxruntime.OrtValue:
    if getattr(value, "dtype", None) not in BEYOND_NUMPY.values():
        return onnxruntime.OrtValue.ortvalue_from_numpy(numpy.array(as_array(value), order="C"))
    bits = value.contiguous().view(torch.uint16 if value.itemsize == 2 else torch.uint8).numpy(force=True)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(from_torch_dtype(value.dtype)))


def _as_tensor(value: onnxruntime.OrtValue) -> torch.Tensor:
    if value.data_type() not in BEYOND_NUMPY:
        return torch.from_numpy(value.numpy().copy())
    tensor = torch.empty(value.shape(), dtype=BEYOND_NUMPY[value.data_type()])
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Idle threads would go on spinning after a call, and slow down whatever is run or timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
