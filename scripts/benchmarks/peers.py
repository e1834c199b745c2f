"""Other tools' ONNX files for a benchmark model: `python -m benchmarks.peers float|dynamic|static NAME BATCH FOLDER`.

It prints their paths. The model's example inputs go to FOLDER/calibration.npz, for freezecli to calibrate on too.
"""

import json
import sys
from pathlib import Path

import numpy
import torch
from onnxruntime import quantization
from onnxruntime.transformers import optimizer

from benchmarks import models


class Examples(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: dict[str, numpy.typing.NDArray[numpy.generic]]) -> None:
        self._remaining = [feeds]

    def get_next(self) -> object:
        return self._remaining.pop() if self._remaining else None


def write(kind: str, name: str, batch: int, folder: Path) -> list[Path]:
    torch.manual_seed(0)
    model, example, _ = models.build(name, batch)
    feeds = {f"arr_{index}": each.numpy() for index, each in enumerate(example)}
    numpy.savez(folder / "calibration.npz", *feeds.values())
    plain, other = folder / "peer.onnx", folder / f"peer-{kind}.onnx"
    free = {key: {0: "batch"} for key in feeds}
    torch.onnx.export(model.eval(), example, plain, dynamo=False, input_names=list(feeds), dynamic_axes=free)
    if kind == "float":
        optimizer.optimize_model(str(plain), model_type="bert", opt_level=0).save_model_to_file(str(other))
        return [plain, other]
    if kind == "dynamic":
        quantization.quantize_dynamic(plain, other)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(plain, other, Examples(feeds), per_channel=True, activation_type=unsigned)
    return [other]


if __name__ == "__main__":
    with torch.no_grad():
        print(json.dumps(list(map(str, write(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))))))
