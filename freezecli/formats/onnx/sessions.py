"""Every onnxruntime session is opened here, so that all keep to the process's limit on threads."""

from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime
import torch

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def file_session(path: Path, device: torch.device) -> onnxruntime.InferenceSession:
    """onnxruntime would start a thread for each core of the machine. torch heeds OMP_NUM_THREADS and the affinity."""
    providers: list[Any] = [CPU]
    if device.type == "cuda" and CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (CUDA, {"device_id": device.index or 0, "use_tf32": 0}))
    return onnxruntime.InferenceSession(path, _options(torch.get_num_threads()), providers)


def small_session(model: ir.Model) -> onnxruntime.InferenceSession:
    """For a few nodes, where starting threads would take longer than the work."""
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), _options(1), [CPU])


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    # Idle threads would go on spinning after a call, and slow down whatever is run or timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
