"""The speed of written ONNX files, against torch's retired exporter and onnxruntime's optimizer and quantizer."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import FREEZECLI, answer, measure, model_file
from benchmarks.sections import LARGEST_ERROR, Row

BATCH = 8
RUNTIME = ("--runtime", "onnxruntime")
# The model, our options, the kind of peer, and the least speed against the fastest of them.
RACES = [
    ("bert-small", (), "float", None),
    ("bert-small", (*RUNTIME, "--tune"), "float", 0.98),
    ("bert-small", (*RUNTIME, "--tune", "--quantize", "int8"), "dynamic", 0.9),
    ("resnet-50", ("--quantize", "int8-static"), "static", 0.9),
]


def onnx(folder: Path, device: str) -> Iterator[Row]:
    ours = folder / "ours.onnx"
    for name, options, kind, least in RACES:
        model, peers = model_file(folder, name, ".pt2", BATCH), answer("peers", kind, name, BATCH, folder)
        measure(*FREEZECLI, "export-onnx", model, "-o", ours, "--input-file", folder / "calibration.npz", *options)
        result = answer("judge", "race", model, "cpu", ours, *peers)
        if kind == "float" and not result["errors"][0] <= LARGEST_ERROR["float32"]:
            raise SystemExit(f"{name} is wrong in ONNX with {options}")
        own, *others = result["seconds"]
        best = min(others, key=statistics.median)
        speedup = statistics.median(theirs / mine for theirs, mine in zip(best, own, strict=True))
        times = f"{1000 * statistics.median(own):.0f} ms; peer {1000 * statistics.median(best):.0f} ms"
        errors = "" if kind == "float" else "; largest error {:.3f}, peer {:.3f}".format(*result["errors"])
        label = " ".join([name, *(each for each in options if each not in (*RUNTIME, "--quantize"))])
        yield Row(label, times + errors, speedup, "x", least=least)
