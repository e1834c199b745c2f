"""torch's own tools as whole commands: `python -m benchmarks.baseline onnx|freeze SOURCE OUTPUT [DEVICE]`."""

import sys

import torch
from torch.jit._freeze import freeze  # the public names are gone in torch 2.16
from torch.jit._serialization import load

if __name__ == "__main__":
    tool, source, output, *device = sys.argv[1:]
    if tool == "onnx":
        torch.onnx.export(torch.export.load(source), f=output, opset_version=20, verbose=False)
    else:
        freeze(load(source, map_location=device[0]).eval()).save(output)
