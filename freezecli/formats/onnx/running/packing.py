"""Decide whether onnxruntime may pre-pack a file's weights, which copies them from their mapping into memory."""

from pathlib import Path

import onnx
from onnx import TensorProto

from freezecli.base.file_formats import data_path

MOST_PACKED_BYTES = 256 << 20
QUANTIZED = (TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8, TensorProto.UINT8)


def is_better_left_mapped(path: Path) -> bool:
    """Whether it has large weights in a file of their own, and computes the same with them as they are.

    Quantized weights that are not packed go through other kernels, which round less than those that users get.
    """
    if not data_path(path).is_file() or data_path(path).stat().st_size <= MOST_PACKED_BYTES:
        return False
    weights = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    return not any(weight.data_type in QUANTIZED and len(weight.dims) > 1 for weight in weights)
