"""The table of runtimes that `--runtime` can name. The flag's help and the recipe's schema read it.

A row names its code by module, so that reading the table imports no runtime.
"""

from dataclasses import dataclass

# Every ONNX file is verified in it, named or not.
ONNXRUNTIME = "onnxruntime"


@dataclass(frozen=True)
class RuntimeRow:
    name: str
    # The module in `runtimes/`, and the class in it.
    module: str
    cls: str


_ROWS = [
    RuntimeRow("openvino", "openvino", "OpenVino"),
    RuntimeRow("opencv", "opencv", "OpenCv"),
    RuntimeRow("tract", "tract", "Tract"),
    RuntimeRow("onnxruntime-web", "onnxruntime_web", "OnnxRuntimeWeb"),
    RuntimeRow("tensorrt", "tensorrt", "TensorRt"),
]
FURTHER_RUNTIMES = {row.name: row for row in _ROWS}
RUNTIME_NAMES = (ONNXRUNTIME, *FURTHER_RUNTIMES)
