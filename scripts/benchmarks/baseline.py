"""torch's own tools as whole commands: `python -m benchmarks.baseline onnx|retired|freeze SOURCE OUTPUT [OPTION]`.

The option is a device for `freeze`, and the free axes of each input, as in 0,2,3, for the `retired` exporter.
"""

import sys

import numpy
import torch
from torch.jit._freeze import freeze  # the public names are gone in torch 2.16
from torch.jit._serialization import load

if __name__ == "__main__":
    tool, source, output, *option = sys.argv[1:]
    if tool == "onnx":
        torch.onnx.export(torch.export.load(source), f=output, opset_version=20, verbose=False)
    elif tool == "retired":
        with numpy.load(f"{source}.npz") as arrays:
            inputs = {name: torch.from_numpy(arrays[name]) for name in arrays if name != "expected"}
        free = {name: list(map(int, option[0].split(","))) for name in inputs}
        torch.onnx.export(
            load(source), tuple(inputs.values()), output, dynamo=False, input_names=list(inputs), dynamic_axes=free
        )
    else:
        freeze(load(source, map_location=option[0]).eval()).save(output)
